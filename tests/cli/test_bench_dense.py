"""The benchmark's cases for the dense loss, at small sizes."""

from dataclasses import replace

import pytest
import torch

from tercet.cli.bench import contenders, dense, meters
from tercet.cli.bench.runner import measure


@pytest.mark.parametrize("case", list(dense.cases()), ids=lambda case: case.name)
def test_every_case_passes_its_check(monkeypatch, case, device):
    monkeypatch.setattr(meters, "_MAX_REPEATS", 1)
    shape = replace(case.shape, tokens=70, heads=2, index_heads=3)
    contender = case.contenders[0] if device.type == "cuda" else contenders.TERCET
    found = measure(replace(case, shape=shape, device=device.type), contender)
    assert (found.status, found.message) == ("ok", "")
    assert ("d_k" in found.errors) == (case.passes != "forward")


def test_flops_count_visible_pairs():
    problem = dense.DenseLoss(4, 5, 3).build(torch.device("cpu"))
    assert problem.flops("both") == 10 * (2 * 5 * 192 + 768 * 3)
