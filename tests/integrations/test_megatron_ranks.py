"""Megatron-Core with Tercet against Megatron-Core alone, under tensor and context parallelism."""

import warnings

import pytest
import torch

from integrations.megatron_models import (
    DENSE,
    SHARED,
    SUMMED,
    before_and_after,
    megatron,
    needs_megatron,
    stock,
)
from support.compare import assert_accurate
from support.ranks import Ranks

pytestmark = needs_megatron

PACKED = {"documents": [24, 8, 16]}
CASES = {
    "sparse": ({}, {}),
    "dense": (DENSE | SUMMED, {}),
    "packed_sparse": (SHARED | SUMMED, PACKED),
    "packed_dense": (SHARED | DENSE, PACKED | {"real": [i % 5 > 0 for i in range(48)]}),
    "padded": (DENSE | {"qk_pos_emb_head_dim": 0}, {"documents": [24, 16], "padding": 8}),
    "recompute": (
        DENSE | {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mhc"]},
        {},
    ),
}


@pytest.fixture(scope="module")
def ranks():
    pool = Ranks()
    yield pool
    pool.close()


def compare(_, device, tp, cp):
    warnings.simplefilter("ignore")
    with megatron(device, tp, cp):
        for name, (settings, inputs) in CASES.items():
            actual, ran, expected = before_and_after(stock(**settings), **inputs)
            try:
                assert_accurate(actual, expected, torch.float32)
                assert ran["sparse_attention_backward", device] >= 2
            except AssertionError as error:
                raise AssertionError(f"case {name}") from error


@pytest.mark.parametrize(("tp", "cp"), [(2, 1), (1, 2), (2, 2)])
def test_matches_megatron(ranks, device, tp, cp):
    ranks.run(compare, device.type, tp, cp, on=4, timeout=300)  # the first call imports Megatron
