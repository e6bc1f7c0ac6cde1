"""Turns every layout and mask into one form: flat queries, each with a list of flat key rows."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tercet.ops.key_ranges import KeyRanges

_CHUNK_ELEMENTS = {"cpu": 2**24, "cuda": 2**28}


def wide(tensor: Tensor) -> Tensor:
    """The tensor in the type that the reference computes in."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def with_rope(tensor: Tensor, rope: Tensor | None) -> Tensor:
    return wide(tensor if rope is None else torch.cat([tensor, rope], dim=-1))


def live_rows(q: Tensor, k: Tensor, indices: Tensor | None, ranges: KeyRanges | None) -> Tensor:
    """``[queries, slots]`` rows of ``k.flatten(0, -2)``, with -1 in dead slots."""
    shape, keys = q.shape[:-2], k.shape[-2]
    if ranges is None:
        start = torch.zeros((*shape, 1), dtype=torch.int64, device=q.device)
        end = start + keys
    else:
        start, end = (bound.expand(shape).long()[..., None] for bound in (ranges.start, ranges.end))
    if indices is None:
        longest = max(int((end - start).max()), 0) if start.numel() else 0
        indices = start + torch.arange(longest, device=q.device)
    rows = indices.long()
    live = (start <= rows) & (rows < end)
    if len(shape) == 2:
        rows = rows + keys * torch.arange(shape[0], device=q.device)[:, None, None]
    return rows.where(live, -1).flatten(0, -2)


def table(k: Tensor) -> Tensor:
    """Flat key rows and a last row of zeros, which is what index -1 gathers."""
    return torch.nn.functional.pad(k.flatten(0, -2), (0, 0, 0, 1))


def ignore_padding(tensor: Tensor, rows: Tensor) -> Tensor:
    """Zeroes queries that have no keys, so that whatever they hold reaches no result."""
    has_keys = (rows >= 0).any(dim=-1)
    return tensor.where(has_keys.reshape(-1, *[1] * (tensor.dim() - 1)), 0)


def over_queries(
    function: Callable[..., tuple[Tensor, ...]], q: Tensor, rows: Tensor, *others: Tensor
) -> list[Tensor]:
    """``function(q, rows, *others)``, a few queries at a time so that gathered keys fit memory."""
    per_query = max(rows.shape[-1] * (q.shape[-1] + q.shape[-2]), 1)
    step = math.ceil(_CHUNK_ELEMENTS.get(q.device.type, 2**24) / per_query)
    with torch.autocast(q.device.type, enabled=False):
        if len(q) <= step:
            return list(function(q, rows, *others))
        chunks = zip(*(tensor.split(step) for tensor in (q, rows, *others)), strict=True)
        results = [checkpoint(function, *chunk, use_reentrant=False) for chunk in chunks]
    return [torch.cat(parts) for parts in zip(*results, strict=True)]
