"""The KV compressor against its definition."""

import itertools

import pytest
import torch
from hypothesis import given, strategies
from torch.nn import functional

import tercet
from ops.test_properties import quick
from support.compare import assert_accurate, assert_close, assert_identical, assert_zero
from support.inputs import int32, named
from support.rope import check, compress, compressor_inputs
from tercet import KeyRanges, reference

RAGGED = [0, 3, 13, 13, 20, 28]  # then padding
CASES = {
    "V4's ratio 4": {"shape": (70, 1024), "overlap": True},
    "V4's ratio 128": {"shape": (700, 512), "ratio": 128, "offsets": [0, 127, 384, 700]},
    "glm5_next's pools": {"shape": (2, 100, 128), "ratio": 16},
    "packed": {"shape": (37, 32), "offsets": RAGGED},
    "packed, with the overlap": {"shape": (37, 32), "offsets": RAGGED, "overlap": True},
    "packed in a batch of 1": {"shape": (1, 37, 32), "offsets": RAGGED, "overlap": True},
    "padded rows": {"shape": (4, 14, 32), "lengths": [14, 0, 3, 9], "overlap": True},
    "padded documents": {"shape": (37, 32), "offsets": RAGGED, "lengths": [3, 7, 0, 2, 8]},
    "gaps between keys": {"offsets": [0, 9, 22], "key_offsets": [0, 4, 8], "num_keys": 9},
    "no spare row": {"shape": (37, 32), "offsets": RAGGED, "num_keys": 5},
    "spare rows in a batch": {"shape": (2, 9, 32), "num_keys": 4},
    "no bias": {"bias": False, "overlap": True},
    "fp16": {"dtype": torch.float16, "overlap": True},
    "fp32": {"dtype": torch.float32, "overlap": True},
    **{f"ratio {r}": {"shape": (3 * r + 1, 24), "ratio": r} for r in (1, 3, 9, 100, 1024)},
    **{
        f"ratio {r} with the overlap": {"shape": (3 * r + 1, 16), "ratio": r, "overlap": True}
        for r in (1, 5, 128, 512, 1024)
    },
    **{f"width {d}": {"shape": (13, 2 * d), "overlap": True} for d in (1, 4, 12, 37, 520)},
    "no whole group": {"shape": (3, 32)},
    "no tokens": {"shape": (0, 32)},
    "no rows": {"shape": (0, 9, 32)},
    "no documents": {"offsets": [0]},
    "more documents than a block has threads": {
        "shape": (1500, 8),
        "offsets": [0, *itertools.accumulate(i % 11 for i in range(300))],
    },
    "more keys than the card holds at once": {"shape": (2, 2200, 136), "ratio": 1},
}


@named(CASES)
def test_matches_the_definition(backend, case):
    check(compress, backend, compressor_inputs(backend.device, **case))


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [136, 5])
@pytest.mark.parametrize(("ratio", "overlap"), [(4, True), (18, False), (126, True)])
def test_every_kernel(general_backend, width, ratio, overlap):
    offsets = [0, 3, 3, 2 * ratio + 90, 3 * ratio + 140]
    options = {"ratio": ratio, "overlap": overlap, "offsets": offsets}
    shape = offsets[-1] + 5, width * (2 if overlap else 1)
    check(compress, general_backend, compressor_inputs(general_backend.device, shape, **options))


@quick
@given(
    sizes=strategies.lists(strategies.integers(0, 60), min_size=1, max_size=5),
    ratio=strategies.integers(1, 20),
    width=strategies.integers(1, 40) | strategies.integers(1, 40).map(lambda n: 4 * n),
    overlap=strategies.booleans(),
)
def test_any_shape(general_backend, sizes, ratio, width, overlap):
    offsets = [0, *itertools.accumulate(sizes)]
    shape = offsets[-1] + 2, width * (2 if overlap else 1)
    options = {"ratio": ratio, "overlap": overlap, "offsets": offsets, "dtype": torch.float32}
    check(compress, general_backend, compressor_inputs(general_backend.device, shape, **options))


