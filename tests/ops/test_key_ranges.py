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
