"""Shapes, documents, strides, types and options in combinations that nobody listed.

The examples are the same on every run. ``TERCET_EXAMPLES`` sets how many each operator gets.
"""

import os
from itertools import accumulate

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from support.backends import deterministic
from support.compare import assert_identical
from support.draws import Draws
from support.operators import every_operator
from support.views import VIEWS, contiguous, each_tensor
from tercet import KeyRanges, reference

EXAMPLES = int(os.environ.get("TERCET_EXAMPLES", "12"))

# No shrinking: the examples are small already, and a faulty kernel should not run on and on.
quick = settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)


def check_example(backend, operator, seed):
    draws = Draws(seed, general=backend.name != "sm90")
    sizes, views = operator.draw(draws), draws.one_of([contiguous], VIEWS)
    torch.manual_seed(seed)
    inputs = each_tensor(lambda x: draws.choice(views)(x), operator.make(backend.device, **sizes))
    try:
        with deterministic(draws.flag()):
            operator.check(backend, inputs)
    except AssertionError as fault:
        raise AssertionError(f"example {seed}, {sizes}\n{fault}") from None


@every_operator
def test_random_examples_match_the_reference(backend, operator):
    for seed in range(EXAMPLES):
        check_example(backend, operator, seed)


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
