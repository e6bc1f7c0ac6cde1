"""RoPE's angles, and the positions that a mask implies."""

import torch
from torch import Tensor

from tercet.ops.key_ranges import KeyRanges


def document_positions(ranges: KeyRanges) -> Tensor:
    """Each token's int64 position in its document, shaped like the self-attention mask ``ranges``.

    A document begins wherever no query sees across, so a sliding window does not restart the count.
    """
    if not isinstance(ranges, KeyRanges):
        found = type(ranges).__name__
        raise TypeError(f"document_positions: ranges must be a KeyRanges, got {found}")
    length = ranges.start.shape[-1]
    token = torch.arange(length, device=ranges.start.device)
    live = ranges.end > ranges.start
    first_seen = ranges.start.where(live, length).flip(-1).cummin(-1).values.flip(-1)
    end_seen_before = ranges.end.where(live, 0).cummax(-1).values.roll(1, -1)
    begins = (first_seen >= token) & (end_seen_before <= token)
    return token - token.where(begins, 0).cummax(-1).values


def angles(positions: Tensor, dim: int, base: float, like: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and sines, ``[..., T, dim / 2]``, with which to turn tensors of this type."""
    # In fp32 an angle is off by up to 0.03 at position one million.
    exponents = torch.arange(0, dim, 2, dtype=torch.float64, device=positions.device) / max(dim, 1)
    radians = positions[..., None] * base**-exponents
    dtype = torch.promote_types(like.dtype, torch.float32)
    return radians.cos().to(dtype), radians.sin().to(dtype)
