"""The ops behind the dense form of :func:`tercet.indexer_loss`.

The target is too large to keep for a backward pass. The gradient of a sum is known up to a factor,
so :func:`sum_with_gradients` finds it at once. :func:`losses` computes the target again.
"""

from typing import Any, NamedTuple

import torch
from torch import Size, Tensor
from torch.utils.flop_counter import register_flop_formula

from tercet._backends import launch
from tercet.ops._common import (
    aligned,
    check_tensor,
    mark_constant,
    register,
    register_gradient,
    register_last_derivative,
    unit_stride,
)
from tercet.ops.attention_target import Teacher
from tercet.ops.key_ranges import KeyRanges
from tercet.ops.sparse_attention import default_scale
from tercet.ops.statistics import dense_operands, indexer_operands, logit_flops

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor weights, Tensor? start, Tensor? end, Tensor teacher_q, "
    "Tensor? q_rope, Tensor teacher_k, Tensor? k_rope, Tensor lse, Tensor? index_lse, "
    "float scale, bool normalize, str? backend"
)
_TEACHER_NAMES = "teacher.q", "teacher.q_rope", "teacher.kv", "teacher.k_rope"

Gradients = tuple[Tensor, Tensor, Tensor]


class Arguments(NamedTuple):
    """What each of the ops takes. Only the first three are differentiable."""

    q: Tensor
    k: Tensor
    weights: Tensor
    start: Tensor | None
    end: Tensor | None
    teacher_q: Tensor
    q_rope: Tensor | None
    teacher_k: Tensor
    k_rope: Tensor | None
    lse: Tensor
    index_lse: Tensor | None
    scale: float
    normalize: bool
    backend: str | None


def arguments(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    teacher: Teacher,
    ranges: KeyRanges | None,
    *,
    index_lse: Tensor | None = None,
    normalize: bool = False,
    backend: str | None = None,
) -> tuple[Any, ...]:
    """The fields of :class:`Arguments`. ``index_lse`` replaces the scores' own log-sum-exp."""
    check_tensor("indexer_loss", "teacher.lse", teacher.lse)
    operands = teacher.q, teacher.q_rope, teacher.kv, teacher.k_rope
    constants = *dense_operands("indexer_loss", *operands, _TEACHER_NAMES), teacher.lse, index_lse
    return (
        *indexer_operands("indexer_loss", q, k, weights, ranges),
        *(None if tensor is None else tensor.detach() for tensor in constants),
        default_scale(teacher.scale, teacher.q, teacher.q_rope),
        normalize,
        backend,
    )


def _allocate_losses(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape[:-2], dtype=torch.float32)


def _allocate_gradients(q: Tensor, k: Tensor, weights: Tensor, *_: object) -> Gradients:
    d_q = q.new_empty(q.shape, dtype=torch.float32)
    return d_q, d_q.new_empty(k.shape), d_q.new_empty(weights.shape)


def _run(a: Arguments, d_losses: Tensor | None, gradients: tuple[Tensor | None, ...]) -> Tensor:
    result = _allocate_losses(a.q)
    indexer = aligned(a.q), aligned(a.k), *map(unit_stride, (a.weights, a.start, a.end))
    teacher = *map(aligned, (a.teacher_q, a.q_rope, a.teacher_k, a.k_rope)), a.scale
    rest = unit_stride(a.lse), unit_stride(a.index_lse), a.normalize, unit_stride(d_losses)
    launch("dense_loss", a.backend, a.q.device, *indexer, *teacher, *rest, result, *gradients)
    return result


@register("dense_loss", f"({_ARGUMENTS}) -> Tensor", fake=_allocate_losses)
def losses(*args: Any) -> Tensor:
    """Each query's loss."""
    return _run(Arguments(*args), None, (None,) * 3)


@register(
    "dense_loss_backward",
    f"({_ARGUMENTS}, Tensor d_losses) -> (Tensor, Tensor, Tensor)",
    fake=_allocate_gradients,
)
def _losses_backward(*args: Any) -> Gradients:
    gradients = _allocate_gradients(*args)
    _run(Arguments(*args[:-1]), args[-1], gradients)
    return gradients


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], _: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-3])
    ctx.settings = inputs[-3:]


def _losses_gradient(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
    a = Arguments(*ctx.saved_tensors, *ctx.settings)
    d_q, d_k, d_weights = _losses_backward(*a, d_losses)
    return d_q.to(a.q.dtype), d_k.to(a.k.dtype), d_weights, *(None,) * (len(a) - 3)


def _fake_sum(*args: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _allocate_losses(*args).sum(), *_allocate_gradients(*args)


@register("dense_loss_sum", f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)", fake=_fake_sum)
def sum_with_gradients(*args: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The sum of the losses, and as constants its fp32 gradients for q, k and the weights."""
    gradients = _allocate_gradients(*args)
    return _run(Arguments(*args), None, gradients).sum(), *gradients


def _allocate_scaled(d_q: Tensor, d_k: Tensor, d_weights: Tensor, q: Tensor, *_: object) -> Any:
    return q.new_empty(d_q.shape), q.new_empty(d_k.shape), d_weights.new_empty(d_weights.shape)


@register("dense_loss_sum_backward", fake=_allocate_scaled)
def _sum_backward(
    d_q: Tensor,
    d_k: Tensor,
    d_weights: Tensor,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    d_sum: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Scales before rounding, as fp16 needs. The inputs are here to refuse a second derivative."""
    scaled: Gradients = _allocate_scaled(d_q, d_k, d_weights, q)
    for gradient, out in zip((d_q, d_k, d_weights), scaled, strict=True):
        torch.mul(gradient, d_sum, out=out)
    return scaled


def _save_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:], *inputs[:3])
    mark_constant(ctx, *output[1:])


def _sum_gradient(ctx: Any, d_sum: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    d_q, d_k, d_weights, q, k, weights = ctx.saved_tensors
    found = () if d_sum is None else _sum_backward(d_q, d_k, d_weights, q, k, weights, d_sum)
    return *found, *(None,) * (len(Arguments._fields) - len(found))


register_gradient("dense_loss", _losses_gradient, _save_inputs)
register_gradient("dense_loss_sum", _sum_gradient, _save_gradients)
register_last_derivative("dense_loss")
register_last_derivative("dense_loss_sum")


def _flops(shapes: tuple[Any, ...], indexer_products: int) -> int:
    q: Size = shapes[0]
    keys: int = shapes[1][-2]
    return logit_flops(*shapes[5:8]) + 2 * indexer_products * q.numel() * keys


@register_flop_formula(torch.ops.tercet.dense_loss)
def _flops_without_gradients(*shapes: Any, **_: object) -> int:
    return _flops(shapes, 1)


@register_flop_formula([torch.ops.tercet.dense_loss_backward, torch.ops.tercet.dense_loss_sum])
def _flops_with_gradients(*shapes: Any, **_: object) -> int:
    return _flops(shapes, 3)
