from dataclasses import replace

import pytest
import torch

from tercet.cli.bench import contenders, dsa_shard, meters
from tercet.cli.bench.dsa_step import Step
from tercet.cli.bench.runner import measure


@pytest.mark.parametrize("case", list(dsa_shard.cases())[::2], ids=lambda case: case.name)
def test_each_model_passes_its_check(monkeypatch, case, device):
    monkeypatch.setattr(meters, "_MAX_REPEATS", 1)
    whole = replace(case.shape.whole, tokens=84, heads=2, topk=3, index_heads=3, window=6)
    case = replace(case, shape=dsa_shard.Shard(whole, 4), device=device.type)
    found = measure(case, contenders.TERCET)
    assert (found.status, found.message) == ("ok", "")
    assert {"d_q", "d_kv", "d_index_q", "d_index_k", "d_index_weights"} <= found.errors.keys()


def test_a_shard_has_the_middle_queries_and_every_key():
    problem = dsa_shard.Shard(Step(16, 2, 2, index_heads=3), 4).build(torch.device("cpu"))
    assert problem.ranges.end.tolist() == [7, 8, 9, 10]
    assert [x.shape[1] for x in problem.leaves] == [4, 4, 4, 16, 16]
