"""The per-head norm and partial RoPE."""

import torch
from torch import Tensor

from tercet.reference._slots import wide


def norm_rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float | None = None,
    interleaved: bool = True,
    trailing: bool = True,
    inverse: bool = False,
) -> Tensor:
    """Defines :func:`tercet.norm_rope`."""
    n, pairs = wide(x), cos.shape[-1]
    if eps is not None:
        n = n * (n.square().mean(dim=-1, keepdim=True) + eps).rsqrt()
    if weight is not None:
        n = n * wide(weight)
    cos, sin = (table.to(n.dtype).unsqueeze(-2) for table in (cos, -sin if inverse else sin))
    plain = x.shape[-1] - 2 * pairs
    sizes = [plain, 2 * pairs, 0] if trailing else [0, 2 * pairs, plain]
    before, rotary, after = n.split(sizes, dim=-1)
    shape, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    a, b = rotary.unflatten(-1, shape).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([before, turned, after], dim=-1).to(x.dtype)
