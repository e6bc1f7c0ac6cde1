"""The benchmark's cases for the norm, RoPE and the compressor, at small sizes."""

from dataclasses import replace

import pytest
import torch

from tercet.cli.bench import compressor, contenders, meters, rope
from tercet.cli.bench.runner import measure


@pytest.mark.parametrize("case", [*rope.cases(), *compressor.cases()], ids=lambda case: case.name)
def test_every_contender_passes_its_check(monkeypatch, case, device):
    monkeypatch.setattr(meters, "_MAX_REPEATS", 1)
    sizes = {"tokens": 35, "heads": 2} if "rope" in case.name else {"tokens": 512, "width": 8}
    small = replace(case, shape=replace(case.shape, **sizes), device=device.type)
    for contender in case.contenders:
        if device.type == "cuda" or contender != contenders.TERCET_CUDA:
            found = measure(small, contender)
            assert (found.status, found.message) == ("ok", ""), contender
            assert ("d_q" in found.errors) == (case.passes != "forward")


@pytest.mark.parametrize(("norm", "tensors"), [(True, 5), (False, 4)])
def test_traffic_counts_each_tensor_once(norm, tensors):
    problem = rope.Heads(7, 3, norm=norm).build(torch.device("cpu"))
    assert problem.traffic_bytes("both") == (tensors * 3 * 512 + 2 * 64) * 7 * 4


def test_the_compressor_s_traffic_counts_each_tensor_once():
    problem = compressor.Groups(8, 4, 16, overlap=True).build(torch.device("cpu"))
    tokens, keys, bias = 8 * 32, 2 * 16, 4 * 32
    assert problem.traffic_bytes("both") == (6 * tokens + 2 * keys + 3 * bias) * 4