@pytest.mark.parametrize("ops", [tercet, reference])
def test_the_overlap_by_hand(ops):
    """Token t holds t for the next key and 100 + t for its own. Odd tokens weigh three times."""
    x = torch.arange(7.0)[:, None] + torch.tensor([0, 100])
    bias = torch.tensor([[1.0, 1], [3, 3]]).log()
    out, starts = ops.compress_kv(x, 0 * x, bias, ratio=2, overlap=True, offsets=[0, 5, 7])
    assert starts.tolist() == [0, 2, 5]
    assert_close(out.flatten(), [100.75, (0.75 + 102.75) / 2, 105.75], 1e-6)


@pytest.mark.parametrize("lengths", [None, [3, 7, 7]])
def test_keys_are_numbered_as_in_key_ranges(device, lengths):
    """Documents of 3, 10 and 7 tokens have 0, 2 and 1 keys, each visible from its last token on."""
    x, options = torch.ones(20, 8, device=device), {"ratio": 4, "lengths": lengths}
    offsets = int32([0, 3, 13, 20], device)
    out, starts = tercet.compress_kv(x, x, offsets=offsets, **options)
    assert starts.tolist() == [3, 7 if lengths is None else -1, 13, -1, -1]
    assert_identical({"out": out}, {"out": (starts >= 0)[:, None].expand(-1, 8)})
    ranges = KeyRanges.from_offsets(offsets, 20, **options)
    for key, start in enumerate(starts.tolist()):
        seen_by = ((ranges.start <= key) & (key < ranges.end)).nonzero().flatten().tolist()
        assert seen_by[:1] == ([] if start < 0 else [start + 3])


def test_what_no_key_pools_is_not_read(backend):
    inputs = compressor_inputs(backend.device, (37, 32), offsets=RAGGED, overlap=True)
    expected = compress(backend, inputs)
    unread = torch.zeros(37, 32, dtype=torch.bool, device=backend.device)
    unread[[0, 1, 2, 11, 12, 17, 18, 19, *range(28, 37)]] = True
    unread[[*range(7, 11), *range(13, 17), *range(24, 28)], :16] = True
    poisoned = {name: inputs[name].masked_fill(unread, torch.nan) for name in ("x", "logits")}
    inputs["d_out"][5:] = torch.nan
    assert_identical(compress(backend, inputs | poisoned), expected)
    assert_zero(d_x=expected["d_x"][unread], d_logits=expected["d_logits"][unread])


@pytest.mark.parametrize("ratio", [4, 32])
def test_extreme_logits(backend, ratio):
    inputs = compressor_inputs(backend.device, (96, 32), ratio=ratio)
    inputs["logits"] *= 30
    inputs["logits"][:32] -= 500
    inputs["logits"][32 : 31 + ratio] = -torch.inf
    inputs["logits"][64 : 63 + ratio] = torch.finfo(torch.bfloat16).min
    results = check(compress, backend, inputs)
    assert_zero(d_x=results["d_x"][32 : 31 + ratio])


BAD_VALUES = {
    "falling offsets": ({"offsets": [0, 19, 4, 21]}, "offsets must start at 0 .* 4 at position 2"),
    "wild offsets": ({"offsets": [2**31 - 1, -(2**31), 2**31 - 1]}, "offsets must start at 0"),
    "wild key offsets": (
        {"offsets": [0, 9, 23], "key_offsets": [-(2**31), 2**31 - 1, -5]},
        "key_offsets must start at 0 and rise to at most 5",
    ),
    "crowded key offsets": (
        {"offsets": [0, 9, 23], "key_offsets": [0, 2, 4]},
        "key_offsets must leave 3 rows for document 1, got 2",
    ),
    "too few rows": (
        {"offsets": [0, 9, 23], "num_keys": 4},
        "num_keys must be at least 5 for document 1, got 4",
    ),
    "too few rows in a batch": (
        {"shape": (2, 9, 32), "num_keys": 1},
        "num_keys must be at least 2",
    ),
    "wild lengths": (
        {"shape": (2, 9, 32), "lengths": [2**31 - 1, -7]},
        "lengths must be from 0 to 9 for document 0, got 2147483647",
    ),
}


