"""Tiny cases that together launch every GPU kernel, for ``compute-sanitizer pytest -m sanitize``.

References run on the host, so that the sanitizer watches little but the kernels under test.
"""

import pytest
import torch

from support.backends import EMULATED, deterministic
from support.checks import attend, check_attention, check_loss, check_target, check_topk
from support.compare import assert_accurate
from support.inputs import (
    attention_inputs,
    in_float64,
    indexer_inputs,
    loss_inputs,
    moved,
    named,
)
from support.step import step, step_inputs
from tercet import KeyRanges, reference

pytestmark = pytest.mark.sanitize

both_modes = pytest.mark.parametrize("repeatable", [False, True], ids=["default", "deterministic"])

# Lists of 200 slots take several tiles and end in a ragged one.
ATTENTION = {
    "576": {"heads": 70, "batch": 2, "queries": 2},
    "512_fp16": {"rope": 0, "dtype": torch.float16, "sinks": True, "extra": (70, None, "random")},
}
INDEXER = {
    "5_heads": {"heads": 5, "batch": 2},
    "24_heads": {"heads": 24},
    "80_heads_fp16": {"heads": 80, "dtype": torch.float16},
}


def on_host(results):
    return moved(results, "cpu")


@named(ATTENTION)
@both_modes
def test_attention(gpu_backend, case, repeatable):
    inputs = attention_inputs(gpu_backend.device, **{"queries": 3, "slots": 200} | case)
    options = {"repeatable": repeatable, "keep_residual": repeatable}
    check_attention(gpu_backend, inputs, reference_device="cpu", **options)


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_backend", ["sm90"], indirect=True)
def test_attention_with_several_items_for_a_block(gpu_backend):
    inputs = attention_inputs(gpu_backend.device, heads=2, queries=150, slots=130)
    check_attention(gpu_backend, inputs, reference_device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_backend", ["sm90"], indirect=True)
@named(
    {
        "single": {"heads": 2, "queries": 33},
        "paired": {"heads": 65, "queries": 33, "rope": 0, "extra": (9, None, "causal")},
    }
)
def test_deterministic_attention_with_narrow_sums(gpu_backend, case):
    """The 32nd query sets the units. Some keys have none, and the last query exceeds them all."""
    inputs = attention_inputs(gpu_backend.device, keys=50, slots=60, mask=None, **case)
    inputs["d_out"][-1] *= 16
    check_attention(gpu_backend, inputs, repeatable=True, reference_device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_backend", ["sm90"], indirect=True)
def test_attention_with_several_queries_for_a_pair_of_blocks(gpu_backend):
    queries = 7 if EMULATED else 140
    inputs = attention_inputs(
        gpu_backend.device, heads=65, queries=queries, slots=130, mask="random"
    )
    check_attention(gpu_backend, inputs, reference_device="cpu")


@pytest.mark.gpu
@pytest.mark.skipif(EMULATED, reason="the sums must outgrow L2, which takes minutes to emulate")
@pytest.mark.parametrize("gpu_backend", ["sm90"], indirect=True)
@pytest.mark.parametrize("heads", [2, 65])
@both_modes
def test_attention_that_sweeps_its_sums(gpu_backend, heads, repeatable):
    """The keys lie far apart among 96,000 rows."""
    apart = 320
    inputs = attention_inputs("cpu", heads=heads, queries=150, keys=300, slots=130, mask=None)
    spread = {
        "kv": inputs["kv"].repeat_interleave(apart, dim=0),
        "indices": (inputs["indices"] * apart).clamp(min=-1),
    }
    with deterministic(repeatable):
        actual = on_host(attend(gpu_backend, moved(inputs | spread, gpu_backend.device)))
    actual["d_kv"] = actual["d_kv"].unflatten(0, (-1, apart)).sum(dim=1)
    assert_accurate(actual, attend(reference, in_float64(inputs)))


@named(ATTENTION)
def test_target(gpu_backend, case):
    inputs = attention_inputs(gpu_backend.device, **{"queries": 3, "slots": 200} | case)
    check_target(gpu_backend, inputs, reference_device="cpu")


@named(INDEXER)
@pytest.mark.parametrize("order", ["index", "score"])
def test_topk(gpu_backend, case, order):
    inputs = indexer_inputs(gpu_backend.device, queries=5, keys=1100, mask="random", **case)
    check_topk(gpu_backend, inputs, 200, order, reference_device="cpu")


@named(INDEXER)
@both_modes
def test_loss(gpu_backend, case, repeatable):
    inputs = loss_inputs(gpu_backend.device, queries=3, slots=200, **case)
    check_loss(gpu_backend, inputs, repeatable=repeatable, reference_device="cpu")


def test_packed_documents_and_padding(gpu_backend):
    inputs = step_inputs(gpu_backend.device, 6)
    inputs["ranges"] = KeyRanges.from_offsets([0, 2, 2, 5], 6, device=gpu_backend.device)
    actual = on_host(step(gpu_backend, inputs, 2))
    assert_accurate(actual, step(reference, in_float64(on_host(inputs)), 2))


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_backend", ["cuda"], indirect=True)
def test_odd_widths_in_fp32(gpu_backend):
    device, sizes = gpu_backend.device, {"queries": 3, "heads": 5, "dtype": torch.float32}
    inputs = attention_inputs(device, latent=37, rope=5, **sizes)
    check_attention(gpu_backend, inputs, reference_device="cpu")
    check_target(gpu_backend, inputs, reference_device="cpu")
    check_topk(gpu_backend, indexer_inputs(device, width=37, **sizes), 9, reference_device="cpu")
    check_loss(gpu_backend, loss_inputs(device, width=37, **sizes), reference_device="cpu")
