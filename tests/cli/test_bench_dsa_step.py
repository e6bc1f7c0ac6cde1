from dataclasses import replace

import pytest
import torch

from tercet.cli.bench import contenders, dsa_step, meters
from tercet.cli.bench.runner import measure


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", list(dsa_step.cases()), ids=lambda case: case.name)
def test_every_case_passes_its_check(monkeypatch, case, device):
    monkeypatch.setattr(meters, "_MAX_REPEATS", 1)
    shape = replace(case.shape, tokens=21, heads=2, topk=3, index_heads=3, window=6)
    found = measure(replace(case, shape=shape, device=device), contenders.TERCET)
    assert (found.status, found.message) == ("ok", "")
    assert {"d_q", "d_kv", "d_index_q", "d_index_k", "d_index_weights"} <= found.errors.keys()


def test_flops_count_visible_and_picked_keys():
    problem = dsa_step.Step(4, 2, 2, index_heads=3).build(torch.device("cpu"))
    visible, picked = 1 + 2 + 3 + 4, 1 + 2 + 2 + 2
    attention = 2 * picked * (4 * 576 + 3 * 512)
    assert problem.flops("both") == 2 * (attention + 3 * 128 * (visible + 3 * picked))
