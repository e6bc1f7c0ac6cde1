"""The paths of the Hopper forward: its lazy softmax, its kernel for few heads, and its pacing."""

import pytest
import torch
from torch.nn import functional

from support.checks import attend, check_attention
from support.compare import assert_identical
from support.inputs import attention_inputs, named

# With up to 32 heads, sm90 chooses its kernel by the room in the lists.
both_kernels = pytest.mark.parametrize("room", [448, 512], ids=["wide", "narrow"])


def with_lists(inputs, keys, room):
    """Every query lists these keys, and then dead slots."""
    keys = functional.pad(keys, (0, room - len(keys)), value=-1).int()
    return inputs | {"indices": keys.repeat(len(inputs["q"]), 1).to(inputs["q"].device)}


def climbing_inputs(device, room, dtype=torch.bfloat16):
    """Each head's logits climb at a rate of their own, from 0 to 20 a tile."""
    inputs = attention_inputs(device, queries=2, keys=384, mask=None, dtype=dtype)
    inputs["q"][..., -1] = 60 * torch.linspace(0, 1, 16) ** 2
    inputs["kv"][:, -1] = torch.arange(384) / 8 - 24
    return with_lists(inputs, torch.arange(384), room)


@pytest.mark.sanitize
@both_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_heads_whose_maxima_move_at_different_times(gpu_backend, room, dtype):
    inputs = climbing_inputs(gpu_backend.device, room, dtype)
    check_attention(gpu_backend, inputs, keep_residual=True, reference_device="cpu")


@both_kernels
def test_a_head_does_not_depend_on_its_neighbours(gpu_backend, room):
    inputs = climbing_inputs(gpu_backend.device, room)
    before = attend(gpu_backend, inputs)
    inputs["q"][:, 8:] = 0
    after = attend(gpu_backend, inputs)
    assert_identical(*({n: r[n][:, :8] for n in ("out", "lse")} for r in (before, after)))


@both_kernels
def test_very_low_logits_after_a_dead_tile(gpu_backend, room):
    inputs = attention_inputs(gpu_backend.device, queries=2, mask=None, scale=1 / 32)
    inputs["q"][..., -1], inputs["kv"][..., -1] = -160, 32
    inputs = with_lists(inputs, torch.arange(-64, 128).clamp(min=-1), room)
    check_attention(gpu_backend, inputs, keep_residual=True)


@both_kernels
def test_a_late_key_that_takes_nearly_all_the_weight(gpu_backend, room):
    inputs = attention_inputs(gpu_backend.device, queries=2, mask=None, scale=1 / 24)
    inputs["q"][..., -1], inputs["kv"][:, -1] = 11, 0
    inputs["kv"][250, -1] = 24
    check_attention(gpu_backend, with_lists(inputs, torch.arange(300), room), keep_residual=True)


@pytest.mark.sanitize
@named(
    {
        "5_heads": {"heads": 5, "batch": 2, "queries": 5, "separate_rope": True},
        "32_heads": {"heads": 32, "queries": 6, "rope": 0, "extra": (70, None, "random")},
    }
)
def test_few_heads_with_uneven_and_empty_lists(gpu_backend, case):
    inputs = attention_inputs(gpu_backend.device, slots=130, mask="random", sinks=True, **case)
    inputs["indices"] = functional.pad(inputs["indices"], (0, 400), value=-1)
    inputs["indices"][..., 1, :] = -1
    check_attention(gpu_backend, inputs, reference_device="cpu")


@pytest.mark.sanitize
@both_kernels
def test_keys_that_outgrow_the_cache_give_the_same_bits(gpu_backend, room):
    device = gpu_backend.device
    inputs = attention_inputs(device, queries=150 if device.type == "cuda" else 9, mask=None)
    inputs = with_lists(inputs, torch.arange(70), room)
    inputs["indices"][2] = -1
    many = torch.empty(60_000, 576, dtype=torch.bfloat16, device=device)
    many[:300] = inputs["kv"]
    outputs = [
        gpu_backend.sparse_attention(inputs["q"], kv, inputs["indices"], value_dim=512)[0]
        for kv in (many, inputs["kv"])
    ]
    assert_identical({"out": outputs[0]}, {"out": outputs[1]})
