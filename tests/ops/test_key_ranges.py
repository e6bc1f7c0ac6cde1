"""The masks that KeyRanges builds."""

import pytest
import torch

from support.inputs import int32, named
from tercet import KeyRanges, reference


def bounds(ranges):
    assert ranges.start.dtype == ranges.end.dtype == torch.int32
    return ranges.start.tolist(), ranges.end.tolist()


@named(
    {
        "square": ((4,), {}, [0, 0, 0, 0], [1, 2, 3, 4]),
        "more_keys": ((2, 5), {}, [0, 0], [4, 5]),
        "fewer_keys": ((4, 2), {}, [0, 0, 0, 0], [0, 0, 1, 2]),
        "window": ((5,), {"window": 2}, [0, 0, 1, 2, 3], [1, 2, 3, 4, 5]),
        "ratio": ((7,), {"ratio": 3}, [0] * 7, [0, 0, 1, 1, 1, 2, 2]),
        "ratio_and_window": (
            (6,),
            {"ratio": 2, "window": 1},
            [0, 0, 0, 1, 1, 2],
            [0, 1, 1, 2, 2, 3],
        ),
        "no_queries": ((0,), {}, [], []),
        "no_keys": ((2, 0), {}, [0, 0], [0, 0]),
    }
)
def test_one_document(device, case):
    sizes, options, start, end = case
    ranges = KeyRanges.causal(*sizes, **options, device=device)
    assert ranges.start.device.type == device.type
    assert bounds(ranges) == (start, end)


@pytest.mark.parametrize("build", [KeyRanges.from_offsets, reference.key_ranges])
@named(
    {
        "causal": ({}, [0, 0, 2, 2, 2, 0], [1, 2, 3, 4, 5, 0]),
        "full": ({"causal": False}, [0, 0, 2, 2, 2, 0], [2, 2, 5, 5, 5, 0]),
        "window": ({"window": 2}, [0, 0, 2, 2, 3, 0], [1, 2, 3, 4, 5, 0]),
        "ratio": ({"ratio": 2}, [0, 0, 1, 1, 1, 0], [0, 1, 1, 2, 2, 0]),
        "own_keys": ({"key_offsets": [0, 4, 7, 9]}, [0, 0, 7, 7, 7, 0], [3, 4, 7, 8, 9, 0]),
    }
)
def test_two_documents_an_empty_one_and_padding(build, case):
    options, start, end = case
    assert bounds(build([0, 2, 2, 5], 6, **options)) == (start, end)


@named(
    {
        "causal": {},
        "full": {"causal": False},
        "window": {"window": 5},
        "ratio": {"ratio": 4},
        "ratio_and_window": {"ratio": 3, "window": 2},
    }
)
@pytest.mark.parametrize("own_keys", [False, True])
def test_many_documents_match_the_reference(device, case, own_keys):
    offsets, key_offsets = ([0, *torch.randint(30, (200,)).cumsum(0).tolist()] for _ in range(2))
    options = case | {"key_offsets": key_offsets if own_keys else None}
    queries = offsets[-1] + 9
    actual = KeyRanges.from_offsets(int32(offsets, device), queries, **options)
    assert bounds(actual) == bounds(reference.key_ranges(offsets, queries, **options))


def test_offsets_may_be_a_list_int64_or_strided(device):
    wide = torch.tensor([0, 9, 1, 9, 3, 9], device=device)
    for offsets in ([0, 1, 3], wide[::2], wide.int()[::2]):
        assert bounds(KeyRanges.from_offsets(offsets, 3, device=device)) == ([0, 1, 1], [1, 2, 3])


def test_no_documents_leave_only_padding(device):
    assert bounds(KeyRanges.from_offsets([0], 2, device=device)) == ([0, 0], [0, 0])


def test_moving_keeps_the_bounds_and_the_window(device):
    ranges = KeyRanges.causal(3, window=2).to(device)
    assert ranges.start.device.type == ranges.end.device.type == device.type
    assert (bounds(ranges), ranges.max_keys) == (([0, 0, 1], [1, 2, 3]), 2)


def test_a_band_reaches_both_ways(device):
    ranges = KeyRanges.from_lengths(None, 6, 4, window=2, lookahead=1, device=device)
    assert (bounds(ranges), ranges.max_keys) == (([0, 0, 0, 0, 1, 2], [0, 1, 2, 3, 4, 4]), 3)


def test_a_remainder_moves_the_diagonal(device):
    ranges = KeyRanges.from_lengths(None, 4, 5, ratio=3, remainders=[0, 2], device=device)
    assert bounds(ranges)[1] == [[4, 4, 4, 5], [4, 5, 5, 5]]


def test_keys_made_from_the_queries_share_their_lengths(device):
    lengths = int32([2, 0, 3], device)
    assert bounds(KeyRanges.from_lengths(lengths, 3))[1] == [[1, 2, 0], [0, 0, 0], [1, 2, 3]]
    packed = KeyRanges.from_offsets([0, 3, 3, 6], 6, lengths=lengths, device=device)
    assert bounds(packed)[1] == [1, 2, 0, 4, 5, 6]


@named(
    {
        "causal": {},
        "full": {"causal": False},
        "band": {"window": 3, "lookahead": 2},
        "no_right_limit": {"window": 3, "lookahead": 2**30},
        "ratio": {"ratio": 4},
        "remainders": {"ratio": 4, "remainders": [0, 1, 2, 3] * 10},
    }
)
def test_used_lengths_match_the_reference_packed_and_batched(device, case):
    rows, queries, keys = 40, 11, 7
    lengths, key_lengths = (torch.randint(size + 1, (rows,)).tolist() for size in (queries, keys))
    offsets, key_offsets = ([size * row for row in range(rows + 1)] for size in (queries, keys))
    options = case | {"key_lengths": key_lengths}
    documents = options | {"key_offsets": key_offsets, "lengths": lengths}
    expected = reference.key_ranges(offsets, rows * queries, **documents)
    packed = KeyRanges.from_offsets(offsets, rows * queries, **documents, device=device)
    assert bounds(packed) == bounds(expected)

    batched = KeyRanges.from_lengths(lengths, queries, keys, **options, device=device)
    within_rows = (
        x.view(rows, queries) - int32(key_offsets[:-1], "cpu")[:, None]
        for x in (expected.start, expected.end)
    )
    assert bounds(batched) == tuple(x.clamp(min=0).tolist() for x in within_rows)


@named(
    {
        "long": ({"lengths": [2, 4]}, "lengths must be from 0 to 3, got 4 for document 1"),
        "negative": ({"key_lengths": [-1, 0]}, "key_lengths must be from 0 to 2, got -1"),
        "remainder": ({"remainders": [0, 2], "ratio": 2}, "remainders must be from 0 to 1, got 2"),
        "count": ({"lengths": [1]}, r"lengths must be int32 \[2\], got int32 \[1\]"),
        "lookahead": ({"lookahead": -1}, "lookahead must be from 0 to 1073741824, got -1"),
    }
)
def test_bad_counts_are_named(case):
    options, message = case
    with pytest.raises(ValueError, match=message):
        KeyRanges.from_offsets([0, 2, 5], 5, **options)
