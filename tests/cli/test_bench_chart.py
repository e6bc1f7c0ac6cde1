"""``tercet bench --chart``."""

from xml.etree import ElementTree

import pytest

from tercet.cli import main
from tercet.cli.bench.results import Ceilings, Measurement, Result, Run

pytest.importorskip("matplotlib")

DEVICE = r"Card <b> $\nonsense$ & more"


def chart(tmp_path, ceilings, **cases):
    results = [
        Result(name.replace("_", "-"), "", "", "forward", "cuda", measurements)
        for name, measurements in cases.items()
    ]
    path = tmp_path / "run.json"
    path.write_text(Run("2026-01-01", {}, ceilings, results).to_json())
    return main(["bench", "--chart", str(path)])


def test_shows_the_fastest_form_that_passed_and_names_as_text(tmp_path, capsys):
    kda = [
        Measurement("tercet", "", "ok", seconds=1.23e-3),
        Measurement("FLA", "slow", "ok", seconds=7.77e-3),
        Measurement("FLA", "quick", "ok", seconds=4.56e-3),
        Measurement("wrong", "", "failed", seconds=0.11e-3),
    ]
    attention = [Measurement("tercet", "", "ok", seconds=4e-3, flops=2 * 10**12)]
    ceilings = {"cuda": Ceilings(DEVICE, 800e12, 3e12)}
    assert chart(tmp_path, ceilings, kda_train_h96=kda, forward_h64_8k=attention) == 0
    texts = set(ElementTree.fromstring(capsys.readouterr().out).itertext())
    assert {DEVICE, "1.23", "4.56", "FLA", "tercet"} <= texts
    assert not {"7.77", "0.11", "wrong"} & texts


def test_needs_a_gpu_run(tmp_path, capsys):
    assert chart(tmp_path, {}) == 2
    assert "needs a run with GPU cases" in capsys.readouterr().err


def test_draws_only_the_panels_that_have_cases(tmp_path, capsys):
    ceilings = {"cuda": Ceilings(DEVICE, 800e12, 3e12)}
    times = [Measurement(name, "", "ok", seconds=1, flops=10**14) for name in ("tercet", "cuDNN")]
    assert chart(tmp_path, ceilings, backward_h64_8k=times, backward_indexed_h64_32k=times) == 0
    texts = set(ElementTree.fromstring(capsys.readouterr().out).itertext())
    assert {"cuDNN", "bf16 matmul", "128K"} <= texts
    assert {"tercet, indexer's picks", "cuDNN, indexer's picks"} <= texts
    assert not any("forward" in text for text in texts)

    assert chart(tmp_path, ceilings, kl_target=times) == 2
    assert "needs a headline case" in capsys.readouterr().err
