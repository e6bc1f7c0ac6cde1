"""Sizes that overflow 32-bit offsets and grid limits, or whose score matrix would not fit."""

import gc
import math
from contextlib import contextmanager

import pytest
import torch

from support.checks import assert_best_keys, distill
from support.compare import assert_accurate
from support.inputs import in_float64
from support.step import assert_same_step, check_step, rows_of, step
from tercet import KeyRanges, Teacher, reference

pytestmark = pytest.mark.large

MIB = 2**20


@pytest.fixture(autouse=True)
def _free_memory():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 * 1024 * MIB:
        pytest.skip("needs 40 GiB of free GPU memory")
    yield
    gc.collect()
    torch.cuda.empty_cache()


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def large_inputs(*shape, heads=16, index_heads=4):
    """Like ``step_inputs``, but drawn on the GPU."""
    return {
        "q": normal(*shape, heads, 576),
        "kv": normal(*shape, 576),
        "sinks": normal(heads, dtype=torch.float32),
        "index_q": normal(*shape, index_heads, 128),
        "index_k": normal(*shape, 128),
        "weights": normal(*shape, index_heads, dtype=torch.float32) / (64 * index_heads) ** 0.5,
        "d_out": normal(*shape, heads, 512),
        "d_loss": normal(*shape, dtype=torch.float32),
    }


def window(offsets):
    return {"ranges": KeyRanges.from_offsets(offsets, offsets[-1], window=48, device="cuda")}


def last_rows(results, count):
    """The results of the last document, with indices that count from its first key."""
    last = {name: x[-count:].clone() for name, x in results.items() if name != "d_sinks"}
    first_key = len(results["indices"]) - count
    last["indices"] = (last["indices"] - first_key).clamp(min=-1)
    return last


@pytest.mark.parametrize(
    ("length", "heads", "index_heads"),
    [(32768 + 64, 128, 4), (262144 + 64, 1, 64)],
    ids=["attention", "indexer"],
)
def test_the_last_document_lies_past_2_to_the_31_elements(gpu_backend, length, heads, index_heads):
    inputs = large_inputs(length, heads=heads, index_heads=index_heads)
    last = last_rows(step(gpu_backend, inputs | window([0, length - 64, length]), 32), 64)
    alone = check_step(gpu_backend, rows_of(inputs, *[slice(-64, None)] * 2) | window([0, 64]), 32)
    assert_same_step(last, last_rows(alone, 64))


def test_more_than_65535_queries(gpu_backend):
    inputs = large_inputs(70000)
    whole = step(gpu_backend, inputs | window([0, 35000, 70000]), 32)
    first, second = (
        step(gpu_backend, rows_of(inputs, rows, rows) | window([0, 35000]), 32)
        for rows in (slice(35000), slice(35000, None))
    )
    d_sinks = first.pop("d_sinks") + second["d_sinks"]
    assert_accurate({"d_sinks": whole["d_sinks"]}, {"d_sinks": d_sinks})
    assert_same_step({name: whole[name][:35000] for name in first}, first)
    assert_same_step(last_rows(whole, 35000), last_rows(second, 35000))


def test_more_than_65535_batch_rows(gpu_backend):
    inputs = large_inputs(70000, 3, heads=1) | window([0, 3])
    last = {name: x[-9:] for name, x in step(gpu_backend, inputs, 2).items() if name != "d_sinks"}
    alone = check_step(gpu_backend, rows_of(inputs, *[slice(-9, None)] * 2), 2)
    assert_same_step(last, {name: alone[name] for name in last})


@contextmanager
def new_memory_at_most(limit_bytes):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    yield
    assert (torch.cuda.max_memory_allocated() - before) // MIB <= limit_bytes // MIB


def test_long_context_needs_bounded_scratch(gpu_backend):
    length, topk, small = 131072, 2048, 32 * MIB
    list_bytes = 4 * length * topk
    inputs = large_inputs(length, heads=1)
    q, k, weights = (inputs[name] for name in ("index_q", "index_k", "weights"))
    ranges = KeyRanges.causal(length, device="cuda")
    # Only a few rows have an upstream gradient, so that they alone make the keys' gradient.
    rows = torch.tensor([5, 2047, 2048, 70000, length - 2, length - 1], device="cuda")
    d_loss = torch.zeros(length, device="cuda").index_fill(0, rows, 1)
    lse = torch.full((length, 1), math.log(topk), device="cuda")

    whole = {"q": q, "k": k, "weights": weights, "ranges": ranges}
    with new_memory_at_most(2 * list_bytes + 256 * MIB + small):
        indices, scores = gpu_backend.index_topk(**whole, topk=topk, return_scores=True)
    whole |= {"indices": indices, "reduction": "none", "d_loss": d_loss}
    gradient_bytes = q.nbytes + weights.nbytes + k.nbytes + 4 * k.numel()
    with new_memory_at_most(2 * list_bytes + gradient_bytes + small):
        actual = distill(gpu_backend, whole | {"target": Teacher(inputs["q"], inputs["kv"], lse)})

    few = whole | {name: whole[name][rows] for name in ("q", "weights", "indices", "d_loss")}
    few = in_float64(few) | {"ranges": KeyRanges(ranges.start[rows], ranges.end[rows])}
    assert_best_keys(few, indices[rows], scores[rows], "index")
    teacher = Teacher(inputs["q"][rows].double(), inputs["kv"].double(), lse[rows])
    actual |= {name: actual[name][rows] for name in ("loss", "d_q", "d_weights")}
    assert_accurate(actual, distill(reference, few | {"target": teacher}))
