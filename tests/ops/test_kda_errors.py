"""What KDA's operators refuse, and how they say so."""

import re

import pytest
import torch

import tercet
from support.inputs import named
from support.kda import kda_inputs, without


def small(**sizes):
    return without(kda_inputs("cpu", 5, group=2, widths=(8, 6), **sizes), "d_out")


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


BAD = {
    "q_rank": ({"q": zeros(5, 8)}, "q must have 3 dimensions (packed) or 4 (batched), got [5, 8]"),
    "q_type": ({"q": zeros(5, 2, 8).double()}, "q must be bfloat16, float16 or float32"),
    "k_type": ({"k": zeros(5, 2, 8).half()}, "k must be bfloat16 [5, 2, 8], got float16 [5, 2, 8]"),
    "v_length": ({"v": zeros(4, 4, 6)}, "v must be bfloat16 [5, 4, 6], got bfloat16 [4, 4, 6]"),
    "v_heads": ({"v": zeros(5, 3, 6)}, "v must have a multiple of 2 heads, got 3"),
    "g_heads": ({"g": zeros(5, 2, 8)}, "g must be bfloat16 [5, 4, 8], got bfloat16 [5, 2, 8]"),
    "beta_rank": ({"beta": zeros(5)}, "beta must be bfloat16 [5, 4], got bfloat16 [5]"),
    "wide_keys": ({"q": zeros(5, 2, 257)}, "the key width must be from 1 to 256, got 257"),
    "a_log": ({"a_log": torch.zeros(2)}, "a_log must be float32 [4], got float32 [2]"),
    "dt_bias": ({"dt_bias": torch.zeros(4)}, "dt_bias must be float32 [32], got float32 [4]"),
    "no_gate": ({"gate": None}, "a_log must come with a bounded or softplus gate"),
    "gate": ({"gate": "relu"}, "gate must be None, 'bounded' or 'softplus', got 'relu'"),
    "lower_bound": ({"lower_bound": 0.0}, "lower_bound must be negative, got 0"),
    "beta_limit": ({"beta_limit": 0}, "beta_limit must be positive, got 0"),
    "scale": ({"scale": float("inf")}, "scale must be finite, got inf"),
    "states": (
        {"initial_state": torch.zeros(1, 4, 8, 6), "offsets": [0, 2, 5]},
        "initial_state must be float32 [2, 4, 8, 6], got float32 [1, 4, 8, 6]",
    ),
    "offsets_type": ({"offsets": [0.0, 5.0]}, "offsets must be int32 or int64 [documents + 1]"),
    "offsets_fall": (
        {"offsets": [0, 4, 2]},
        "offsets must start at 0 and rise to at most 5, got 2",
    ),
    "backend": ({"backend": "sm90"}, "backend must be cpu for tensors on the CPU, got sm90"),
}


@named(BAD)
def test_bad_arguments(case):
    changes, message = case
    with pytest.raises(ValueError, match=re.escape(f"kda: {message}")):
        tercet.kda(**small() | changes)


@pytest.mark.parametrize("name", ["q", "k", "v", "g", "beta"])
def test_a_missing_tensor(name):
    with pytest.raises(TypeError, match=f"kda: {name} must be a tensor, got NoneType"):
        tercet.kda(**small() | {name: None})


def test_offsets_need_one_row():
    with pytest.raises(
        ValueError, match="kda: offsets must come with packed input or a batch of 1"
    ):
        tercet.kda(**small(batch=2), offsets=[0, 5])


def test_a_summary_of_gradients_needs_queries():
    with pytest.raises(TypeError, match="kda_summary: q must be a tensor"):
        tercet.kda_summary(**small() | {"q": None}, d_out=zeros(5, 4, 6))


BAD_STEPS = {
    "batched": ({"q": zeros(5, 1, 2, 8)}, "q must be [N, H, K], got [5, 1, 2, 8]"),
    "state_type": (
        {"state": zeros(5, 4, 8, 6)},
        "state must be float32 [5, 4, 8, 6], got bfloat16",
    ),
    "shared_state": (
        {"state": torch.zeros(4, 8, 6).expand(5, -1, -1, -1)},
        "next_state must not overlap itself, got stride 0 in dimension 0",
    ),
    "gradient": ({"a_log": torch.zeros(4, requires_grad=True)}, "inplace must come with no_grad"),
}


@named(BAD_STEPS)
def test_bad_steps(case):
    changes, message = case
    with pytest.raises(ValueError, match=re.escape(f"kda_step: {message}")):
        tercet.kda_step(**small() | {"state": torch.zeros(5, 4, 8, 6)} | changes, inplace=True)


OBSTACLES = {
    "width": ({"widths": (64, 128)}, "sm90 needs key and value widths 128/128, got 64/128"),
    "fp32": ({"dtype": torch.float32}, "sm90 needs bfloat16 or float16, got float32"),
}


@pytest.mark.gpu
@named(OBSTACLES)
def test_other_calls_take_the_cuda_backend(case):
    sizes, reason = case
    plan = tercet.explain(tercet.kda, **without(kda_inputs("cuda", 5, **sizes), "d_out"))
    assert plan.backend == "cuda"
    assert plan.reason == reason or "needs a Hopper card" in plan.reason
