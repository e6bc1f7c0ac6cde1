"""Sparse MLA attention: every head attends to chosen rows of one shared KV head."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Size, Tensor
from torch.utils.flop_counter import register_flop_formula

from tercet._backends import launch
from tercet.ops._common import (
    aligned,
    autocast,
    check_optional,
    check_tensor,
    empty_like,
    register,
    register_gradient,
    register_last_derivative,
    unit_stride,
    widened,
)
from tercet.ops.key_ranges import KeyRanges, bounds_of

# From this many keys per query, a GPU spends under 3% of a training step on the rounding residual.
_RESIDUAL_MIN_KEYS = 1536


@dataclass(frozen=True, eq=False)
class KeySet:
    """A second set of keys for :func:`sparse_attention`; the fields are as its arguments."""

    kv: Tensor
    indices: Tensor | None = None
    ranges: KeyRanges | None = None
    k_rope: Tensor | None = None


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor | None = None,
    ranges: KeyRanges | None = None,
    *,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    value_dim: int | None = None,
    scale: float | None = None,
    extra_keys: KeySet | None = None,
    sinks: Tensor | None = None,
    keep_residual: bool | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends from every head of each query to that query's chosen keys ``J``::

        s[j] = scale * q[h] . k[j]
        lse  = log(sum_J exp(s[j]) + exp(sinks[h]))
        out  = sum_J exp(s[j] - lse) * k[j, :value_dim]

    A query without keys has zero output and gradients; its ``lse`` is the sink, or -inf.

    Args:
        q: ``[T, H, D]``, bf16, fp16 or fp32. Batched input puts ``B`` before every shape.
        kv: ``[N, D]``, in the type of ``q``. Its leading channels are also the values.
        indices: int32 ``[T, K]`` rows of ``kv``, in any order. A slot that holds -1 or a key
            outside the query's range is skipped without a read; a repeated key counts each time.
            None attends to the whole range.
        ranges: The visible keys. None shows every key to every query.
        q_rope, k_rope: ``[T, H, R]`` and ``[N, R]``: further channels of the queries and keys that
            are not values, for callers who keep them apart.
        value_dim: The width of the output, by default ``D``. Pass 512 for 576-wide rows that
            include their RoPE channels.
        scale: Defaults to ``(D + R) ** -0.5``. An absorbed MLA layer should pass its own.
        extra_keys: More keys from another tensor, under the same softmax.
        sinks: ``[H]`` logits that take probability but have no value.
        keep_residual: Whether to save what rounding took from a 16-bit output, which keeps
            gradients accurate when one key holds most of the weight. By default it is saved on
            CPUs, and on GPUs from 1536 keys per query, where it costs under 3%.
        backend: Forces ``"sm90"``, ``"cuda"`` or ``"cpu"``.

    Returns:
        ``out`` ``[T, H, value_dim]`` and the fp32 ``lse`` ``[T, H]``, which is not differentiable.
    """
    check_tensor("sparse_attention", "q", q, (3, 4))
    check_optional("sparse_attention", "q_rope", q_rope, (3, 4))
    check_optional("sparse_attention", "sinks", sinks)
    keys = KeySet(kv, indices, ranges, k_rope)
    key_tensors = *_flatten("", keys), *_flatten("extra_keys.", extra_keys)
    if value_dim is None:
        value_dim = q.shape[-1]
    if not 1 <= value_dim <= q.shape[-1]:
        raise ValueError(
            f"sparse_attention: value_dim must be from 1 to {q.shape[-1]}, got {value_dim}"
        )
    q, q_rope = autocast(q), autocast(q_rope)
    sinks = None if sinks is None else widened(sinks)
    if keep_residual is None:
        keep_residual = not q.is_cuda or _slots(keys) + _slots(extra_keys) >= _RESIDUAL_MIN_KEYS
    inputs = q, q_rope, *key_tensors, sinks
    trains = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    keep_residual = bool(keep_residual and trains and q.dtype != torch.float32)
    scale = default_scale(scale, q, q_rope)
    out, lse, _ = _forward(*inputs, scale, value_dim, keep_residual, backend)
    return out, lse


def default_scale(scale: float | None, q: Tensor, q_rope: Tensor | None) -> float:
    """The given scale, or the inverse root of the width of a query."""
    if scale is not None:
        return scale
    width = q.shape[-1] + (0 if q_rope is None else q_rope.shape[-1])
    return float(max(int(width), 1) ** -0.5)


def _flatten(prefix: str, keys: KeySet | None) -> tuple[Tensor | None, ...]:
    if keys is None:
        return (None,) * 5
    if not isinstance(keys, KeySet):
        raise TypeError(f"sparse_attention: extra_keys must be a KeySet, got {type(keys).__name__}")
    check_tensor("sparse_attention", prefix + "kv", keys.kv, (2, 3))
    check_optional("sparse_attention", prefix + "k_rope", keys.k_rope)
    check_optional("sparse_attention", prefix + "indices", keys.indices, (2, 3))
    bounds = bounds_of("sparse_attention", keys.ranges)
    return autocast(keys.kv), autocast(keys.k_rope), keys.indices, *bounds


