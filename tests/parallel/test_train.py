"""``tercet train`` on several ranks, against one."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from support.compare import assert_close
from support.launch import launch
from tercet.cli import main
from tercet.cli.train.text import python_text
from tercet.cli.train.trainer import STEP_METRICS, Trainer

# Five windows are held out, so the last batch of two leaves a group of ranks without any.
TINY = "train", "text.txt", "--device", "cpu", "--context", "50", "--topk", "8"
TINY += "--warm-up-steps", "2", "--steps", "6"


def enter(folder, monkeypatch, size=2600):
    monkeypatch.chdir(folder)
    Path("text.txt").write_text(python_text().text[:size].decode(errors="ignore"))


@pytest.fixture(autouse=True)
def _in_a_folder_with_text(tmp_path, monkeypatch):
    enter(tmp_path, monkeypatch)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The folder of a run on one rank."""
    folder = tmp_path_factory.mktemp("alone")
    with pytest.MonkeyPatch.context() as monkeypatch:
        enter(folder, monkeypatch)
        assert main([*TINY, "--log", "log", "--checkpoint", "run.pt"]) == 0
    return folder


def train(ranks, *args):
    outcomes = launch([args] * ranks)
    assert [(o.code, o.err) for o in outcomes] == [(0, "")] * ranks
    assert [bool(o.out) for o in outcomes] == [True] + [False] * (ranks - 1)
    return outcomes[0].out


def events(path, kind):
    return [r for r in map(json.loads, Path(path).read_text().splitlines()) if r["event"] == kind]


def assert_follows(log, expected, loss_limit=1e-4, other_limit=1e-4):
    def close_to(value, metric):
        return pytest.approx(value, rel=loss_limit if metric == "loss" else other_limit)

    for metric in STEP_METRICS:
        ours, theirs = ([r[metric] for r in events(path, "step")] for path in (log, expected))
        assert ours == close_to(theirs, metric), metric
    ours, theirs = (events(path, "eval")[-1] for path in (log, expected))
    for metric in ("loss", "kl", "caught_mass"):
        assert ours[metric] == close_to(theirs[metric], metric), metric


def test_torchrun_follows_one_rank(alone):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"
    loopback = "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"
    command = *torchrun, *loopback, "--local-addr", "127.0.0.1", "-m", "tercet", *TINY
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [*command, "--log-file", "log"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("2 over gloo: 1 group(s), each window in 2 zigzag shards") == 1
    assert_follows("log", alone / "log")


def signal_in_step_3(number, rank):
    original = Trainer.train_step

    def train_step(trainer):
        if (rank, trainer.step) == (1, 2):
            signal.raise_signal(number)
        return original(trainer)

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    Trainer.train_step = train_step


def test_a_checkpoint_resumes_on_other_ranks(alone):
    common = *TINY, "--log", "log", "--checkpoint", "run.pt"
    assert main([*common, "--steps", "1"]) == 0
    outcomes = launch([(*common, "--fsdp")] * 2, partial(signal_in_step_3, signal.SIGTERM))
    assert [outcome.code for outcome in outcomes] == [-signal.SIGTERM] * 2
    assert "weights under FSDP2" in outcomes[0].out
    assert "Stopped after step 3 of 6" in outcomes[0].out
    out = train(4, *common, "--steps", 5, "--context-parallel", 2, "--layout", "contiguous")
    assert "2 group(s), each window in 2 contiguous shards, weights under DDP" in out
    assert main(common) == 0
    starts = [(start["step"], start["ranks"]) for start in events("log", "start")]
    assert starts == [(0, 1), (1, 2), (3, 4), (5, 1)]
    left, found = (record for record in events("log", "eval") if record["step"] == 5)
    for metric in ("loss", "kl", "caught_mass"):
        assert left[metric] == pytest.approx(found[metric], rel=1e-4)
    assert_follows("log", alone / "log")
    ours, theirs = (torch.load(path, weights_only=True) for path in ("run.pt", alone / "run.pt"))
    # Adam turns the rounding error of a zero gradient into a step, so weights are judged together.
    weights = (torch.cat([x.flatten() for x in run["model"].values()]) for run in (ours, theirs))
    assert_close(*weights, 1e-4, "weights")
    for index, moments in theirs["optimizer"]["state"].items():
        for name, moment in moments.items():
            assert_close(ours["optimizer"]["state"][index][name], moment, 1e-3, f"{name} {index}")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "options"), [(2, ()), (2, ("--fsdp",)), (1, ("--fsdp",))], ids=["ddp", "fsdp", "nccl"]
)
def test_gpu_ranks_follow_one(tmp_path, monkeypatch, ranks, options):
    """Ranks that share a card meet over gloo, and one that has its own over NCCL."""
    enter(tmp_path, monkeypatch, 20_000)
    common = "train", "text.txt", "--context", "1024", "--topk", "128", "--warm-up-steps", "3"
    common += "--steps", "8"
    assert main([*common, "--no-checkpoint", "--log", "alone"]) == 0
    out = train(ranks, *common, *options, "--log", "log")
    assert f"over {'nccl' if ranks <= torch.cuda.device_count() else 'gloo'}" in out
    hopper = torch.cuda.get_device_capability() == (9, 0)
    taken = [list(stage["operators"]) for stage in events("log", "backends")]
    assert taken == [["sm90" if hopper else "cuda"]] * 2
    # As between the kernels and the reference: bf16 rounding moves a few picks.
    assert_follows("log", "alone", 5e-3, 5e-2)


def test_a_rank_that_dies_makes_the_others_fail():
    command = *TINY, "--batch", 3, "--context-parallel", 1
    outcomes = launch([command] * 3, partial(signal_in_step_3, signal.SIGKILL))
    assert [outcome.code for outcome in outcomes] == [2, -signal.SIGKILL, 2]
    for rank in (0, 2):
        assert f"tercet train: rank {rank} lost contact with another" in outcomes[rank].err


def test_ranks_of_different_runs_refuse_each_other():
    for code, _, err in launch([TINY, (*TINY, "--seed", 1)]):
        assert code == 2
        assert "seed is 0 on rank 0 and 1 on rank 1" in err


@pytest.mark.parametrize(
    ("variables", "args", "message"),
    [
        ({}, ["--fsdp"], "--fsdp needs ranks: use torchrun"),
        ({}, ["--context-parallel", "2"], "--context-parallel needs ranks"),
        ({"WORLD_SIZE": "4"}, ["--context-parallel", "3"], "must divide the 4 ranks, got 3"),
        ({"WORLD_SIZE": "4"}, ["--context-parallel", "1"], "--batch must be at least 4"),
        ({"WORLD_SIZE": "4"}, ["--context", "5000"], "the text is too short"),
        ({"WORLD_SIZE": "4"}, ["--checkpoint", "."], "is not a file"),
        ({"WORLD_SIZE": "four"}, [], "WORLD_SIZE must be a whole number, got 'four'"),
        ({"WORLD_SIZE": "2", "RANK": "2"}, [], "RANK must be below WORLD_SIZE"),
    ],
)
def test_bad_arguments_fail_before_the_ranks_meet(monkeypatch, capsys, variables, args, message):
    monkeypatch.delattr(torch.distributed, "init_process_group")
    for name, value in ({"RANK": "0"} | variables).items():
        monkeypatch.setenv(name, value)
    assert main([*TINY, *args]) == 2
    assert message in capsys.readouterr().err
