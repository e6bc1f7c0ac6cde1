"""A matrix product for each head, whose results keep each token's heads together.

``einsum`` puts the heads first. Attention then reads a query from as many pages as it has heads,
and what follows has to copy it.
"""

from typing import Any

import torch
from torch import Tensor


def by_head(x: Tensor, weight: Tensor) -> Tensor:
    """``[B, T, H, D]`` times ``[H, D, C]``, as a contiguous ``[B, T, H, C]`` of ``x``'s type."""
    out: Tensor = _ByHead.apply(x, weight.to(x.dtype))
    return out


def _heads_first(x: Tensor) -> Tensor:
    return x.flatten(0, 1).transpose(0, 1)


class _ByHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        out = x.new_empty((*x.shape[:-1], weight.shape[-1]))
        torch.bmm(_heads_first(x), weight, out=_heads_first(out))
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (needs_x, needs_weight) = ctx.saved_tensors, ctx.needs_input_grad
        d_x = by_head(d_out, weight.mT) if needs_x else None
        return d_x, _heads_first(x).mT @ _heads_first(d_out) if needs_weight else None
