"""Random inputs, made on the device that uses them."""

import torch
from torch import Tensor

from tercet import KeyRanges, index_topk

_NOISE_ELEMENTS = 2**26
_INDEX_HEADS, _INDEX_WIDTH = 32, 128
_DRIFT_TOKENS = 64


def normal(device: torch.device, *shape: int) -> Tensor:
    """In the type that the device trains in: bf16 on a GPU and fp32 on a CPU."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return torch.randn(shape, dtype=dtype, device=device)


def random_picks(
    kv: Tensor, queries: int, topk: int, causal: KeyRanges | None, *, shuffled: bool = False
) -> Tensor:
    """``[B, queries, topk]`` distinct visible keys, uniformly random, as top-k would list them."""
    batch, keys, _ = kv.shape
    key = torch.arange(keys, device=kv.device)
    ends = key.new_full((queries,), keys) if causal is None else causal.end

    def pick(end: Tensor) -> Tensor:
        noise = torch.rand(batch, len(end), keys, device=kv.device)
        best = noise.masked_fill_(key >= end[:, None], -1).topk(topk, sorted=shuffled)
        picks = best.indices.masked_fill(best.values < 0, keys).int()
        if not shuffled:
            picks = picks.sort().values
        return picks.masked_fill(picks == keys, -1)

    step = max(_NOISE_ELEMENTS // (batch * keys), 1)
    return torch.cat([pick(end) for end in ends.split(step)], dim=1)


def indexed_picks(kv: Tensor, queries: int, topk: int, causal: KeyRanges | None) -> Tensor:
    """The picks of an indexer whose queries and weights drift, so that neighbours' overlap."""
    batch, keys, _ = kv.shape

    def drifting(*shape: int) -> Tensor:
        """Standard normal, as a moving sum of noise."""
        sums = torch.randn(batch, queries + _DRIFT_TOKENS, *shape, device=kv.device).cumsum(dim=1)
        return (sums[:, _DRIFT_TOKENS:] - sums[:, :queries]).mul_(_DRIFT_TOKENS**-0.5)

    q, weights = drifting(_INDEX_HEADS, _INDEX_WIDTH).to(kv.dtype), drifting(_INDEX_HEADS)
    return index_topk(q, normal(kv.device, batch, keys, _INDEX_WIDTH), weights, topk, causal)


def overlap(picks: Tensor) -> float:
    """The share of queries' picks that the next query has too."""
    pairs = torch.cat([picks[:, :-1], picks[:, 1:]], dim=-1).sort().values
    repeated = (pairs[..., 1:] == pairs[..., :-1]) & (pairs[..., 1:] >= 0)
    return int(repeated.sum()) / int((picks[:, :-1] >= 0).sum())


def size_bytes(*tensors: Tensor | None) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
