"""The indexer's training target: the attention probabilities, averaged over heads."""

from dataclasses import KW_ONLY, dataclass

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
)
from tercet.ops._distribute import distributable
from tercet.ops.key_ranges import KeyRanges, bounds_of
from tercet.ops.sparse_attention import default_scale


@dataclass(frozen=True, eq=False)
class Teacher:
    """The attention that the indexer imitates: :func:`sparse_attention`'s arguments and ``lse``."""

    q: Tensor
    kv: Tensor
    lse: Tensor
    _: KW_ONLY
    q_rope: Tensor | None = None
    k_rope: Tensor | None = None
    scale: float | None = None


@distributable
def attention_target(
    teacher: Teacher,
    indices: Tensor,
    ranges: KeyRanges | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """The probability that attention gives each listed key, averaged over its ``H`` heads::

        p[j] = (1 / H) sum_h exp(scale * q[h] . k[j] - lse[h])

    A row sums to 1 when ``lse`` covers exactly the listed keys, and to less when it also covers
    other keys or a sink. The result is a constant: the teacher gets no gradient.

    Args:
        indices, ranges, backend: As in :func:`sparse_attention`.

    Returns:
        fp32, shaped like ``indices``, with 0 in dead slots.
    """
    if not isinstance(teacher, Teacher):
        raise TypeError(
            f"attention_target: teacher must be a Teacher, got {type(teacher).__name__}"
        )
    check_tensor("attention_target", "teacher.q", teacher.q, (3, 4))
    check_tensor("attention_target", "teacher.kv", teacher.kv)
    check_tensor("attention_target", "teacher.lse", teacher.lse)
    check_optional("attention_target", "teacher.q_rope", teacher.q_rope, (3, 4))
    check_optional("attention_target", "teacher.k_rope", teacher.k_rope)
    check_tensor("attention_target", "indices", indices, (2, 3))
    return _attention_target(
        autocast(teacher.q),
        autocast(teacher.q_rope),
        autocast(teacher.kv),
        autocast(teacher.k_rope),
        indices,
        *bounds_of("attention_target", ranges),
        teacher.lse,
        default_scale(teacher.scale, teacher.q, teacher.q_rope),
        backend,
    )


def _allocate(
    q: Tensor, q_rope: Tensor | None, kv: Tensor, k_rope: Tensor | None, indices: Tensor, *_: object
) -> Tensor:
    return q.new_empty(indices.shape, dtype=torch.float32)


@register("attention_target", fake=_allocate)
def _attention_target(
    q: Tensor,
    q_rope: Tensor | None,
    kv: Tensor,
    k_rope: Tensor | None,
    indices: Tensor,
    start: Tensor | None,
    end: Tensor | None,
    lse: Tensor,
    scale: float,
    backend: str | None,
) -> Tensor:
    target = _allocate(q, q_rope, kv, k_rope, indices)
    inputs = *map(aligned, (q, q_rope, kv, k_rope)), *map(unit_stride, (indices, start, end, lse))
    launch("attention_target", backend, q.device, *inputs, scale, target)
    return target


register_gradient("attention_target", None)


@register_flop_formula(torch.ops.tercet.attention_target)
def _flops(q: Size, q_rope: Size | None, *_: object, out_shape: Size) -> int:
    return 2 * (q.numel() + (q_rope.numel() if q_rope else 0)) * out_shape[-1]
