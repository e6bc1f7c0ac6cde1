"""Offsets, ranges and indices out of bounds: refused where they are checked, else harmless."""

import pytest
import torch

import tercet
from support.checks import attend, check_topk, distill, teacher_of
from support.compare import assert_accurate, assert_identical, assert_nowhere
from support.inputs import (
    attention_inputs,
    indexer_inputs,
    int32,
    loss_inputs,
    named,
    with_bad_values,
)
from support.step import check_step, step, step_inputs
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


def target(ops, inputs):
    teacher = teacher_of(inputs, inputs["q"].new_ones(inputs["q"].shape[:-1], dtype=torch.float32))
    return {"target": ops.attention_target(teacher, inputs["indices"], inputs["ranges"])}


LIST_READERS = {
    "sparse_attention": (attention_inputs, attend),
    "attention_target": (attention_inputs, target),
    "indexer_loss": (loss_inputs, distill),
}


@named(BAD_OFFSETS)
def test_checks_refuse_bad_offsets(checked_device, case):
    offsets, found = case
    message = f"key_ranges: offsets must start at 0 and rise to at most 21, got {found}"
    with pytest.raises(ValueError, match=message):
        KeyRanges.from_offsets(offsets, 21, device=checked_device)


def test_checks_refuse_an_offset_that_int32_would_wrap(checked_device):
    with pytest.raises(ValueError, match="offsets must start at 0"):
        KeyRanges.from_offsets([0, 2**32 + 5], 21, device=checked_device)


@pytest.mark.parametrize("operator", LIST_READERS)
@pytest.mark.parametrize("index", [-2, 50])
def test_checks_refuse_bad_indices(checked_device, operator, index):
    make_inputs, run = LIST_READERS[operator]
    inputs = make_inputs(checked_device, batch=2, keys=50)
    inputs["indices"][1, 4, -1] = index
    message = f"{operator}: indices must be from -1 to 49, got {index} at query 4 of batch row 1"
    with pytest.raises(ValueError, match=message):
        run(tercet, inputs)


@pytest.mark.parametrize(("start", "end"), [(-1, 5), (6, 5), (0, 51)])
def test_checks_refuse_bad_ranges(checked_device, start, end):
    inputs = indexer_inputs(checked_device, keys=50)
    inputs["ranges"].start[3], inputs["ranges"].end[3] = start, end
    need = "ranges must satisfy 0 <= start <= end <= 50"
    with pytest.raises(ValueError, match=rf"index_topk: {need}, got \[{start}, {end}\) at query 3"):
        tercet.index_topk(**inputs, topk=4)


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


@named(LIST_READERS)
def test_unchecked_bad_indices_are_dead_and_bad_ranges_are_clamped(gpu_backend, case):
    make_inputs, run = case
    bad, good = with_bad_values(make_inputs(gpu_backend.device, batch=2, mask="random"))
    assert_accurate(run(gpu_backend, bad), run(gpu_backend, good))


def test_unchecked_bad_ranges_are_clamped_without_a_list(gpu_backend):
    device = gpu_backend.device
    bad, good = with_bad_values(attention_inputs(device, batch=2, mask="random", slots=None))
    assert_accurate(attend(gpu_backend, bad), attend(gpu_backend, good))
    bad, good = with_bad_values(indexer_inputs(device, batch=2, mask="random"))
    expected, _ = check_topk(gpu_backend, good, 70)
    assert_identical({"indices": gpu_backend.index_topk(**bad, topk=70)}, {"indices": expected})


@named(BAD_OFFSETS)
def test_unchecked_bad_offsets_give_finite_results(gpu_backend, case):
    inputs = step_inputs(gpu_backend.device, 21)
    inputs["ranges"] = KeyRanges.from_offsets(int32(case[0], gpu_backend.device), 21)
    results = step(gpu_backend, inputs)
    assert_nowhere((results["indices"] < -1) | (results["indices"] >= 21), "indices of no key")
    for name, result in results.items():
        assert_nowhere(~result.isfinite(), f"{name} is not finite")
