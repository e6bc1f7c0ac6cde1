"""attention_target against the float64 reference."""

import pytest
import torch

from support.checks import attend, check_target, teacher_of
from support.compare import assert_close
from support.inputs import attention_inputs, named


@pytest.mark.parametrize("heads", [1, 8, 16, 24, 32, 64, 100, 128, 130])
def test_head_counts(backend, heads):
    check_target(backend, attention_inputs(backend.device, heads=heads))


@pytest.mark.parametrize("slots", [0, 1, 64, 65, 100, 256, 2176])
def test_list_lengths(backend, slots):
    check_target(backend, attention_inputs(backend.device, queries=5, slots=slots))


@named(
    {
        "separate_rope": {"separate_rope": True},
        "no_rope": {"rope": 0},
        "fp16": {"dtype": torch.float16},
        "own_scale": {"scale": -0.2},
        "no_mask": {"mask": None},
        "empty_rows": {"mask": "random"},
        "batched": {"batch": 3, "mask": "documents"},
        "batched_any_ranges": {"batch": 3, "mask": "random"},
        "lse_of_more_keys_and_sinks": {"rope": 0, "extra": (50, None, "window"), "sinks": True},
        "no_queries": {"queries": 0},
        "no_keys": {"keys": 0},
    }
)
def test_widths_masks_and_layouts(backend, case):
    check_target(backend, attention_inputs(backend.device, **case))


@pytest.mark.parametrize("heads", [16, 128])
def test_more_queries_than_multiprocessors_with_uneven_and_empty_rows(gpu_backend, heads):
    inputs = attention_inputs(gpu_backend.device, queries=450, heads=heads, mask="random")
    check_target(gpu_backend, inputs)


@named(
    {"42": {"latent": 37, "rope": 5}, "37_and_5": {"latent": 37, "rope": 5, "separate_rope": True}}
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_any_width_and_fp32(general_backend, case, dtype):
    check_target(general_backend, attention_inputs(general_backend.device, dtype=dtype, **case))


def test_rows_sum_to_one_under_attentions_own_lse_and_are_constants(backend):
    inputs = attention_inputs(backend.device)
    lse = attend(backend, inputs)["lse"]
    inputs["q"].requires_grad_()
    target = backend.attention_target(teacher_of(inputs, lse), inputs["indices"], inputs["ranges"])
    assert_close(target.sum(dim=-1), 1, 5e-3)
    assert not target.requires_grad
