"""The manual's samples run as written, and its links, names and commands lead somewhere."""

import pkgutil
import re
import shlex
import sys

import pytest

import tercet
from support.manual import PAGES, ROOT, blocks, page_name, prose
from tercet import cli
from tercet.cli.bench.cases import select

every_page = pytest.mark.parametrize("page", PAGES, ids=page_name)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=page_name)


def quoted(page):
    """What the page sets as code within its sentences."""
    return [" ".join(text.split()) for text in re.findall(r"`([^`]+)`", prose(page))]


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    # A sentence may name an option and leave out its value.
    lines += [re.sub(r" --[\w-]+$", "", text) for text in quoted(page)]
    return [re.sub(r"^torchrun .* -m ", "", line) for line in lines]


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_defined(name):
    """Reads a module that is not loaded yet, as it may need a package that is not installed."""
    parent, _, last = name.rpartition(".")
    if source_of(name):
        return True
    if parent not in sys.modules and (source := source_of(parent)):
        return bool(re.search(rf"\b{last}\b", source))
    return hasattr(pkgutil.resolve_name(parent), last)


def source_of(module):
    path = ROOT.joinpath("python", *module.split("."))
    files = path / "__init__.py", path.with_suffix(".py")
    return "".join(file.read_text() for file in files if file.exists())


@pages_with("python")
def test_samples_run(page):
    names = {}
    with tercet.record_backends() as plans:
        for sample in blocks(page, "python"):
            exec(sample, names)
    assert any(plan.operator.endswith("_backward") for plan in plans)


@pages_with("cpp")
def test_cpp_samples_quote_the_tests(page):
    files = [path for path in (ROOT / "tests").rglob("*") if path.suffix in (".cpp", ".h")]
    compiled = " ".join(word for path in files for word in path.read_text().split())
    assert [text for text in blocks(page, "cpp") if " ".join(text.split()) not in compiled] == []


@every_page
def test_links_exist(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


@every_page
def test_names_and_paths_exist(page):
    for text in quoted(page):
        if name := re.match(r"tercet(\.\w+)+", text):
            assert is_defined(name[0]), text
        elif re.fullmatch(r"(include|src|python|tests|docs)/[\w/.-]+", text):
            assert (ROOT / text).exists()


@every_page
def test_commands_exist(page):
    targets = re.findall(r"^#   make (\S+)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for command in commands(page):
        if command.startswith("make "):
            assert command.split()[1] in targets
        elif command.startswith("tercet "):
            args = cli._parse(shlex.split(command, comments=True)[1:])
            if args.command == "bench":
                select([name for name in args.names if name.islower()])  # not placeholders
