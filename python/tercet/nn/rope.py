"""Rotary position embeddings, and the positions that a mask implies."""

import torch
from torch import Tensor

from tercet.ops.key_ranges import KeyRanges


def document_positions(ranges: KeyRanges) -> Tensor:
    """Each token's int64 position in its document, shaped like the self-attention mask ``ranges``.

    A document begins wherever no query sees across, so a sliding window does not restart the count.
    """
    length = ranges.start.shape[-1]
    token = torch.arange(length, device=ranges.start.device)
    live = ranges.end > ranges.start
    first_seen = ranges.start.where(live, length).flip(-1).cummin(-1).values.flip(-1)
    end_seen_before = ranges.end.where(live, 0).cummax(-1).values.roll(1, -1)
    begins = (first_seen >= token) & (end_seen_before <= token)
    return token - token.where(begins, 0).cummax(-1).values


def rotation(positions: Tensor, dim: int, base: float) -> tuple[Tensor, Tensor]:
    """The cosines and sines, ``[..., T, 1, dim / 2]``, that :func:`rotate` takes."""
    # In fp32 an angle is off by up to 0.03 at position one million.
    exponents = torch.arange(0, dim, 2, dtype=torch.float64, device=positions.device) / max(dim, 1)
    angles = positions[..., None, None] * base**-exponents
    return angles.cos(), angles.sin()


def rotate(x: Tensor, turn: tuple[Tensor, Tensor], *, interleaved: bool) -> Tensor:
    """Turns the channel pairs of ``x`` ``[..., T, H, dim]``: neighbours, or one from each half."""
    cos, sin = (t.to(torch.promote_types(x.dtype, torch.float32)) for t in turn)
    half = x.shape[-1] // 2
    pairs, axis = ((half, 2), -1) if interleaved else ((2, half), -2)
    a, b = x.unflatten(-1, pairs).unbind(axis)
    turned = (a * cos - b * sin).to(x.dtype), (a * sin + b * cos).to(x.dtype)
    return torch.stack(turned, axis).flatten(-2)
