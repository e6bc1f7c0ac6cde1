"""The CPU's integer estimates never change a pick or a score.

A call that asks for every key's score estimates none, so its sorted result is the truth.
"""

import pytest
import torch

import tercet
from support.compare import assert_identical
from support.inputs import indexer_inputs, named

KEYS = 3000


def fp32_inputs(**sizes):
    return indexer_inputs("cpu", **{"queries": 5, "keys": KEYS, "dtype": torch.float32} | sizes)


def assert_picks_follow_the_scores(inputs):
    keys, scores = tercet.index_topk(**inputs, topk=KEYS, order="score", return_scores=True)
    for topk in (1, 40, 400, 2000):
        best = keys[..., :topk]
        rising = best.where(best >= 0, KEYS).sort().values
        found = tercet.index_topk(**inputs, topk=topk, order="score", return_scores=True)
        assert_identical(
            {
                "picks": tercet.index_topk(**inputs, topk=topk),
                "best first": found[0],
                "score bits": found[1].view(torch.int32),
            },
            {
                "picks": rising.where(rising < KEYS, -1),
                "best first": best,
                "score bits": scores[..., :topk].view(torch.int32),
            },
        )


@named(
    {
        "odd_sizes": {"heads": 21, "width": 77},
        "one_wide_head": {"heads": 1, "width": 1100},
        "many_narrow_heads": {"heads": 1100, "width": 1},
        "any_ranges": {"batch": 2, "queries": 67, "heads": 8, "mask": "random"},
        "bf16": {"dtype": torch.bfloat16},
    }
)
def test_sizes(case):
    assert_picks_follow_the_scores(fp32_inputs(**case))


def test_fp8_keys_of_many_scales():
    inputs = fp32_inputs()
    inputs["q"], inputs["q_scales"] = tercet.quantize_fp8(inputs["q"])
    inputs["k"], inputs["k_scales"] = tercet.quantize_fp8(inputs["k"] * torch.randn(KEYS, 1).exp())
    assert_picks_follow_the_scores(inputs)


@pytest.mark.parametrize("spread", [0, 1e-7, 1e-4, 1e-2])
def test_keys_that_are_nearly_the_same(spread):
    inputs = fp32_inputs()
    inputs["k"] = torch.randn(128) + spread * inputs["k"]
    assert_picks_follow_the_scores(inputs)


def test_roundings_that_all_point_along_the_query():
    """Every channel but one is the same, so that their errors add up and none cancels."""
    inputs = fp32_inputs()
    inputs["q"].fill_(1)[..., 0] = 0.02
    inputs["k"].fill_(1)[:, 0] = 4 * torch.rand(KEYS)
    inputs["weights"].abs_()
    assert_picks_follow_the_scores(inputs)


def test_rows_that_lie_along_one_channel():
    inputs = fp32_inputs()
    inputs["q"][..., 5] *= 1000
    inputs["k"][:, 5] *= 1000
    assert_picks_follow_the_scores(inputs)


@named(
    {
        "tiny": {"q": 1e-25, "k": 1e-15},
        "tiny_weights": {"weights": 1e-40},
        "small": {"q": 1e-9, "k": 1e-9, "weights": 1e-3},
        "large": {"q": 1e10, "k": 1e10},
        "overflowing": {"q": 1e19, "k": 1e18},
        "opposite": {"q": 1e30, "k": 1e-30},
        "no_weights": {"weights": 0},
    }
)
def test_scales(case):
    inputs = fp32_inputs()
    for name, scale in case.items():
        inputs[name] *= scale
    assert_picks_follow_the_scores(inputs)


@pytest.mark.parametrize("value", [1e4, torch.inf, torch.nan])
@pytest.mark.parametrize("where", ["q", "k", "weights"])
def test_one_outlier_after_many_usual_values(where, value):
    inputs = fp32_inputs()
    inputs[where][-3].view(-1)[7] = value
    assert_picks_follow_the_scores(inputs)
