"""The frame of the ``tercet`` command."""

import os
import subprocess
import sys

import pytest

import tercet
from tercet.cli import info, main
from tercet.cli.errors import UserError


def raising(error):
    def run(args):
        raise error

    return run


@pytest.mark.parametrize(
    ("argv", "code", "words"),
    [
        (["--help"], 0, ["train", "bench", "info"]),
        (["--version"], 0, [tercet.__version__]),
        (["bench", "--help"], 0, ["--json", "--list"]),
        ([], 2, ["COMMAND"]),
        (["fly"], 2, ["fly", "bench"]),
        (["info", "extra"], 2, ["extra"]),
        (["bench", "--lis"], 2, ["unrecognized", "--lis"]),
        (["train", "--topk", "2000000000"], 2, ["--topk: must be from 1 to 1073741824"]),
        (["train", ""], 2, ["TEXT: must be a path"]),
        (["bench", "--json", ""], 2, ["--json: must be a path"]),
    ],
)
def test_usage(capsys, argv, code, words):
    with pytest.raises(SystemExit) as stopped:
        main(argv)
    assert stopped.value.code == code
    printed = "".join(capsys.readouterr())
    assert all(word in printed for word in words)


def test_a_users_error_is_one_plain_line(monkeypatch, capsys):
    monkeypatch.setattr(info, "run", raising(UserError("no [bold]such\nfile")))
    assert main(["info"]) == 2
    assert capsys.readouterr() == ("", "tercet info: no [bold]such file\n")


def test_an_interrupt_leaves_no_traceback(monkeypatch, capsys):
    monkeypatch.setattr(info, "run", raising(KeyboardInterrupt()))
    assert main(["info"]) == 130
    assert capsys.readouterr().err == "tercet info: interrupted\n"


def test_the_module_runs_and_ends_quietly_when_its_reader_has_gone():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        command = [sys.executable, "-m", "tercet", "bench", "--list"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 141
    assert "BrokenPipeError" not in done.stderr
