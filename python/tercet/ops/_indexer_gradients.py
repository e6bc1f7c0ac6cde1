"""The indexer's summed loss with its gradients at once, as the Ascend kernels return them."""

from typing import Any

import torch
from torch import Size, Tensor
from torch.utils.flop_counter import register_flop_formula

from tercet._backends import launch
from tercet.ops._common import (
    aligned,
    autocast,
    register,
    register_gradient,
    register_last_derivative,
    unit_stride,
    widened,
)
from tercet.ops.indexer_loss import _allocate_gradients
from tercet.ops.key_ranges import KeyRanges

_Results = tuple[Tensor, Tensor, Tensor, Tensor]


def indexer_gradients(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    target: Tensor,
    indices: Tensor,
    ranges: KeyRanges,
    *,
    softmax: bool,
) -> _Results:
    """The gradients of :func:`indexer_loss`'s sum, in their inputs' types, and one more result.

    Without ``softmax`` that is the sum, ``[1]``, which alone is differentiable. With it, that is
    the indexer's softmax, and a backward pass through any result gives the gradients unscaled.
    """
    inputs = autocast(q), autocast(k), widened(weights), ranges.start, ranges.end
    d_q, d_k, d_weights, last = _forward(*inputs, indices, widened(target.detach()), softmax)
    return d_q.to(q.dtype), d_k.to(k.dtype), d_weights.to(weights.dtype), last


def _allocate(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor,
    end: Tensor,
    indices: Tensor,
    target: Tensor,
    softmax: bool,
) -> _Results:
    last = q.new_empty(indices.shape if softmax else 1, dtype=torch.float32)
    return *_allocate_gradients(q, k, weights), last


@register("indexer_gradients", fake=_allocate)
def _forward(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor,
    end: Tensor,
    indices: Tensor,
    target: Tensor,
    softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    d_q, d_k, d_weights, last = _allocate(q, k, weights, start, end, indices, target, softmax)
    losses, d_scores = last.new_empty(q.shape[:-2]), last.new_empty(indices.shape)
    inputs = aligned(q), aligned(k), *map(unit_stride, (weights, start, end, indices))
    outputs = losses, d_scores, last if softmax else None
    launch("indexer_loss", None, q.device, *inputs, unit_stride(target), False, *outputs)
    upstream = d_scores, torch.ones_like(losses)
    launch("indexer_loss_backward", None, q.device, *inputs, *upstream, d_q, d_k, d_weights)
    return d_q, d_k, d_weights, last if softmax else losses.flatten().sum(0, keepdim=True)


@register("indexer_gradients_backward", fake=_allocate_gradients)
def _backward(
    d_q: Tensor, d_k: Tensor, d_weights: Tensor, factor: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Always new tensors, since autograd may keep them as ``.grad`` and add to them."""
    results = _allocate_gradients(d_q, d_k, d_weights)
    for result, gradient in zip(results, (d_q, d_k, d_weights), strict=True):
        if factor is None:
            result.copy_(gradient)
        else:  # the factor is [1], so the product is taken in fp32, where a loss scale fits
            torch.mul(gradient, factor, out=result)
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Results) -> None:
    ctx.softmax = inputs[-1]
    ctx.save_for_backward(*output[:3])
    ctx.set_materialize_grads(False)
    if not ctx.softmax:
        ctx.mark_non_differentiable(*output[:3])


def _gradient(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    factor = None if ctx.softmax else upstream[-1]
    if factor is None and not ctx.softmax:
        return (None,) * 8
    d_q, d_k, d_weights = ctx.saved_tensors
    return *_backward(d_q, d_k, d_weights, factor), *(None,) * 5


register_gradient("indexer_gradients", _gradient, _save)
register_last_derivative("indexer_gradients")


@register_flop_formula(torch.ops.tercet.indexer_gradients)
def _flops(q: Size, *shapes: Any, **_: object) -> int:
    indices: Size = shapes[4]
    return 8 * q.numel() * indices[-1]
