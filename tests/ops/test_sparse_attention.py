"""sparse_attention's outputs and gradients against the float64 reference, on random inputs."""

import pytest
import torch

import tercet
from support.checks import attend, check_attention
from support.compare import assert_identical
from support.inputs import attention_inputs, named

WIDTHS = {"576": {}, "512_and_64": {"separate_rope": True}, "512": {"rope": 0}}


@named(WIDTHS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("keep_residual", [False, True], ids=["rounded", "residual"])
def test_the_models_widths(backend, case, dtype, keep_residual):
    inputs = attention_inputs(backend.device, heads=64, dtype=dtype, **case)
    check_attention(backend, inputs, keep_residual=keep_residual)


@pytest.mark.parametrize("heads", [1, 8, 16, 24, 32, 64, 100, 128, 130])
@pytest.mark.parametrize("rope", [64, 0])
def test_head_counts(backend, heads, rope):
    check_attention(backend, attention_inputs(backend.device, heads=heads, rope=rope, sinks=True))


@pytest.mark.parametrize("slots", [0, 1, 2, 63, 64, 65, 100, 128, 129, 192, 256, 2176])
def test_list_lengths(backend, slots):
    check_attention(backend, attention_inputs(backend.device, queries=5, keys=3000, slots=slots))


@pytest.mark.parametrize("slots", [150, None], ids=["lists", "ranges"])
@pytest.mark.parametrize("mask", [None, "causal", "window", "documents", "random"])
@pytest.mark.parametrize("batch", [None, 3], ids=["packed", "batched"])
def test_masks(backend, batch, mask, slots):
    sizes = {"batch": batch, "queries": 11, "keys": 200, "slots": slots}
    check_attention(backend, attention_inputs(backend.device, mask=mask, **sizes))


@named(
    {
        "window_and_lists": {"slots": None, "mask": "window", "extra": (90, 70, "causal")},
        "two_ranges": {"slots": None, "mask": "window", "extra": (5, None, "causal")},
        "two_lists": {"extra": (90, 70, None), "mask": "random"},
        "either_may_be_empty": {"slots": None, "mask": "random", "extra": (90, None, "random")},
        "first_has_no_keys": {"keys": 0, "extra": (90, 70, "causal")},
        "second_has_no_keys": {"extra": (0, None, "causal")},
        "separate_rope": {"rope": 64, "separate_rope": True, "extra": (90, 70, "causal")},
        "joined_rope": {"rope": 64, "extra": (90, 70, "causal"), "dtype": torch.float16},
        "batched": {"batch": 2, "mask": "random", "extra": (90, 70, "random")},
    }
)
@pytest.mark.parametrize("sinks", [False, True], ids=["plain", "sinks"])
def test_two_key_sets(backend, case, sinks):
    check_attention(backend, attention_inputs(backend.device, sinks=sinks, **{"rope": 0} | case))


@named(
    {
        "lists": {"slots": 140},
        "ranges": {"slots": None, "keys": 200},
        "two_sets": {"slots": 20, "extra": (150, None, "random"), "sinks": True, "rope": 0},
    }
)
@pytest.mark.parametrize("heads", [16, 128])
def test_more_queries_than_multiprocessors_with_uneven_and_empty_rows(gpu_backend, case, heads):
    inputs = attention_inputs(gpu_backend.device, queries=450, heads=heads, mask="random", **case)
    check_attention(gpu_backend, inputs)


def test_whole_tiles_of_dead_slots(backend):
    inputs = attention_inputs(backend.device, queries=8, slots=320, mask=None)
    for query, (first, end) in enumerate([(0, 64), (0, 128), (64, 192), (0, 319), (1, 320)]):
        inputs["indices"][query, first:end] = -1
    check_attention(backend, inputs)


@pytest.mark.parametrize("scale", [0.0, -0.05, 0.2])
def test_scales(backend, scale):
    check_attention(backend, attention_inputs(backend.device, scale=scale), keep_residual=True)


@pytest.mark.parametrize("shift", [-160, 160])
def test_logits_beyond_the_range_of_exp(backend, shift):
    inputs = attention_inputs(backend.device, scale=1 / 32)
    inputs["q"][..., -1], inputs["kv"][..., -1] = shift, 32
    inputs["q"][..., -2], inputs["kv"][..., -2] = 32, torch.randn(300).bfloat16()
    check_attention(backend, inputs, keep_residual=True)


@pytest.mark.parametrize("direction", [1, -1], ids=["rising", "falling"])
def test_a_row_maximum_that_moves_with_every_tile(backend, direction):
    inputs = attention_inputs(backend.device, queries=5, keys=500, slots=None, scale=1 / 32)
    inputs["q"][..., -1] = 32 * direction
    inputs["kv"][:, -1] = torch.linspace(-15, 15, 500)
    check_attention(backend, inputs, keep_residual=True)


def test_sinks_that_take_everything_or_nothing(backend):
    inputs = attention_inputs(backend.device, sinks=True, mask="random")
    inputs["sinks"][:3] = torch.tensor([200, -200, -torch.inf])
    check_attention(backend, inputs)


@named(
    {
        "no_queries": {"queries": 0},
        "no_keys": {"keys": 0},
        "no_keys_in_ranges": {"keys": 0, "slots": None},
        "no_batch_rows": {"batch": 0},
    }
)
def test_empty_tensors(backend, case):
    check_attention(backend, attention_inputs(backend.device, sinks=True, **case))


@named(
    {
        "1": {"latent": 1, "rope": 0},
        "37_and_5": {"latent": 37, "rope": 5, "separate_rope": True},
        "42": {"latent": 37, "rope": 5},
        "192": {"latent": 128, "rope": 64},
        "576": {},
        "1100": {"latent": 1030, "rope": 70},
    }
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_any_width_and_fp32(general_backend, case, dtype):
    options = {"heads": 5, "slots": 70, "extra": (40, None, "window"), "sinks": True}
    inputs = attention_inputs(general_backend.device, dtype=dtype, **options, **case)
    check_attention(general_backend, inputs)


def test_inference_gives_the_bits_of_training(backend):
    inputs = attention_inputs(backend.device)
    trained = attend(backend, inputs, keep_residual=True)
    del inputs["d_out"]
    with torch.inference_mode():
        out, lse = backend.sparse_attention(**inputs)
    assert_identical({"out": out, "lse": lse}, {"out": trained["out"], "lse": trained["lse"]})


def test_only_the_output_is_differentiable_and_only_where_asked():
    q, kv = torch.randn(3, 2, 8), torch.randn(5, 8, requires_grad=True)
    out, lse = tercet.sparse_attention(q, kv)
    out.sum().backward()
    assert (out.shape, lse.requires_grad, q.grad, kv.grad.shape) == (q.shape, False, None, kv.shape)