def _slots(keys: KeySet | None) -> int:
    """An upper bound on the keys that one query takes from a set."""
    if keys is None:
        return 0
    if keys.indices is not None:
        return keys.indices.shape[-1]
    if keys.ranges is not None and keys.ranges.max_keys is not None:
        return keys.ranges.max_keys
    return keys.kv.shape[-2]


# Both ops begin with the fields of the C++ struct AttentionInputs.
_INPUTS = (
    "Tensor q, Tensor? q_rope, "
    "Tensor kv, Tensor? k_rope, Tensor? indices, Tensor? start, Tensor? end, "
    "Tensor? kv2, Tensor? k_rope2, Tensor? indices2, Tensor? start2, Tensor? end2, "
    "Tensor? sinks, float scale"
)
_NUM_TENSORS = 13
_OPERANDS = (0, 1, 2, 3, 7, 8)  # queries and keys
_DIFFERENTIABLE = (*_OPERANDS, 12)  # and sinks


def _fields(inputs: list[Any]) -> list[Any]:
    fields = inputs.copy()
    for i, tensor in enumerate(inputs[:_NUM_TENSORS]):
        if tensor is not None:
            fields[i] = aligned(tensor) if i in _OPERANDS else unit_stride(tensor)
    return fields


def _allocate(q: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, value_dim, keep_residual, _backend = args
    out = q.new_empty((*q.shape[:-1], value_dim))
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
    return out, lse, q.new_empty(out.shape if keep_residual else (0,))


@register(
    "sparse_attention",
    f"({_INPUTS}, SymInt value_dim, bool keep_residual, str? backend) -> (Tensor, Tensor, Tensor)",
    fake=_allocate,
)
def _forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    *inputs, _value_dim, keep_residual, backend = args
    out, lse, residual = _allocate(*args)
    outputs = out, lse, residual if keep_residual else None
    launch("sparse_attention", backend, out.device, *_fields(inputs), *outputs)
    return out, lse, residual


def _allocate_gradients(*args: Any) -> tuple[Tensor, ...]:
    return tuple(empty_like(args[i], absent=args[0]) for i in _DIFFERENTIABLE)


@register(
    "sparse_attention_backward",
    f"({_INPUTS}, Tensor out, Tensor lse, Tensor? residual, Tensor d_out, str? backend)"
    f" -> ({', '.join(['Tensor'] * len(_DIFFERENTIABLE))})",
    fake=_allocate_gradients,
)
def _backward(*args: Any) -> tuple[Tensor, ...]:
    *inputs, out, lse, residual, d_out, backend = args
    gradients = _allocate_gradients(*args)
    saved = aligned(out), unit_stride(lse), aligned(residual), aligned(d_out)
    outputs = (
        None if args[i] is None else g for i, g in zip(_DIFFERENTIABLE, gradients, strict=True)
    )
    launch("sparse_attention_backward", backend, out.device, *_fields(inputs), *saved, *outputs)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, ctx.scale, _, keep_residual, ctx.backend = inputs
    out, lse, residual = output
    ctx.save_for_backward(*tensors, out, lse, residual if keep_residual else None)
    ctx.mark_non_differentiable(lse, residual)
    ctx.set_materialize_grads(False)


def _gradient(ctx: Any, d_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    results: list[Tensor | None] = [None] * (_NUM_TENSORS + 4)
    if d_out is not None:
        *tensors, out, lse, residual = ctx.saved_tensors
        gradients = _backward(*tensors, ctx.scale, out, lse, residual, d_out, ctx.backend)
        for i, gradient in zip(_DIFFERENTIABLE, gradients, strict=True):
            results[i] = None if tensors[i] is None else gradient
    return tuple(results)


register_gradient("sparse_attention", _gradient, _save)
register_last_derivative("sparse_attention")


def _pairs_and_width(shapes: tuple[Any, ...]) -> tuple[int, int]:
    """Head-key pairs and the width of a key. Every slot counts: the mask lives on the device."""
    q, q_rope = shapes[:2]
    key_sets = ((shapes[2], shapes[4]), (shapes[7], shapes[9]))
    slots = sum(indices[-1] if indices else kv[-2] for kv, indices in key_sets if kv)
    return q[:-1].numel() * slots, q[-1] + (q_rope[-1] if q_rope else 0)


@register_flop_formula(torch.ops.tercet.sparse_attention)
def _forward_flops(*shapes: Any, out_shape: tuple[Size, ...]) -> int:
    pairs, width = _pairs_and_width(shapes)
    return 2 * pairs * (width + out_shape[0][-1])


@register_flop_formula(torch.ops.tercet.sparse_attention_backward)
def _backward_flops(*shapes: Any, **_: object) -> int:
    pairs, width = _pairs_and_width(shapes)
    out: Size = shapes[_NUM_TENSORS + 1]
    return 2 * pairs * (3 * width + 2 * out[-1])