@named(BAD_VALUES)
def test_checks_refuse_bad_values(device, monkeypatch, case):
    monkeypatch.setenv("TERCET_CHECK", str(int(device.type == "cuda")))
    with pytest.raises(ValueError, match=f"compress_kv: {case[1]}"):
        compress(tercet, compressor_inputs(device, **case[0]))


@pytest.mark.sanitize
@named(BAD_VALUES)
def test_unchecked_bad_values_stay_in_bounds(gpu_backend, case):
    """The tokens lie between rows of NaN, which would reach the keys."""
    inputs = compressor_inputs(gpu_backend.device, **case[0], overlap=True)
    for name in ("x", "logits"):
        inputs[name] = functional.pad(inputs[name], (0, 0, 8, 8), value=torch.nan)[..., 8:-8, :]
    results = compress(gpu_backend, inputs)
    assert results["out"].isfinite().all()
    assert results["d_bias"].isfinite().all()
    assert -1 <= results["starts"].min() <= results["starts"].max() <= inputs["x"].shape[-2] - 4


@pytest.mark.large
def test_more_than_2_to_the_31_elements(gpu_backend):
    small, before = compressor_inputs(gpu_backend.device, (64, 1024), overlap=True), 2**21
    large = {n: functional.pad(small[n], (0, 0, before, 0)) for n in ("x", "logits")}
    large["d_out"] = functional.pad(small["d_out"], (0, 0, before // 4, 0))
    large["offsets"] = [0, before, before + 64]
    actual, expected = compress(gpu_backend, small | large), compress(gpu_backend, small)
    tails = {n: actual[n][-len(expected[n]) :] for n in expected}
    assert_accurate(tails | {"starts": tails["starts"] - before}, expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(8)}, ValueError, r"x must have 2 dimensions \(packed\)"),
        ({"x": torch.ones(9, 8).int()}, ValueError, "x must be bfloat16, .* got int32"),
        ({"x": torch.ones(9, 0)}, ValueError, "the channels of x must be from 1 to"),
        ({"x": torch.ones(9, 7), "overlap": True}, ValueError, "x must have an even .* got 7"),
        ({"logits": None}, TypeError, "logits must be a tensor, got NoneType"),
        ({"logits": torch.ones(9, 8).half()}, ValueError, "logits must be float32 .* got float16"),
        ({"bias": torch.ones(2, 8)}, ValueError, r"bias must be float32 \[4, 8\], got"),
        ({"ratio": 0}, ValueError, "ratio must be at least 1, got 0"),
        ({"ratio": 1025}, ValueError, "ratio must be from 1 to 1024, got 1025"),
        ({"num_keys": -1}, ValueError, "num_keys must be at least 0, got -1"),
        ({"offsets": [0.0, 9.0]}, ValueError, "offsets must be int32 or int64"),
        ({"key_offsets": [0, 2]}, ValueError, "key_offsets must come with offsets"),
        ({"offsets": [0, 9], "key_offsets": [0]}, ValueError, r"key_offsets must be int32 \[2\]"),
        ({"lengths": [4, 4]}, ValueError, r"lengths must be int32 \[1\], got int32 \[2\]"),
        (
            {"x": torch.ones(2, 9, 8), "offsets": [0, 9]},
            ValueError,
            "offsets must come with packed input or a batch of 1",
        ),
    ],
)
def test_errors(change, error, message):
    good = {"x": torch.ones(9, 8), "logits": torch.ones(9, 8), "ratio": 4}
    with pytest.raises(error, match=f"compress_kv: {message}"):
        tercet.compress_kv(**good | change)
