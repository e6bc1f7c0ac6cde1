"""The benchmark's cases for the norm and RoPE, at small sizes."""

from dataclasses import replace

import pytest
import torch

from tercet.cli.bench import contenders, meters, rope
from tercet.cli.bench.runner import measure


@pytest.mark.parametrize("case", list(rope.cases()), ids=lambda case: case.name)
def test_every_contender_passes_its_check(monkeypatch, case, device):
    monkeypatch.setattr(meters, "_MAX_REPEATS", 1)
    small = replace(case, shape=replace(case.shape, tokens=35, heads=2), device=device.type)
    for contender in case.contenders:
        if device.type == "cuda" or contender != contenders.TERCET_CUDA:
            found = measure(small, contender)
            assert (found.status, found.message) == ("ok", ""), contender
            assert ("d_q" in found.errors) == (case.passes != "forward")


@pytest.mark.parametrize(("norm", "tensors"), [(True, 5), (False, 4)])
def test_traffic_counts_each_tensor_once(norm, tensors):
    problem = rope.Heads(7, 3, norm=norm).build(torch.device("cpu"))
    assert problem.traffic_bytes("both") == (tensors * 3 * 512 + 2 * 64) * 7 * 4
