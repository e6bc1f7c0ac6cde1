"""Packed documents behave as separate calls, whatever lies between or after them."""

from itertools import pairwise

import pytest
import torch

from support.backends import deterministic
from support.checks import check_attention, check_topk
from support.compare import assert_accurate, assert_identical, assert_zero
from support.inputs import attention_inputs, indexer_inputs, int32, is_float
from support.operators import packed, taking
from support.step import (
    PER_KEY,
    PER_QUERY,
    assert_same_step,
    check_step,
    rows_of,
    step,
    step_inputs,
)
from tercet import KeyRanges


def with_offsets(inputs, offsets):
    q = inputs["q"]
    return inputs | {"ranges": KeyRanges.from_offsets(offsets, len(q), device=q.device)}


def with_documents(operator, device, tokens, offsets):
    if "offsets" in operator.make("meta", 6):  # which set the number of states
        return operator.make(device, tokens, offsets=offsets)
    return packed(operator.make(device, tokens), int32(offsets, device))


@taking("offsets", "ranges")
def test_every_operator_on_empty_documents(backend, operator):
    operator.check(backend, with_documents(operator, backend.device, 70, [0, 0, 5, 5, 70, 70]))


@taking("offsets", "ranges")
def test_no_operator_reads_a_padded_tail(backend, operator):
    inputs = with_documents(operator, backend.device, 128, [0, 37, 100])
    operator.check(backend, inputs)
    per_token = [name for name, x in inputs.items() if is_float(x) and x.shape[:1] == (128,)]
    with deterministic():
        expected = operator.run(backend, inputs)
        for name in per_token:
            inputs[name][100:] = torch.nan
        actual = operator.run(backend, inputs)
    assert_identical(actual, expected)
    tails = {"out", *(f"d_{name}" for name in per_token)} & actual.keys()
    assert_zero(**{name: actual[name][100:] for name in tails})


def test_empty_documents_change_nothing(backend):
    inputs = step_inputs(backend.device, 70)
    with_empty = check_step(backend, with_offsets(inputs, [0, 0, 5, 5, 70, 70]), repeatable=True)
    with deterministic():
        assert_identical(with_empty, step(backend, with_offsets(inputs, [0, 5, 70])))


def test_no_tokens_at_all(backend):
    results = check_step(backend, with_offsets(step_inputs(backend.device, 0), [0, 0]))
    assert_zero(d_sinks=results["d_sinks"])


@pytest.mark.parametrize("repeatable", [False, True], ids=["default", "deterministic"])
def test_a_padded_tail_may_hold_nan(backend, repeatable):
    inputs = step_inputs(backend.device, 128)
    for name in (*PER_QUERY, *PER_KEY):
        inputs[name][100:] = torch.nan
    unpadded = check_step(backend, with_offsets(rows_of(inputs, *[slice(100)] * 2), [0, 37, 100]))
    with deterministic(repeatable):
        padded = step(backend, with_offsets(inputs, [0, 37, 100]))

    tails = {name: x[100:] for name, x in padded.items() if name != "d_sinks"}
    assert_identical({"indices": tails.pop("indices")}, {"indices": -1})
    assert_accurate({"lse": tails.pop("lse")}, {"lse": inputs["sinks"].expand(28, -1)})
    assert_zero(**tails)
    assert_same_step({name: x[:100] for name, x in padded.items()}, unpadded)


def test_compressed_keys_stay_with_their_document(backend):
    device, offsets, key_offsets = backend.device, [0, 3, 13, 20], [0, 0, 2, 3]
    attention = attention_inputs(
        device, queries=20, keys=20, rope=0, extra=(3, 0, None), sinks=True
    )
    indexer = indexer_inputs(device, queries=20, keys=3)

    def run(rows, keys, window, compressed):
        part = {
            "q": indexer["q"][rows],
            "k": indexer["k"][keys],
            "weights": indexer["weights"][rows],
        }
        indices, _ = check_topk(backend, part | {"ranges": compressed}, 2)
        part = {name: attention[name][rows] for name in ("q", "kv", "d_out")}
        part |= {"indices": None, "ranges": window, "extra_kv": attention["extra_kv"][keys]}
        part |= {"extra_indices": indices, "extra_ranges": compressed}
        return check_attention(backend, attention | part)

    window = KeyRanges.from_offsets(offsets, 20, window=4, device=device)
    compressed = KeyRanges.from_offsets(offsets, 20, ratio=4, device=device)
    visible = [(position + 1) // 4 for length in (3, 10, 7) for position in range(length)]
    assert compressed.start.tolist() == [0] * 13 + [2] * 7
    assert (compressed.end - compressed.start).tolist() == visible
    packed = run(slice(20), slice(3), window, compressed)

    parts = []
    for (first, end), keys in zip(pairwise(offsets), pairwise(key_offsets), strict=True):
        window = KeyRanges.causal(end - first, window=4, device=device)
        compressed = KeyRanges.causal(end - first, ratio=4, device=device)
        parts.append(run(slice(first, end), slice(*keys), window, compressed))
    separate = {name: torch.cat([part[name] for part in parts]) for name in packed}
    assert_accurate(packed, separate | {"d_sinks": sum(part["d_sinks"] for part in parts)})
