"""The benchmark's cases for the convolution and the gated norm, at small sizes."""

from dataclasses import replace

import pytest
import torch

from tercet.cli.bench import contenders, kda_layer, meters
from tercet.cli.bench.runner import measure


@pytest.mark.parametrize("case", list(kda_layer.cases()), ids=lambda case: case.name)
def test_every_contender_passes_its_check(monkeypatch, case, device):
    monkeypatch.setattr(meters, "_MAX_REPEATS", 1)
    small = replace(case, shape=replace(case.shape, tokens=35, heads=2), device=device.type)
    for contender in case.contenders:
        if device.type == "cuda" or contender != contenders.TERCET_CUDA:
            found = measure(small, contender)
            assert (found.status, found.message) == ("ok", ""), contender
            assert ("d_weight" in found.errors) == (case.passes != "forward")


@pytest.mark.parametrize(("shape", "tensors"), [(kda_layer.Convolution, 5), (kda_layer.Norm, 8)])
def test_traffic_counts_each_tensor_once(shape, tensors):
    assert shape(7, 3).build(torch.device("cpu")).traffic_bytes("both") == tensors * 7 * 3 * 128 * 4
