"""Offsets, ranges and indices out of bounds: refused where they are checked, else harmless."""

import pytest

import tercet
from support.backends import deterministic
from support.checks import attend
from support.compare import assert_accurate
from support.inputs import (
    attention_inputs,
    moved,
    named,
    with_bad_values,
)
from support.operators import taking
from support.step import check_step, step_inputs
from tercet import KeyRanges

BAD_OFFSETS = {
    "no_leading_zero": ([3, 8], "3 at position 0"),
    "falling": ([0, 9, 4, 21], "4 at position 2"),
    "negative": ([0, -(2**31), 21], "-2147483648 at position 1"),
    "past_the_end": ([0, 5, 2**31 - 1], "2147483647 at position 2"),
}


@pytest.fixture
def checked_device(device, monkeypatch):
    """The host always checks values, and a GPU on request."""
    if device.type == "cuda":
        monkeypatch.setenv("TERCET_CHECK", "1")
    return device


def first_launch(operator, inputs):
    return tercet.explain(operator.run, tercet, inputs).operator


@named(BAD_OFFSETS)
def test_checks_refuse_bad_offsets(checked_device, case):
    offsets, found = case
    message = f"key_ranges: offsets must start at 0 and rise to at most 21, got {found}"
    with pytest.raises(ValueError, match=message):
        KeyRanges.from_offsets(offsets, 21, device=checked_device)


def test_checks_refuse_an_offset_that_int32_would_wrap(checked_device):
    with pytest.raises(ValueError, match="offsets must start at 0"):
        KeyRanges.from_offsets([0, 2**32 + 5], 21, device=checked_device)


@taking("offsets")
@named(BAD_OFFSETS)
def test_checks_refuse_the_bad_offsets_of_an_operator(checked_device, operator, case):
    offsets, found = case
    message = f"{operator.function}: offsets must start at 0 and rise to at most 21, got {found}"
    with pytest.raises(ValueError, match=message):
        operator.run(tercet, operator.make(checked_device, 21, offsets=offsets))


@taking("indices")
@pytest.mark.parametrize("index", [-2, 50])
def test_checks_refuse_bad_indices(checked_device, operator, index):
    inputs = operator.make(checked_device, 50, batch=2)
    inputs["indices"][1, 4, -1] = index
    need = f"indices must be from -1 to 49, got {index} at query 4 of batch row 1"
    with pytest.raises(ValueError, match=f"{first_launch(operator, inputs)}: {need}"):
        operator.run(tercet, inputs)


@taking("ranges")
@pytest.mark.parametrize(("start", "end"), [(-1, 5), (6, 5), (0, 51)])
def test_checks_refuse_bad_ranges(checked_device, operator, start, end):
    inputs = operator.make(checked_device, 50)
    inputs["ranges"].start[3], inputs["ranges"].end[3] = start, end
    need = rf"ranges must satisfy 0 <= start <= end <= 50, got \[{start}, {end}\) at query 3"
    with pytest.raises(ValueError, match=f"{first_launch(operator, inputs)}: {need}"):
        operator.run(tercet, inputs)


def test_checks_name_the_second_key_set(checked_device):
    inputs = attention_inputs(checked_device, extra=(9, 4, None))
    inputs["extra_indices"][2, 0] = 9
    with pytest.raises(ValueError, match=r"extra_keys\.indices must be from -1 to 8, got 9"):
        attend(tercet, inputs)


def test_checks_pass_good_values(checked_device):
    check_step(tercet, step_inputs(checked_device, 21, batch=2, mask="documents"))


def test_the_lists_of_padding_may_hold_anything(checked_device):
    inputs = attention_inputs(checked_device, mask="documents")
    expected = attend(tercet, inputs)
    inputs["indices"][-1] = 2**31 - 1
    assert_accurate(attend(tercet, inputs), expected)


@pytest.mark.sanitize
@taking("ranges")
@pytest.mark.parametrize("repeatable", [False, True], ids=["default", "deterministic"])
def test_unchecked_bad_indices_are_dead_and_bad_ranges_are_clamped(
    gpu_backend, operator, repeatable
):
    bad, good = with_bad_values(operator.make("cpu", 6, batch=2, keys=140, mask="random"))
    with deterministic(repeatable):
        actual = operator.run(gpu_backend, moved(bad, gpu_backend.device))
    assert_accurate(moved(actual, "cpu"), operator.run(tercet, good))
