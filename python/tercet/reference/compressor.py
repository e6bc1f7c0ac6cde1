"""The KV compressor."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from tercet.reference._slots import wide

_Counts = Tensor | Sequence[int]


def compress_kv(
    x: Tensor,
    logits: Tensor,
    bias: Tensor | None = None,
    *,
    ratio: int,
    overlap: bool = False,
    offsets: _Counts | None = None,
    key_offsets: _Counts | None = None,
    lengths: _Counts | None = None,
    num_keys: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Defines :func:`tercet.compress_kv`."""
    values, scores = (wide(t if x.dim() == 3 else t[None]) for t in (x, logits))
    batch, tokens, channels = values.shape
    if offsets is None:
        spans, first_keys = [(row, 0, tokens) for row in range(batch)], [0] * batch
    else:
        spans = [(0, start, end - start) for start, end in pairwise(_listed(offsets))]
        first_keys = [0, *accumulate(size // ratio for *_, size in spans)]
    first_keys = first_keys if key_offsets is None else _listed(key_offsets)
    used = [size for *_, size in spans] if lengths is None else _listed(lengths)

    shape = batch, tokens // ratio if num_keys is None else num_keys
    out = values.new_zeros(*shape, channels // 2 if overlap else channels)
    starts = out.new_full(shape, -1, dtype=torch.int32)
    for (row, start, _), first, length in zip(spans, first_keys, used, strict=False):
        keys = length // ratio
        whole = slice(start, start + keys * ratio)
        v, z = (t[row, whole].view(keys, ratio, channels) for t in (values, scores))
        z = z if bias is None else z + wide(bias)
        if overlap:
            v, z = _with_previous(v, 0), _with_previous(z, -torch.inf)
        out[row, first : first + keys] = (z.softmax(1) * v).sum(1)
        starts[row, first : first + keys] = start + ratio * torch.arange(keys, device=x.device)
    out = out.to(x.dtype)
    return (out, starts) if x.dim() == 3 else (out[0], starts[0])


def _with_previous(groups: Tensor, before_the_first: float) -> Tensor:
    """``[keys, ratio, 2 D]`` as ``[keys, 2 ratio, D]``."""
    for_next, own = groups.chunk(2, dim=-1)
    previous = torch.cat([torch.full_like(for_next[:1], before_the_first), for_next[:-1]])
    return torch.cat([previous, own], dim=1)


def _listed(counts: _Counts) -> list[int]:
    return torch.as_tensor(counts).tolist()
