"""DeepSeek Sparse Attention's whole step: pick keys, attend to them, and train the indexer."""

from typing import Any, NamedTuple

import torch
from torch import Size, Tensor
from torch.utils.flop_counter import register_flop_formula

from tercet.ops import indexer_loss as loss_op
from tercet.ops import sparse_attention as attention_op
from tercet.ops._common import (
    autocast,
    check_tensor,
    mark_constant,
    register,
    register_gradient,
    widened,
)
from tercet.ops._distribute import distributable
from tercet.ops.attention_target import Teacher, attention_target
from tercet.ops.index_topk import index_topk
from tercet.ops.indexer_loss import Reduction, check_reduction, indexer_loss, reduce_losses
from tercet.ops.key_ranges import KeyRanges
from tercet.ops.sparse_attention import KeySet


class DsaOutput(NamedTuple):
    """The results of :func:`dsa`.

    Attributes:
        out, lse: Attention's.
        indices: The picks, for layers that share them.
        kl_term: Zero, with the gradient of the KL. Add it to the loss to train the indexer.
        kl: The value of the KL, as a constant, or None unless it was asked for.
    """

    out: Tensor
    lse: Tensor
    indices: Tensor
    kl_term: Tensor
    kl: Tensor | None


@distributable
def dsa(
    q: Tensor,
    kv: Tensor,
    index_q: Tensor,
    index_k: Tensor,
    index_weights: Tensor,
    topk: int | None = None,
    ranges: KeyRanges | None = None,
    *,
    indices: Tensor | None = None,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    value_dim: int | None = None,
    scale: float | None = None,
    extra_keys: KeySet | None = None,
    sinks: Tensor | None = None,
    normalize: bool = False,
    reduction: Reduction = "mean",
    divisor: float | Tensor | None = None,
    return_kl: bool = False,
    keep_residual: bool | None = None,
    backend: str | None = None,
) -> DsaOutput:
    """:func:`index_topk`, :func:`sparse_attention` and :func:`indexer_loss` as one step.

    The KL needs attention's probabilities, which its backward computes anyway. So the forward
    returns ``kl_term``, a zero that has the KL's gradient, and the backward trains the indexer
    without gathering the keys again. Weight and scale that term like any other loss::

        step = tercet.dsa(q, kv, index_q, index_k, index_weights, 2048, ranges)
        (model_loss(step.out) + 0.1 * step.kl_term).backward()

    ``out`` trains only attention's inputs, and ``kl_term`` only the indexer's.

    Args:
        q, kv, ranges: As in :func:`sparse_attention`. ``kv`` holds the keys that are picked from:
            in DeepSeek-V4 the compressed ones, with the window as ``extra_keys``.
        index_q, index_k, index_weights: As in :func:`index_topk`, with a key for each of ``kv``.
        topk: How many keys each query picks.
        indices: Picks to take instead, such as another layer's. Give these or ``topk``.
        q_rope, k_rope, value_dim, scale, extra_keys, sinks, keep_residual, backend: As in
            :func:`sparse_attention`.
        normalize, reduction, divisor: As in :func:`indexer_loss`.
        return_kl: Whether to compute the KL's value too, which costs an :func:`attention_target`.
            The gradients stay the same.
    """
    keys = KeySet(kv, indices, ranges, k_rope)
    inputs = attention_op.attention_inputs("dsa", q, q_rope, keys, extra_keys, sinks, scale)
    value_dim = attention_op.checked_value_dim("dsa", value_dim, q)
    indexer = _checked_indexer(q, kv, index_q, index_k, index_weights)
    check_reduction(reduction, divisor)
    if indices is None:
        if topk is None:
            raise ValueError("dsa: topk or indices must be given, got neither")
        indices = index_topk(*indexer, topk, ranges, backend=backend)
        keys = KeySet(kv, indices, ranges, k_rope)
        inputs = *inputs[:_INDICES], indices, *inputs[_INDICES + 1 :]
    elif topk is not None and topk != indices.shape[-1]:
        raise ValueError(f"dsa: topk must be None or {indices.shape[-1]} with indices, got {topk}")

    keep_residual = attention_op.keeps_residual(keep_residual, inputs, keys, extra_keys)
    options = value_dim, keep_residual, backend
    out, lse, _, terms = _forward(*inputs, *indexer, normalize, *options)
    if not return_kl:
        return DsaOutput(out, lse, indices, reduce_losses(terms, ranges, reduction, divisor), None)
    teacher = Teacher(q, kv, lse, q_rope=q_rope, k_rope=k_rope, scale=scale)
    kl = indexer_loss(
        *indexer,
        teacher,
        indices,
        ranges,
        normalize=normalize,
        reduction=reduction,
        divisor=divisor,
        backend=backend,
    )
    return DsaOutput(out, lse, indices, kl - kl.detach(), kl.detach())


