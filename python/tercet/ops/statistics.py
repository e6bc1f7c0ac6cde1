"""The softmax statistics of dense attention and of the indexer's scores."""

from typing import Any, NamedTuple

import torch
from torch import Size, Tensor
from torch.utils.flop_counter import register_flop_formula

from tercet._backends import launch
from tercet.ops._common import (
    aligned,
    autocast,
    check_optional,
    check_tensor,
    register,
    register_gradient,
    unit_stride,
    widened,
)
from tercet.ops._distribute import distributable
from tercet.ops.key_ranges import KeyRanges, bounds_of
from tercet.ops.sparse_attention import default_scale


class SoftmaxStatistics(NamedTuple):
    """A row's largest visible logit, and its sum of ``exp(logit - max)``; without keys, 0 and 0."""

    max: Tensor
    sum: Tensor

    @property
    def lse(self) -> Tensor:
        """The log-sum-exp, which is -inf without keys."""
        return self.max + self.sum.log()


@distributable
def attention_statistics(
    q: Tensor,
    k: Tensor,
    ranges: KeyRanges | None = None,
    *,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    scale: float | None = None,
    backend: str | None = None,
) -> SoftmaxStatistics:
    """Each head's softmax statistics over all its visible keys, which a dense teacher needs::

        s[h, j] = scale * (q[h] . k[j, h // (H / H2)] + q_rope[h] . k_rope[j, h // (H / H2)])

    Args:
        q, q_rope: ``[T, H, D]`` and ``[T, H, R]``, or with ``B`` before every shape.
        k, k_rope: ``[N, H2, D]`` and ``[N, H2, R]``, where ``H2`` divides ``H``. One that all the
            heads share may leave that axis out.
        ranges, scale, backend: As in :func:`sparse_attention`.

    Returns:
        Two fp32 ``[T, H]``. They are constants: no gradient flows.
    """
    operands = dense_operands("attention_statistics", q, q_rope, k, k_rope)
    bounds = bounds_of("attention_statistics", ranges)
    scale = default_scale(scale, q, q_rope)
    return SoftmaxStatistics(*_attention_statistics(*operands, scale, *bounds, backend))


@distributable
def index_statistics(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    ranges: KeyRanges | None = None,
    *,
    backend: str | None = None,
) -> SoftmaxStatistics:
    """The softmax statistics of the indexer's scores over each query's visible keys.

    Args:
        q, k, weights, ranges, backend: As in :func:`index_topk`.

    Returns:
        Two fp32 ``[T]``. They are constants: no gradient flows.
    """
    inputs = indexer_operands("index_statistics", q, k, weights, ranges)
    return SoftmaxStatistics(*_index_statistics(*inputs, backend))


def indexer_operands(
    operator: str, q: Tensor, k: Tensor, weights: Tensor, ranges: KeyRanges | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """The fields of the C++ ``IndexerInputs``."""
    check_tensor(operator, "q", q, (3, 4))
    check_tensor(operator, "k", k, (2, 3))
    check_tensor(operator, "weights", weights, (2, 3))
    return autocast(q), autocast(k), widened(weights), *bounds_of(operator, ranges)


def dense_operands(
    operator: str,
    q: Tensor,
    q_rope: Tensor | None,
    k: Tensor,
    k_rope: Tensor | None,
    names: tuple[str, str, str, str] = ("q", "q_rope", "k", "k_rope"),
) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
    """The tensors of the C++ ``DenseLogits``, with an axis of heads on the keys."""
    check_tensor(operator, names[0], q, (3, 4))
    check_optional(operator, names[1], q_rope, (3, 4))
    check_tensor(operator, names[2], k)
    check_optional(operator, names[3], k_rope)
    k, k_rope = autocast(k), autocast(k_rope)
    if k.dim() == q.dim() - 1:
        k = k.unsqueeze(-2)
    if k_rope is not None and k_rope.dim() == q.dim() - 1:
        k_rope = k_rope.unsqueeze(-2)
    if k_rope is not None and k_rope.dim() == k.dim() == q.dim() and k_rope.shape[-2] == 1:
        k_rope = k_rope.expand(*k_rope.shape[:-2], k.shape[-2], k_rope.shape[-1])
    return autocast(q), autocast(q_rope), k, k_rope


def _allocate_for_heads(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    top = q.new_empty(q.shape[:-1], dtype=torch.float32)
    return top, torch.empty_like(top)


@register("attention_statistics", fake=_allocate_for_heads)
def _attention_statistics(
    q: Tensor,
    q_rope: Tensor | None,
    k: Tensor,
    k_rope: Tensor | None,
    scale: float,
    start: Tensor | None,
    end: Tensor | None,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    outputs = _allocate_for_heads(q)
    inputs = *map(aligned, (q, q_rope, k, k_rope)), scale, unit_stride(start), unit_stride(end)
    launch("attention_statistics", backend, q.device, *inputs, *outputs)
    return outputs


def _allocate_for_queries(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    top = q.new_empty(q.shape[:-2], dtype=torch.float32)
    return top, torch.empty_like(top)


@register("index_statistics", fake=_allocate_for_queries)
def _index_statistics(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor | None,
    end: Tensor | None,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    outputs = _allocate_for_queries(q)
    inputs = aligned(q), aligned(k), *map(unit_stride, (weights, start, end))
    launch("index_statistics", backend, q.device, *inputs, *outputs)
    return outputs


register_gradient("attention_statistics", None)
register_gradient("index_statistics", None)


def logit_flops(q: Size, q_rope: Size | None, k: Size) -> int:
    """Shapes do not show the mask, so every key counts."""
    return 2 * (q.numel() + (q_rope.numel() if q_rope else 0)) * k[-3]


@register_flop_formula(torch.ops.tercet.attention_statistics)
def _attention_flops(q: Size, q_rope: Size | None, k: Size, *_: Any, **__: object) -> int:
    return logit_flops(q, q_rope, k)


@register_flop_formula(torch.ops.tercet.index_statistics)
def _index_flops(q: Size, k: Size, *_: Any, **__: object) -> int:
    return 2 * q.numel() * k[-2]
