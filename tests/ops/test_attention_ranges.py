"""The backward over key sets without indices, which sm90 computes key-major."""

import pytest
import torch

import tercet
from support.backends import deterministic
from support.checks import attend, check_attention
from support.compare import assert_accurate, assert_identical, assert_zero
from support.inputs import attention_inputs, int32, named
from tercet import KeyRanges


def range_inputs(device, **sizes):
    return attention_inputs(device, **{"slots": None, "rope": 0, "heads": 4} | sizes)


@pytest.mark.sanitize
@pytest.mark.parametrize("repeatable", [False, True])
def test_a_window_beside_visible_keys(gpu_backend, repeatable):
    sizes = {"queries": 5, "keys": 210, "mask": "window", "extra": (9, None, "causal")}
    inputs = range_inputs(gpu_backend.device, sinks=True, **sizes)
    check_attention(gpu_backend, inputs, repeatable=repeatable)


@named(
    {
        "three chunks": {"queries": 130, "keys": 130, "mask": "window"},
        "batch rows that end within a chunk": {"batch": 2, "queries": 67, "keys": 60},
        "several blocks of keys": {"keys": 700, "mask": "random", "extra": (200, None, "random")},
        "two items and a part": {"queries": 7, "heads": 130, "keys": 90, "dtype": torch.float16},
        "documents": {"queries": 70, "keys": 70, "mask": "documents", "sinks": True},
        "only the second set has keys": {"keys": 0, "extra": (70, None, None)},
    }
)
@pytest.mark.parametrize("keep_residual", [False, True])
def test_chunks_and_blocks(gpu_backend, case, keep_residual):
    inputs = range_inputs(gpu_backend.device, **case)
    check_attention(gpu_backend, inputs, keep_residual=keep_residual)


@pytest.mark.parametrize("repeatable", [False, True])
def test_short_ranges_far_apart_among_long_ones(gpu_backend, repeatable):
    """In a large set, sm90 records ranges of up to 256 keys and scatters the rest."""
    inputs = range_inputs(gpu_backend.device, queries=7, keys=2500, sinks=True)
    start = int32([2400, 0, 1000, 1001, 5, 191, 2243], gpu_backend.device)
    lengths = int32([100, 256, 257, 1, 0, 2, 257], gpu_backend.device)
    inputs["ranges"] = KeyRanges(start, start + lengths)
    actual = check_attention(gpu_backend, inputs, repeatable=repeatable)
    assert_zero(unseen=actual["d_kv"][256:1000])


def test_padding_and_unseen_keys_may_hold_nan(backend):
    inputs = range_inputs(backend.device, queries=6, keys=40, sinks=True)
    start, end = int32([[0, 0, 9, 20, 25, 0], [5, 7, 9, 30, 30, 0]], backend.device)
    inputs["ranges"] = KeyRanges(start, end)
    expected = check_attention(backend, inputs, repeatable=True)
    for name in ("q", "d_out"):
        inputs[name][[2, 5]] = torch.nan
    inputs["kv"][7:20] = inputs["kv"][30:] = torch.nan
    with deterministic():
        assert_identical(attend(backend, inputs), expected)


def test_compressed_keys_that_are_all_visible_stay_with_their_document(backend):
    device, offsets = backend.device, int32([0, 3, 13, 20], backend.device)
    inputs = range_inputs(device, queries=20, keys=20, extra=(3, None, None), sinks=True)
    inputs["ranges"] = KeyRanges.from_offsets(offsets, 20, window=4)
    inputs["extra_ranges"] = KeyRanges.from_offsets(offsets, 20, ratio=4)
    packed = check_attention(backend, inputs)
    second = {name: inputs[name][3:13] for name in ("q", "kv", "d_out")}
    second["extra_kv"] = inputs["extra_kv"][:2]
    second["ranges"] = KeyRanges.causal(10, window=4, device=device)
    second["extra_ranges"] = KeyRanges.causal(10, ratio=4, device=device)
    alone = attend(backend, inputs | second)
    part = {name: packed[name][3:13] for name in ("out", "d_q", "d_kv")}
    part["d_extra_kv"] = packed["d_extra_kv"][:2]
    assert_accurate(part, {name: alone[name] for name in part})


@pytest.mark.large
@pytest.mark.parametrize("repeatable", [False, True])
def test_a_v4_layer_of_several_slabs_equals_the_same_keys_listed(gpu_backend, repeatable):
    device, tokens = gpu_backend.device, 4200
    q, d_out = torch.randn(2, 2, tokens, 128, 512, dtype=torch.bfloat16, device=device)
    inputs = {
        "q": q,
        "d_out": d_out,
        "kv": torch.randn_like(q[:, :, 0]),
        "ranges": KeyRanges.causal(tokens, window=128, device=device),
        "extra_kv": torch.randn_like(q[:, : tokens // 16, 0]),
        "extra_ranges": KeyRanges.causal(tokens, ratio=16, device=device),
    }
    with deterministic(repeatable), tercet.record_backends() as plans:
        actual = attend(gpu_backend, inputs)
        again = attend(gpu_backend, inputs) if repeatable else actual
    assert all(torch.equal(actual[name], again[name]) for name in actual)
    assert max(plan.workspace_bytes for plan in plans) < 1.1 * 2**30
    window = inputs["ranges"].start[:, None] + torch.arange(128, dtype=torch.int32, device=device)
    listed = attend(gpu_backend, inputs | {"indices": window.expand(2, -1, -1)})
    for results in (actual, listed):
        results["d_q"] = results["d_q"][..., ::63, :]
        del results["out"]
    assert_accurate(actual, listed)
