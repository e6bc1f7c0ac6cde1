"""The cases for parameter sinks and hyper-parallel's attention, at small sizes."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tercet.cli.bench import meters, sinks
from tercet.cli.bench.runner import measure


def shrunk(case):
    shape = case.shape
    if isinstance(shape, sinks.Sinks):
        shape = replace(shape, queries=40, heads=3, keys=50, topk=8, sinks=min(shape.sinks, 6))
    else:
        shape = replace(shape, tokens=21, heads=2, window=6, topk=shape.topk and 3)
    return replace(case, shape=shape)


@pytest.mark.parametrize("case", [shrunk(case) for case in sinks.cases()], ids=lambda c: c.name)
def test_every_contender_passes_its_check(monkeypatch, case, device):
    monkeypatch.setattr(meters, "_MAX_REPEATS", 1)
    for contender in case.contenders:
        found = measure(replace(case, device=device.type), contender)
        assert (found.status, found.message) == ("ok", "")
        assert case.passes == "forward" or "d_kv" in found.errors


def test_flops_agree_with_the_operator():
    problem = sinks.Sinks(5, 2, 9, 4, 3, latent=16, rope=8).build(torch.device("cpu"))
    with FlopCounterMode(display=False) as counter:
        problem.run(None).sum().backward()
    logits, values = (4 + 3) * 24, 4 * 16 + 3 * 24
    assert counter.get_total_flops() == problem.flops("both") == 20 * (4 * logits + 3 * values)
