"""``tercet train``: learning, resuming and refusing."""

import errno
import itertools
import json
import math
import os
import re
import resource
import signal
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from support.compare import assert_identical
from support.ranks import fork_server
from tercet import KeyRanges
from tercet.cli import main
from tercet.cli.train import loop
from tercet.cli.train.data import Windows
from tercet.cli.train.model import ByteModel
from tercet.cli.train.settings import SIZES
from tercet.cli.train.text import python_text
from tercet.cli.train.trainer import Trainer

TINY = ("text.txt", "--device", "cpu", "--context", 64, "--topk", 8, "--warm-up-steps", 4)
OPERATORS = {"index_topk", "sparse_attention", "attention_target", "indexer_loss", "norm_rope"}
OPERATORS |= {"causal_conv", "kda", "gated_rms_norm"}
OPERATORS |= {"mhc_pre", "mhc_post_pre", "mhc_post", "mhc_head"}
DENSE_OPERATORS = OPERATORS - {"index_topk", "attention_target", "indexer_loss"} | {"dense_loss"}


@pytest.fixture(scope="module")
def text():
    return python_text().text[:20_000].decode(errors="ignore").encode()


@pytest.fixture
def train(tmp_path, monkeypatch, capsys, text):
    """Runs the command in an empty folder that holds text.txt, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_bytes(text)

    def run(*args, code=0):
        returned = main(["train", *map(str, args)])
        out, err = capsys.readouterr()
        assert returned == code, out + err
        return err if code == 2 else out

    return run


def events(path, kind):
    return [r for r in map(json.loads, Path(path).read_text().splitlines()) if r["event"] == kind]


def curve(path, metric):
    return [record[metric] for record in events(path, "step")]


def assert_same_checkpoint(a, b):
    a, b = (torch.load(path, weights_only=True) for path in (a, b))
    assert a["step"] == b["step"]
    assert_identical(a["model"], b["model"])
    for index, moments in b["optimizer"]["state"].items():
        assert_identical(a["optimizer"]["state"][index], moments)


def during_step(monkeypatch, step, action):
    original = Trainer.train_step

    def train_step(trainer):
        if trainer.step + 1 == step:
            action(trainer)
        return original(trainer)

    monkeypatch.setattr(Trainer, "train_step", train_step)


def test_loss_and_kl_fall_on_the_default_text(train):
    sizes = "--context", 192, "--topk", 16, "--warm-up-steps", 40, "--steps", 60
    out = train("--device", "cpu", *sizes, "--log", "log")
    first, warm, last = events("log", "eval")
    assert (warm["step"], last["step"]) == (40, 60)
    assert warm["caught_mass"] > 0.8
    assert curve("log", "stage") == ["warm-up"] * 40 + ["sparse"] * 20
    assert re.findall(r"stage +(.*):", out) == ["warm-up, steps 1 to 40", "sparse, steps 41 to 60"]
    assert last["loss"] < 0.6 * first["loss"]
    assert last["kl"] < 0.6 * first["kl"]
    assert first["caught_mass"] < 0.5 < 0.8 < last["caught_mass"] <= 1
    shown = {n for line in re.findall("backend +cpu: (.*)", out) for n in re.findall(r"\w+", line)}
    assert shown == OPERATORS | DENSE_OPERATORS
    for taken, operators in zip(
        events("log", "backends"), (DENSE_OPERATORS, OPERATORS), strict=True
    ):
        assert {name.removesuffix("_backward") for name in taken["operators"]["cpu"]} == operators
    assert f"{last['loss']:.4f}" in out
    assert f"{last['tokens_per_second']:,.0f}" in out
    assert "\x1b" not in out


def test_a_short_run_follows_the_reference(train):
    for backend in ("cpu", "reference"):
        out = train(*TINY, "--steps", 12, "--backend", backend, "--no-checkpoint", "--log", backend)
        assert f"backend    {backend}:" in out
    assert curve("cpu", "loss") == pytest.approx(curve("reference", "loss"), rel=1e-4)
    assert curve("cpu", "kl") == pytest.approx(curve("reference", "kl"), rel=1e-3)
    assert events("reference", "backends")[0]["operators"] == {}
    assert not Path("checkpoints").exists()


@pytest.mark.parametrize("dense", [True, False])
def test_the_gpu_model_trains_every_weight_on_one_backend(backend, dense):
    """Under the emulator too: a forced ``sm90`` refuses any width or type that it does not take."""
    settings = replace(SIZES["large"], context=12, topk=8, layers=2, mlp_dim=64, kda_heads=1)
    settings = replace(settings, heads=2, index_heads=2)
    model = ByteModel(settings, backend.name).to(backend.device)
    windows = torch.arange(13, device=backend.device)[None]
    with torch.autocast(backend.device.type, torch.bfloat16):
        loss, kl, _ = model(windows, KeyRanges.causal(12).to(backend.device), dense=dense)
    (loss + kl).backward()
    assert [name for name, p in model.named_parameters() if not 0 < p.grad.norm() < math.inf] == []


@pytest.mark.gpu
def test_a_short_gpu_run_follows_the_reference(train):
    for backend in ("auto", "reference"):
        sizes = "--context", 1024, "--topk", 128, "--warm-up-steps", 4, "--steps", 12
        train("text.txt", *sizes, "--backend", backend, "--no-checkpoint", "--log", backend)
    hopper = torch.cuda.get_device_capability() == (9, 0)
    taken = [list(stage["operators"]) for stage in events("auto", "backends")]
    assert taken == [["sm90" if hopper else "cuda"]] * 2
    # bf16 rounding differs, and with it a few picks, to which the KL is the more sensitive.
    assert curve("auto", "loss") == pytest.approx(curve("reference", "loss"), rel=5e-3)
    assert curve("auto", "kl") == pytest.approx(curve("reference", "kl"), rel=5e-2)


def test_a_resumed_run_equals_an_uninterrupted_one(train, device, text):
    Path("short.txt").write_text(text[:500].decode(errors="ignore"))  # a few steps an epoch
    common = "short.txt", *TINY[3:], "--device", device, "--size", "small", "--deterministic"
    train(*common, "--steps", 8, "--checkpoint", "whole.pt", "--log", "whole")
    for steps in (2, 4, 6, 8):  # within the warm-up, at its end, and after it
        out = train(*common, "--steps", steps, "--checkpoint", "parts.pt", "--log", "parts")
    assert "resumed at step 6" in out
    assert events("parts", "step") == events("whole", "step")
    assert_same_checkpoint("parts.pt", "whole.pt")


def test_the_stored_formats_keep_their_first_version(train):
    """A change here strands users' files: raise the version, and go on reading this one."""
    Path("text.txt").write_text("Three kernels. " * 20)
    train(*TINY, "--steps", 1, "--log", "log")
    (start,) = events("log", "start")
    assert (start["format"], start["version"]) == ("tercet-train-log", 1)
    (path,) = Path("checkpoints").iterdir()
    assert path.name == "train-2976ccf1.pt"  # from the text and the settings
    state = torch.load(path, weights_only=True)
    assert (state.pop("format"), state.pop("version")) == ("tercet-train", 1)
    assert list(state) == ["settings", "text_sha256", "step", "model", "optimizer"]
    # The order matters too, since the optimiser knows a parameter by its place.
    shapes = [(name, list(tensor.shape)) for name, tensor in state["model"].items()]
    assert zlib.crc32(json.dumps(shapes).encode()) == 3427377799


