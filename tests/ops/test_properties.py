"""Shapes and options in combinations that nobody listed. The examples are the same on every run."""

from itertools import accumulate

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from support.checks import check_attention, check_loss, check_target, check_topk
from support.compare import assert_identical
from support.inputs import attention_inputs, indexer_inputs, loss_inputs
from tercet import KeyRanges, reference

# No shrinking: the examples are small already, and a faulty kernel should not run on and on.
quick = settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)

masks = st.sampled_from([None, "causal", "window", "documents", "random"])
slots = st.integers(1, 200)
shared = {
    "batch": st.none() | st.integers(1, 3),
    "queries": st.integers(1, 9),
    "keys": st.integers(1, 300),
    "heads": st.integers(1, 140),
    "mask": masks,
    "dtype": st.sampled_from([torch.bfloat16, torch.float16]),
}
rope = st.sampled_from([{"rope": 0}, {"rope": 64}, {"rope": 64, "separate_rope": True}])
attention_sizes = shared | {
    "slots": st.none() | slots,
    "extra": st.none() | st.tuples(st.integers(1, 100), st.none() | slots, masks),
    "sinks": st.booleans(),
}


@quick
@given(sizes=st.fixed_dictionaries(attention_sizes), rope=rope, repeatable=st.booleans())
def test_attention(backend, sizes, rope, repeatable):
    torch.manual_seed(0)
    inputs = attention_inputs(backend.device, **sizes, **rope)
    check_attention(backend, inputs, repeatable=repeatable, keep_residual=True)


@quick
@given(sizes=st.fixed_dictionaries(shared | {"slots": slots}), rope=rope)
def test_target(backend, sizes, rope):
    torch.manual_seed(0)
    check_target(backend, attention_inputs(backend.device, **sizes, **rope))


@quick
@given(sizes=st.fixed_dictionaries(shared), topk=slots, order=st.sampled_from(["index", "score"]))
def test_topk(backend, sizes, topk, order):
    torch.manual_seed(0)
    check_topk(backend, indexer_inputs(backend.device, **sizes), topk, order)


@quick
@given(
    # With one key, the gradients of its repeats cancel, and leave nothing to compare with.
    sizes=st.fixed_dictionaries(shared | {"slots": slots, "keys": st.integers(30, 300)}),
    normalize=st.booleans(),
    repeatable=st.booleans(),
)
def test_loss(backend, sizes, normalize, repeatable):
    torch.manual_seed(0)
    inputs = loss_inputs(backend.device, **sizes) | {"normalize": normalize}
    check_loss(backend, inputs, repeatable=repeatable)


@quick
@given(
    documents=st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), max_size=6),
    padding=st.integers(0, 3),
    window=st.none() | st.integers(1, 8),
    ratio=st.integers(1, 5),
)
def test_key_ranges(device, documents, padding, window, ratio):
    offsets, key_offsets = ([0, *accumulate(sizes[i] for sizes in documents)] for i in (0, 1))
    options = {"key_offsets": key_offsets, "window": window, "ratio": ratio}
    actual = KeyRanges.from_offsets(offsets, offsets[-1] + padding, **options, device=device)
    expected = reference.key_ranges(offsets, offsets[-1] + padding, **options)
    assert_identical(
        {"start": actual.start, "end": actual.end}, {"start": expected.start, "end": expected.end}
    )
