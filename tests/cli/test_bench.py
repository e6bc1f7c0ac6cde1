"""``tercet bench``: choosing cases, surviving failures, and saving results."""

import json
import os
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from tercet.cli import bench, machine, main
from tercet.cli.bench import cases, meters, tables
from tercet.cli.bench.attention import Attention
from tercet.cli.bench.case import Case
from tercet.cli.bench.contenders import GATHERED_ATTENTION, TERCET, Contender
from tercet.cli.bench.peers.attention import FLASH_MLA
from tercet.cli.bench.results import Ceilings, Measurement, Result
from tercet.cli.bench.worker import Worker, WorkerError

CEILINGS = Ceilings("Card | [b]", 800e12, 3e12)


class InProcess:
    """Saves starting a worker."""

    def __init__(self, timeout_seconds):
        pass

    def call(self, function, *args):
        return CEILINGS if function is meters.ceilings else function(*args)

    def close(self):
        pass


def out_of_memory(problem):
    raise MemoryError("none [left]\nand more advice")


def crash(problem):
    os._exit(7)


def tiny(name, *peers):
    return Case(
        name, Attention(9, 2, 20, 8, width=24, value_dim=16), "forward", (TERCET, *peers), "cpu"
    )


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "gpu_obstacle", lambda: "there is none")


def offer(monkeypatch, *offered):
    for module in (bench, cases):
        monkeypatch.setattr(module, "CASES", offered)


@pytest.mark.parametrize(
    ("names", "selected"),
    [
        (["kl"], ["kl-teacher", "kl-target"]),
        (["kl-target", "topk-h32", "kl-target"], ["topk-h32-32k", "kl-target"]),
    ],
)
def test_names_select_groups_and_cases(capsys, names, selected):
    assert main(["bench", "--list", *names]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if line.startswith(" ")] == selected


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["[red]for"], "no case or group is named '[red]for'"),
        (["for"], "no case or group is named 'for'"),
        (["cpu", "kl"], "kl-teacher needs a GPU, but there is none"),
        (["--timeout", "nan"], "--timeout must be"),
        (["--json", "."], "cannot write .: it is not a regular file"),
        (["--json", "text/out.json"], "cannot write text/out.json: Not a directory"),
        (["--markdown", "absent"], "cannot read absent"),
        (["--markdown", "text"], "text is not a file that"),
        (["--markdown", "cut"], "cut is not a file that"),
        (["--markdown", "newer"], "newer has format version 99"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(capsys, argv, message):
    Path("text").write_bytes(b"\xffnot JSON")
    Path("cut").write_text('{"format": "tercet-bench", "version": 1}')
    Path("newer").write_text('{"format": "tercet-bench", "version": 99}')
    assert main(["bench", *argv]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert message in err


def test_a_run_is_shown_saved_and_rendered(monkeypatch, capsys):
    monkeypatch.setattr(bench, "Worker", InProcess)
    monkeypatch.setitem(sys.modules, "flash_mla", None)
    offer(monkeypatch, cases.CASES[0], tiny("cpu-tiny", *GATHERED_ATTENTION, FLASH_MLA))
    assert main(["bench", "--json", "new/run.json"]) == 0
    out = capsys.readouterr().out
    assert "x eager, FlashMLA missing" in out
    assert "FlashMLA: not installed" in out

    assert list(Path("new").iterdir()) == [Path("new/run.json")]
    saved = json.loads(Path("new/run.json").read_text())
    assert (saved["format"], saved["version"]) == ("tercet-bench", 1)
    (result,) = saved["results"]
    ours, *_, missing = result["measurements"]
    assert (ours["status"], ours["backend"], ours["flops"]) == ("ok", "cpu", 2 * 9 * 2 * 8 * 40)
    assert (missing["status"], missing["seconds"]) == ("missing", None)

    assert main(["bench", "--markdown", "new/run.json"]) == 0
    markdown = capsys.readouterr().out
    assert "| cpu-tiny | cpu |" in markdown
    assert r"Card \| \[b]" in markdown


def test_failures_lose_no_other_result(monkeypatch, capsys):
    greedy, fatal = Contender("greedy", out_of_memory), Contender("fatal", crash)
    offer(monkeypatch, tiny("cpu-first", greedy, fatal), tiny("cpu-second"))
    with pytest.raises(SystemExit) as stopped:
        main(["bench", "--json", "run.json"])
    assert stopped.value.code == 1
    out = capsys.readouterr().out
    assert "greedy FAILED, fatal FAILED" in out
    assert "greedy: MemoryError: none [left]\n" in out
    assert "fatal: the process ended with exit code 7\n" in out
    assert out.endswith("FAILED: cpu-first\n")
    results = json.loads(Path("run.json").read_text())["results"]
    statuses = [[found["status"] for found in result["measurements"]] for result in results]
    assert statuses == [["ok", "failed", "failed"], ["ok"]]


def test_a_hang_is_cut_short():
    with closing(Worker(0.01)) as worker, pytest.raises(WorkerError, match="no result within"):
        worker.call(time.sleep, 1000)


def test_a_row_shows_rates_the_tighter_ceiling_and_the_fastest_form():
    def row(status):
        sizes = {"peak_bytes": 2**30, "flops": 800 * 10**9, "traffic_bytes": 4500 * 10**6}
        sizes["unqueued_seconds"] = 2.5e-3
        ours = Measurement("tercet", "", status, "why", "sm90", {"out": 2e-3}, 2e-3, **sizes)
        peers = [Measurement("eager", "", "ok", seconds=seconds) for seconds in (9e-3, 3e-3)]
        return tables.row(Result("case", "", "", "forward", "cuda", [ours, *peers]), CEILINGS)

    figures = "case sm90 2.00 ms 2.50 ms 400 2250 75% 1.00 GiB 2e-03"
    assert " ".join(row("ok").split()) == f"{figures} 1.50x eager"
    assert " ".join(row("failed").split()) == f"{figures} FAILED tercet: why"