def test_without_a_warm_up_every_step_is_sparse(train):
    out = train(*TINY, "--warm-up-steps", 0, "--steps", 2, "--log", "log")
    assert curve("log", "stage") == ["sparse"] * 2
    assert "warm-up" not in out


def test_ctrl_c_finishes_the_step_and_saves(train, monkeypatch):
    train(*TINY, "--steps", 5, "--checkpoint", "whole.pt")
    during_step(monkeypatch, 3, lambda _: signal.raise_signal(signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        out = train(*TINY, "--steps", 5, "--checkpoint", "run.pt", code=130)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert "Stopped after step 3 of 5" in out
    train(*TINY, "--steps", 5, "--checkpoint", "run.pt")
    assert_same_checkpoint("run.pt", "whole.pt")


def test_a_finished_run_says_so_and_another_run_gets_its_own_file(train):
    train(*TINY, "--steps", 2)
    (path,) = Path("checkpoints").iterdir()
    saved = path.read_bytes()
    assert "already finished 2 steps" in train(*TINY, "--steps", 2)
    assert "a new run" in train(*TINY, "--steps", 2, "--seed", 1)
    assert path.read_bytes() == saved


def test_a_bad_checkpoint_is_refused_and_kept(train):
    path = Path("run.pt")
    train(*TINY, "--steps", 1, "--checkpoint", path)
    good, state = path.read_bytes(), torch.load(path, weights_only=True)
    flipped = bytearray(good)
    flipped[good.index(state["model"]["head.weight"].numpy().tobytes())] ^= 1
    cases = [
        (b"", "is damaged"),
        (b"my notes", "is not a checkpoint"),
        (good[: len(good) // 2], "is damaged"),
        (bytes(flipped), "is damaged"),
        ({"weight": torch.ones(3)}, "is not a checkpoint"),
        (torch.nn.Identity(), "is not a checkpoint"),
        (state | {"version": 2}, "format version 2, and this Tercet reads 1"),
        (state | {"model": {}}, "is damaged"),
        (state | {"text_sha256": "0"}, "its text is different"),
        (state | {"settings": state["settings"] | {"batch": 7}}, "its batch is 7, not 2"),
    ]
    for content, message in cases:
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            torch.save(content, path)
        before = path.read_bytes()
        assert message in train(*TINY, "--steps", 2, "--checkpoint", path, code=2)
        assert path.read_bytes() == before


def test_a_failed_save_keeps_the_old_checkpoint(train, monkeypatch):
    train(*TINY, "--steps", 1, "--checkpoint", "out/run.pt")
    before = Path("out/run.pt").read_bytes()

    def fill_the_disk(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    assert "No space left" in train(*TINY, "--steps", 2, "--checkpoint", "out/run.pt", code=2)
    assert [path.read_bytes() for path in Path("out").iterdir()] == [before]


def train_until_killed(args, threads, written_bytes=None, syncs=None):
    """Dies without any clean-up: in the write that passes this size, or in place of this sync."""
    torch.set_num_threads(threads)
    if written_bytes is not None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the limit would count a captured output
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (written_bytes, written_bytes))
    else:
        count = itertools.count(1)
        os.fsync = lambda _: next(count) == syncs and os.kill(os.getpid(), signal.SIGKILL)
    main(["train", *map(str, args)])


def test_a_run_killed_while_it_saves_resumes_from_a_whole_checkpoint(train):
    path, args = Path("out/run.pt"), (*TINY, "--checkpoint", "out/run.pt")
    train(*TINY, "--steps", 3, "--checkpoint", "whole.pt")
    train(*args, "--steps", 1)
    size = path.stat().st_size
    deaths = [
        ({"written_bytes": 100}, signal.SIGXFSZ, 1),
        ({"written_bytes": size // 2}, signal.SIGXFSZ, 1),
        ({"written_bytes": size - 100}, signal.SIGXFSZ, 1),
        ({"syncs": 1}, signal.SIGKILL, 1),  # the file's, before the rename
        ({"syncs": 2}, signal.SIGKILL, 2),  # the folder's, after it
    ]
    for moment, cause, saved_step in deaths:
        arguments = (*args, "--steps", 2), torch.get_num_threads()
        process = fork_server().Process(target=train_until_killed, args=arguments, kwargs=moment)
        process.start()
        process.join()
        assert process.exitcode == -cause
        assert torch.load(path, weights_only=True)["step"] == saved_step
        # Each run removes what the one before it left.
        assert len(list(path.parent.glob(".*"))) == (saved_step == 1)
    assert "resumed at step 2" in train(*args, "--steps", 3)
    assert_same_checkpoint(path, "whole.pt")


def test_divergence_keeps_the_last_periodic_checkpoint(train, monkeypatch):
    monkeypatch.setattr(loop, "_SECONDS_PER_SAVE", -1)
    during_step(monkeypatch, 12, lambda trainer: trainer.model.head.weight.data.fill_(torch.nan))
    error = train(*TINY, "--steps", 13, "--checkpoint", "run.pt", "--log", "log", code=2)
    assert "loss is nan at step 12" in error
    assert curve("log", "loss")[11] is None
    assert torch.load("run.pt", weights_only=True)["step"] == 10


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing [red].txt"], "missing [red].txt: No such file"),
        (["text.txt", "--context", 16384], "the text is too short"),
        (["text.txt", "--checkpoint", "text.txt/run.pt"], "cannot write text.txt/run.pt"),
        (["text.txt", "--checkpoint", "."], "is not a file"),
        (["text.txt", "--log", "."], "cannot write the log"),
        (["text.txt", "--log", "text.txt"], "must differ"),
        (["--backend", "sm90"], "does not run on --device cpu"),
        (["--device", "tpu"], "--device must be"),
        (["--device", "cuda:99"], "cannot train on a GPU"),
    ],
)
def test_errors_come_before_training(train, monkeypatch, args, message):
    monkeypatch.delattr(Trainer, "losses")
    assert message in train("--device", "cpu", *args, code=2)


def test_file_names_are_shown_literally(train):
    for name in ("[bold]a", "b\x1b[2J", os.fsdecode(b"c\xff")):
        Path(name).write_bytes(bytes(range(256)))
    out = train(".", *TINY[1:], "--steps", 1, "--no-checkpoint")
    for shown in ("[bold]a", r"b\x1b[2J", r"c\udcff"):
        assert f"skipped {shown}: it is binary" in out


def test_an_epoch_visits_each_training_window_once_and_no_held_out_one():
    context = SIZES["small"].context
    text = b"".join(bytes([window]) * context for window in range(42)) + b"."
    windows = Windows(text, SIZES["small"], torch.device("cpu"))
    held_out = torch.cat(windows.held_out_batches())[:, 0].tolist()
    drawn = torch.cat([windows.training_batch(step) for step in range(38)])[:, 0].tolist()
    assert sorted(drawn[:38] + held_out) == sorted(drawn[38:] + held_out) == list(range(42))
    assert drawn[:38] != drawn[38:]