def _checked_indexer(
    q: Tensor, kv: Tensor, index_q: Tensor, index_k: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Given picks, no kernel reads these before the backward, which is too late for an error."""
    check_tensor("dsa", "index_q", index_q, (3, 4))
    check_tensor("dsa", "index_k", index_k)
    check_tensor("dsa", "index_weights", weights)
    index_q, index_k, weights = autocast(index_q), autocast(index_k), widened(weights)
    heads, width = index_q.shape[-2:]
    for name, tensor, dtype, shape in (
        ("index_q", index_q, index_q.dtype, (*q.shape[:-2], heads, width)),
        ("index_k", index_k, index_q.dtype, (*kv.shape[:-1], width)),
        ("index_weights", weights, torch.float32, (*q.shape[:-2], heads)),
    ):
        if tensor.dtype != dtype or tensor.shape != shape or tensor.device != q.device:
            raise ValueError(
                f"dsa: {name} must be {dtype} {list(shape)} on {q.device}, "
                f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )
    return index_q, index_k, weights


_INDICES = 4  # among attention's inputs


def _allocate(*args: Any) -> tuple[Tensor | None, ...]:
    out, lse, residual, _ = attention_op._allocate(args[0], *args[-3:-1], False, None)
    return out, lse, residual, lse.new_empty(lse.shape[:-1])


@register(
    "dsa",
    f"({attention_op._INPUTS}, Tensor index_q, Tensor index_k, Tensor index_weights,"
    " bool normalize, SymInt value_dim, bool keep_residual, str? backend)"
    " -> (Tensor, Tensor, Tensor?, Tensor)",
    fake=_allocate,
)
def _forward(*args: Any) -> tuple[Any, ...]:
    """Attention, and for each query a zero through which the gradient of its KL comes back."""
    *inputs, _q, _k, _weights, _normalize, value_dim, keep_residual, backend = args
    out, lse, residual, _ = attention_op._forward(*inputs, value_dim, keep_residual, False, backend)
    return out, lse, residual, lse.new_zeros(lse.shape[:-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.scale, q, k, weights, ctx.normalize, _, _, ctx.backend = inputs
    ctx.save_for_backward(*tensors, q, k, weights, *output[:3])
    mark_constant(ctx, *output[1:3])


def _gradient(
    ctx: Any, d_out: Tensor | None, _lse: None, _residual: None, d_losses: Tensor | None
) -> tuple[Tensor | None, ...]:
    *tensors, index_q, index_k, weights, out, lse, residual = ctx.saved_tensors
    q, q_rope, kv, k_rope, indices, start, end, *_ = inputs = *tensors, ctx.scale
    attends = d_out is not None and any(ctx.needs_input_grad[: len(inputs)])
    distils = d_losses is not None and any(ctx.needs_input_grad[len(inputs) :])

    target = None
    d_inputs: list[Tensor | None] = [None] * len(inputs)
    if d_out is not None and attends:
        saved = out, lse, residual, d_out, None
        gradients = attention_op.differentiate(inputs, *saved, (distils, False), ctx.backend)
        d_inputs, target = attention_op.by_input(gradients), gradients.probabilities
    if d_losses is None or not distils:
        return *d_inputs, *(None,) * 7

    if target is None:  # there was no attention backward to take it from
        teacher = Teacher(q, kv, lse, q_rope=q_rope, k_rope=k_rope, scale=ctx.scale)
        ranges = None if start is None else KeyRanges(start, end)
        with torch.autocast(q.device.type, enabled=False):
            target = attention_target(teacher, indices, ranges, backend=ctx.backend)
    indexer = index_q, index_k, weights, start, end, indices
    _, d_scores = loss_op._forward(*indexer, target, ctx.normalize, ctx.backend)
    return *d_inputs, *loss_op._backward(*indexer, d_scores, d_losses, ctx.backend), *(None,) * 4


register_gradient("dsa", _gradient, _save)


@register_flop_formula(torch.ops.tercet.dsa)
def _flops(*shapes: Any, out_shape: tuple[Size, ...]) -> int:
    pairs, width = attention_op._pairs_and_width(shapes)
    return 2 * pairs * (width + out_shape[0][-1])
