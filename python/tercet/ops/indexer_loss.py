"""The KL loss that trains the indexer to imitate attention."""

import math
from typing import Any, Literal

import torch
from torch import Size, Tensor
from torch.utils.flop_counter import register_flop_formula

from tercet._backends import launch
from tercet.ops import dense_loss
from tercet.ops._common import (
    aligned,
    check_tensor,
    empty_like,
    mark_constant,
    needs_gradient,
    register,
    register_gradient,
    register_last_derivative,
    unit_stride,
    widened,
)
from tercet.ops._distribute import distributable
from tercet.ops.attention_target import Teacher, attention_target
from tercet.ops.key_ranges import KeyRanges
from tercet.ops.statistics import indexer_operands

Reduction = Literal["mean", "sum", "none"]


@distributable
def indexer_loss(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    target: Teacher | Tensor,
    indices: Tensor | None = None,
    ranges: KeyRanges | None = None,
    *,
    normalize: bool = False,
    reduction: Reduction = "mean",
    divisor: float | Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """KL(attention || indexer) over each query's live slots, or all its visible keys, ``J``::

        y    = softmax over J of the indexer's scores,    Z = sum_J p[j]
        loss = sum_J p[j] * (log(p[j] / Z) - log y[j])

    Nothing is clipped. Gradients reach ``q``, ``k`` and ``weights``; the target is a constant.

    Args:
        q, k, weights: The indexer's, as in :func:`index_topk`.
        target: ``p``, shaped like ``indices`` and ignored in dead slots, or the :class:`Teacher`
            from which :func:`attention_target` computes it.
        indices: As in :func:`sparse_attention`. None gives the dense loss, in memory linear in the
            length. It needs a :class:`Teacher`, whose keys may then have heads, as in
            :func:`attention_statistics`. A reduced dense loss finds its gradients in the forward
            pass; without reduction, the backward pass computes the target again.
        ranges, backend: As in :func:`sparse_attention`.
        normalize: Whether to divide ``p`` by ``Z`` first. Otherwise a row counts by its mass.
        reduction: ``"none"`` returns each query's loss and ``"sum"`` their sum. ``"mean"`` divides
            the sum by ``divisor``.
        divisor: By default the number of queries whose range is not empty. Pass the count of the
            whole batch when it is split over micro-batches or ranks.

    Returns:
        An fp32 scalar, or ``[T]`` without reduction.
    """
    check_reduction(reduction, divisor)
    if indices is None:
        args = dense_loss.arguments(
            q, k, weights, dense_teacher(target), ranges, normalize=normalize, backend=backend
        )
        if reduction == "none" or not needs_gradient(q, k, weights):
            return reduce_losses(dense_loss.losses(*args), ranges, reduction, divisor)
        total = dense_loss.sum_with_gradients(*args)[0]
        return total if reduction == "sum" else total / mean_divisor(q.shape[:-2], ranges, divisor)

    inputs = indexer_operands("indexer_loss", q, k, weights, ranges)
    check_tensor("indexer_loss", "indices", indices, (2, 3))
    if isinstance(target, Teacher):
        target = attention_target(target, indices, ranges, backend=backend)
    check_tensor("indexer_loss", "target", target, (2, 3))
    losses, _ = _forward(*inputs, indices, widened(target.detach()), normalize, backend)
    return reduce_losses(losses, ranges, reduction, divisor)


def dense_teacher(target: Teacher | Tensor) -> Teacher:
    if not isinstance(target, Teacher):
        raise TypeError(
            f"indexer_loss: target must be a Teacher when there are no indices, "
            f"got {type(target).__name__}"
        )
    return target


def check_reduction(reduction: Reduction, divisor: float | Tensor | None) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(
            f"indexer_loss: reduction must be 'mean', 'sum' or 'none', got {reduction!r}"
        )
    if divisor is None:
        return
    if reduction != "mean":
        raise ValueError(f"indexer_loss: a divisor needs reduction 'mean', got {reduction!r}")
    if isinstance(divisor, Tensor):
        if divisor.numel() != 1:
            raise ValueError(f"indexer_loss: divisor must be a scalar, got {list(divisor.shape)}")
    elif not divisor > 0:
        raise ValueError(f"indexer_loss: divisor must be positive, got {divisor}")


def reduce_losses(
    losses: Tensor, ranges: KeyRanges | None, reduction: Reduction, divisor: float | Tensor | None
) -> Tensor:
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / mean_divisor(losses.shape, ranges, divisor)


def mean_divisor(
    queries: Size, ranges: KeyRanges | None, given: float | Tensor | None
) -> float | Tensor:
    if given is not None:
        return given.reshape(()) if isinstance(given, Tensor) else given
    if ranges is None:
        return max(math.prod(queries), 1)
    return (ranges.end > ranges.start).expand(queries).sum().clamp(min=1)


def _allocate(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor | None,
    end: Tensor | None,
    indices: Tensor,
    *_: object,
) -> tuple[Tensor, Tensor]:
    losses = q.new_empty(q.shape[:-2], dtype=torch.float32)
    return losses, losses.new_empty(indices.shape)


@register("indexer_loss", fake=_allocate)
def _forward(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor | None,
    end: Tensor | None,
    indices: Tensor,
    target: Tensor,
    normalize: bool,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    """Returns each query's loss, and its gradient with respect to the listed scores."""
    outputs = _allocate(q, k, weights, start, end, indices)
    inputs = aligned(q), aligned(k), *map(unit_stride, (weights, start, end, indices, target))
    launch("indexer_loss", backend, q.device, *inputs, normalize, *outputs)
    return outputs


def _allocate_gradients(
    q: Tensor, k: Tensor, weights: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return empty_like(q), empty_like(k), empty_like(weights)


@register("indexer_loss_backward", fake=_allocate_gradients)
def _backward(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor | None,
    end: Tensor | None,
    indices: Tensor,
    d_scores: Tensor,
    d_losses: Tensor,
    backend: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = _allocate_gradients(q, k, weights)
    others = map(unit_stride, (weights, start, end, indices, d_scores, d_losses))
    launch("indexer_loss_backward", backend, q.device, aligned(q), aligned(k), *others, *gradients)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, _target, _normalize, ctx.backend = inputs
    _, d_scores = output
    ctx.save_for_backward(*tensors, d_scores)
    mark_constant(ctx, d_scores)


def _gradient(ctx: Any, d_losses: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if d_losses is None:
        return (None,) * 9
    q, k, weights, start, end, indices, d_scores = ctx.saved_tensors
    gradients = _backward(q, k, weights, start, end, indices, d_scores, d_losses, ctx.backend)
    return *gradients, *(None,) * 6


register_gradient("indexer_loss", _gradient, _save)
register_last_derivative("indexer_loss")


@register_flop_formula(torch.ops.tercet.indexer_loss)
def _forward_flops(q: Size, *shapes: Any, **_: object) -> int:
    indices: Size = shapes[4]
    return 2 * q.numel() * indices[-1]


@register_flop_formula(torch.ops.tercet.indexer_loss_backward)
def _backward_flops(q: Size, *shapes: Any, **_: object) -> int:
    indices: Size = shapes[4]
    return 6 * q.numel() * indices[-1]
