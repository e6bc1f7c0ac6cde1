"""Which keys a query sees."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch

from tercet.ops.key_ranges import KeyRanges


def key_ranges(
    offsets: Sequence[int],
    num_queries: int,
    *,
    key_offsets: Sequence[int] | None = None,
    causal: bool = True,
    window: int | None = None,
    ratio: int = 1,
) -> KeyRanges:
    """Defines :meth:`tercet.KeyRanges.from_offsets`."""
    if key_offsets is None:
        key_offsets = [0, *accumulate((b - a) // ratio for a, b in pairwise(offsets))]
    start, end = [0] * num_queries, [0] * num_queries
    documents = zip(pairwise(offsets), pairwise(key_offsets), strict=True)
    for (first_query, end_query), (first_key, end_key) in documents:
        queries, keys = end_query - first_query, end_key - first_key
        leftover = min(max(queries - ratio * keys, 0), ratio - 1)
        for i in range(queries):
            tokens_so_far = ratio * keys + leftover - queries + i + 1
            visible = min(max(tokens_so_far // ratio, 0), keys) if causal else keys
            start[first_query + i] = first_key + (max(visible - window, 0) if window else 0)
            end[first_query + i] = first_key + visible
    start_tensor, end_tensor = torch.tensor([start, end], dtype=torch.int32)
    return KeyRanges(start_tensor, end_tensor, window)
