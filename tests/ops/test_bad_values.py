"""Offsets, ranges and indices out of bounds: refused where they are checked, else harmless."""

import pytest
import torch

import tercet
from support.backends import deterministic
from support.checks import attend
from support.compare import assert_accurate, assert_identical, assert_nowhere
from support.inputs import (
    attention_inputs,
    int32,
    moved,
    named,
    spoiled,
    with_bad_values,
    without,
)
from support.operators import OPERATORS, taking
from support.step import check_step, step, step_inputs
from tercet import KeyRanges, reference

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


def on_bad_and_good_values(backend, operator):
    inputs = operator.make(backend.device, 4, batch=2, keys=70, mask="random")
    if inputs.get("reduction") == "mean":  # its divisor reads the ranges as they are given
        inputs["reduction"] = "sum"
    if operator.function == "sink_attention":  # as does the default of this
        inputs["live"] = torch.ones(4, dtype=torch.bool, device=backend.device)
    return [operator.run(backend, each) for each in with_bad_values(inputs)]


@pytest.mark.sanitize
@taking("ranges")
def test_unchecked_bad_indices_are_dead_and_bad_ranges_are_clamped(gpu_backend, operator):
    assert_accurate(*on_bad_and_good_values(gpu_backend, operator))


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["sparse_attention", "attention_over_ranges", "indexer_loss"])
def test_unchecked_bad_values_change_no_bit_of_fixed_point_sums(gpu_backend, name):
    with deterministic():
        assert_identical(*on_bad_and_good_values(gpu_backend, OPERATORS[name]))


@pytest.mark.sanitize
def test_unchecked_bad_counts_give_every_query_a_range(gpu_backend):
    counts = {name: torch.arange(0, 300, 10).int() for name in ("offsets", "key_offsets")}
    counts |= {name: torch.ones(29).int() for name in ("lengths", "key_lengths", "remainders")}
    counts = moved({name: spoiled(x, 290) for name, x in counts.items()}, gpu_backend.device)
    packed = KeyRanges.from_offsets(**counts, num_queries=290, window=3, ratio=2)
    batched = KeyRanges.from_lengths(**without(counts, "offsets", "key_offsets"), num_queries=9)
    for bound in (packed.start, packed.end, batched.start, batched.end):
        assert_nowhere(bound == 0x7FFF7FFF, "bounds that hold the garbage of new memory")

    inputs = OPERATORS["index_topk"].make(gpu_backend.device, 290, heads=1) | {"ranges": packed}
    indices = OPERATORS["index_topk"].run(gpu_backend, inputs)["indices"]
    assert_nowhere((indices < -1) | (indices >= 290), "indices of no key")


@named(BAD_OFFSETS)
def test_unchecked_bad_offsets_give_a_finite_step(gpu_backend, case):
    inputs = step_inputs(gpu_backend.device, 21)
    inputs["ranges"] = KeyRanges.from_offsets(int32(case[0], gpu_backend.device), 21)
    results = step(gpu_backend, inputs)
    assert_nowhere((results["indices"] < -1) | (results["indices"] >= 21), "indices of no key")
    for name, result in results.items():
        assert_nowhere(~result.isfinite(), f"{name} is not finite")


def assert_offsets_are_repaired(backend, operator, inputs):
    tokens = len(inputs["q" if "q" in inputs else "x"])
    repaired = {"offsets": inputs["offsets"].clamp(0, tokens).cummax(0).values}
    assert_identical(operator.run(backend, inputs), operator.run(backend, inputs | repaired))


@pytest.mark.sanitize
@taking("offsets")
@named({"wild": [3, -(2**31), 260, 4, 150, 2**31 - 1, 20], "falling": [70, 40, 0]})
def test_unchecked_offsets_are_clamped_and_never_fall(gpu_backend, operator, case):
    inputs = operator.make(gpu_backend.device, 270, offsets=case)
    assert_offsets_are_repaired(gpu_backend, operator, inputs)


@pytest.mark.sanitize
def test_more_unchecked_offsets_than_a_block_has_threads(gpu_backend):
    offsets = (torch.arange(700) + torch.randint(-40, 40, (700,))).tolist()
    operator = OPERATORS["causal_conv"]
    inputs = operator.make(gpu_backend.device, 690, offsets=offsets, channels=8)
    assert_offsets_are_repaired(gpu_backend, operator, inputs)


@pytest.mark.sanitize
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_unchecked_blocks_outside_the_pool_read_as_zeros(gpu_backend, fp8):
    operator = OPERATORS["paged_fp8_topk"]
    inputs = operator.make("cpu", 3, batch=2, keys=200, page=5, topk=150)
    if not fp8:
        inputs = without(inputs, "q_scales", "k_scales") | {x: inputs[x].bfloat16() for x in "qk"}
    blocks = len(inputs["k"])
    table = spoiled(inputs["block_table"], blocks)
    actual = operator.run(gpu_backend, moved(inputs | {"block_table": table}, gpu_backend.device))

    pools = {name: inputs[name].float() for name in ("k", "k_scales") if name in inputs}
    pools = {name: torch.cat([x, torch.zeros_like(x[:1])]) for name, x in pools.items()}
    pools["block_table"] = table.where((table >= 0) & (table < blocks), blocks)
    assert_identical(moved(actual, "cpu"), operator.run(reference, inputs | pools))


@pytest.mark.sanitize
def test_unchecked_key_offsets_are_clamped_and_never_fall(gpu_backend):
    operator, offsets = OPERATORS["compress_kv"], list(range(0, 300, 10))
    wild = int32(offsets) // 2 + torch.randint(-20, 20, (30,))
    inputs = operator.make(gpu_backend.device, 290, offsets=offsets, key_offsets=wild.tolist())
    inputs["lengths"] = spoiled(torch.full_like(inputs["offsets"][1:], 9), 10)
    repaired = {
        "key_offsets": inputs["key_offsets"].clamp(0, 145).cummax(0).values,
        "lengths": inputs["lengths"].clamp(0, 10),
    }
    assert_identical(*(operator.run(gpu_backend, x) for x in (inputs, inputs | repaired)))
