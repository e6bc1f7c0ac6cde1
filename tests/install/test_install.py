"""Installs Tercet as a stranger would, into fresh environments outside the checkout.

``make test-install`` runs this. It needs a package index and nvcc, and compiles the GPU backends
once and the rest three times. uv finds or fetches the Pythons, unless ``TERCET_OLDEST_PYTHON`` and
``TERCET_NEWEST_PYTHON`` name them.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from email.parser import BytesParser
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
UV = sys.executable, "-m", "uv", "--quiet"
LIBRARY = "tercet/libtercet_python.so"
NEWEST_PYTHON = os.environ.get("TERCET_NEWEST_PYTHON", "3.14")
TRAIN = "--context", "64", "--topk", "8", "--warm-up-steps", "3", "--steps", "6", "--device", "cpu"


def run(*command, cwd=ROOT, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True
    )
    if done.returncode:
        pytest.fail(
            f"{command} ended with {done.returncode}\n{done.stdout}{done.stderr}", pytrace=False
        )
    return done.stdout


def tracked(*folders):
    return set(run("git", "ls-files", *folders).splitlines())


class Environment:
    def __init__(self, folder, python, *packages):
        self.folder, self.bin = folder, folder / "venv" / "bin"
        run(*UV, "venv", "--python", python, folder / "venv")
        run(*UV, "pip", "install", "--python", self.bin / "python", *packages)

    def run(self, program, *args, **variables):
        return run(self.bin / program, *args, cwd=self.folder, **variables)

    def info(self):
        """What ``tercet info`` prints, and its facts by name."""
        text = self.run("tercet", "info")
        facts = dict(re.findall(r"^  (\S+) +(.*)$", text, re.MULTILINE))
        assert Path(facts["Library"]).is_relative_to(self.folder)
        return text, facts

    def train(self):
        """A short run on the default text learns and saves."""
        assert "Saved to checkpoints/" in self.run("tercet", "train", *TRAIN, "--log", "log")
        events = list(map(json.loads, (self.folder / "log").read_text().splitlines()))
        assert sum(event["event"] == "step" for event in events) == 6
        # Each step has other bytes, so only the held-out losses can be compared.
        untrained, warmed_up, trained = (e["loss"] for e in events if e["event"] == "eval")
        assert untrained > warmed_up > trained


@pytest.fixture(scope="module")
def building(tmp_path_factory):
    """Variables under which builds happen in one folder, so that ccache can share their work."""
    base = str(tmp_path_factory.mktemp("builds"))
    launchers = [f"CMAKE_{language}_COMPILER_LAUNCHER" for language in ("CXX", "CUDA")]
    cached = dict.fromkeys(launchers, "ccache") if shutil.which("ccache") else {}
    return cached | {"TMPDIR": base, "CCACHE_BASEDIR": base, "CCACHE_NOHASHDIR": "1"}


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(*UV, "build", "--sdist", "--python", sys.executable, "--out-dir", folder)
    (path,) = folder.glob("*.tar.gz")
    return path


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, sdist, building):
    """With the GPU backends, and built by a Python that neither environment need have."""
    builder = Environment(tmp_path_factory.mktemp("wheel"), sys.executable, "pip")
    builder.run("pip", "wheel", "--no-deps", "--no-cache-dir", sdist, TERCET_CUDA="ON", **building)
    (path,) = builder.folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def metadata(sdist):
    with tarfile.open(sdist) as archive:
        name = f"{sdist.name.removesuffix('.tar.gz')}/PKG-INFO"
        return BytesParser().parse(archive.extractfile(name))


@pytest.fixture(scope="module")
def requirements(metadata):
    return [text for text in metadata.get_all("Requires-Dist") if "extra ==" not in text]


def test_the_sdist_holds_the_sources_and_nothing_built(sdist):
    with tarfile.open(sdist) as archive:
        names = {member.name.partition("/")[2] for member in archive if member.isfile()}
    assert names == tracked() | {"PKG-INFO"}


def test_the_wheel_holds_the_package_and_one_library_for_every_python(wheel, metadata):
    assert wheel.name == f"tercet-{metadata['Version']}-py3-none-linux_{platform.machine()}.whl"
    with zipfile.ZipFile(wheel) as archive:
        names = {entry.filename for entry in archive.infolist() if not entry.is_dir()}
    package = {name.removeprefix("python/") for name in tracked("python/tercet")}
    about = {name.partition("/")[2] for name in names if ".dist-info/" in name}
    assert {name for name in names if ".dist-info/" not in name} == package | {LIBRARY}
    assert about == {"METADATA", "RECORD", "WHEEL", "entry_points.txt", "licenses/LICENSE"}


@pytest.mark.parametrize("age", ["oldest", "newest"])
def test_one_wheel_trains(wheel, metadata, requirements, tmp_path, age):
    """Under the oldest Python and packages that its metadata allows, and under the newest."""
    if age == "oldest":
        oldest = metadata["Requires-Python"].removeprefix(">=")
        python = os.environ.get("TERCET_OLDEST_PYTHON", oldest)
        pins = [text.replace(">=", "==") for text in requirements]
    else:
        python, pins = NEWEST_PYTHON, []
    environment = Environment(tmp_path, python, wheel, *pins)
    text, facts = environment.info()
    print(text)  # -rP shows which versions these were
    assert "not built" not in facts.values()
    if age == "oldest":
        assert facts["Python"].startswith(f"{oldest}.")
    environment.train()


def test_the_sdist_builds_without_nvcc_and_says_what_it_lacks(
    sdist, requirements, building, tmp_path
):
    environment = Environment(tmp_path, NEWEST_PYTHON, "pip", *requirements)
    environment.run("pip", "install", "--no-cache-dir", sdist, CUDACXX="no-nvcc", **building)
    text, facts = environment.info()
    assert [name for name, fact in facts.items() if fact == "not built"] == ["sm90", "cuda"]
    assert "made without nvcc" in text
    environment.train()


def test_the_last_commit_installs_from_a_git_url(requirements, building, tmp_path):
    url = f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD').strip()}"
    environment = Environment(tmp_path, NEWEST_PYTHON, "pip", *requirements)
    environment.run("pip", "install", "--no-cache-dir", url, TERCET_CUDA="OFF", **building)
    assert environment.info()[1]["cuda"] == "not built"
    environment.train()
