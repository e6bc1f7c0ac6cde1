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
    lengths: Sequence[int] | None = None,
    key_lengths: Sequence[int] | None = None,
    remainders: Sequence[int] | None = None,
    causal: bool = True,
    window: int | None = None,
    lookahead: int = 0,
    ratio: int = 1,
) -> KeyRanges:
    """Defines :meth:`tercet.KeyRanges.from_offsets`."""
    if key_offsets is None:
        key_offsets = [0, *accumulate((b - a) // ratio for a, b in pairwise(offsets))]
        if key_lengths is None and lengths is not None:
            key_lengths = [length // ratio for length in lengths]
    start, end = [0] * num_queries, [0] * num_queries
    documents = zip(pairwise(offsets), pairwise(key_offsets), strict=True)
    for document, ((first_query, end_query), (first_key, end_key)) in enumerate(documents):
        queries = end_query - first_query if lengths is None else lengths[document]
        keys = end_key - first_key if key_lengths is None else key_lengths[document]
        implied = min(max(queries - ratio * keys, 0), ratio - 1)
        tokens = ratio * keys + (implied if remainders is None else remainders[document])
        for i in range(queries):
            complete = (tokens - queries + i + 1) // ratio if causal else keys
            start[first_query + i] = first_key + (max(complete - window, 0) if window else 0)
            end[first_query + i] = first_key + min(max(complete + lookahead, 0), keys)
    start_tensor, end_tensor = torch.tensor([start, end], dtype=torch.int32)
    return KeyRanges(start_tensor, end_tensor, window and window + lookahead)
