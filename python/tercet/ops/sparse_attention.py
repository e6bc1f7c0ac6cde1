"""Sparse MLA attention: every head attends to chosen rows of one shared KV head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, overload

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
    mark_constant,
    needs_gradient,
    register,
    register_gradient,
    register_last_derivative,
    unit_stride,
    widened,
)
from tercet.ops._distribute import distributable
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


@overload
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
    return_max: Literal[False] = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]: ...
@overload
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
    return_max: Literal[True],
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]: ...
@distributable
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
    return_max: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Tensor]:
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
        return_max: Whether to also return ``max_J s[j]``, shaped like ``lse``. It leaves out the
            sink, and is -inf for a query without keys.
        backend: Forces ``"sm90"``, ``"cuda"`` or ``"cpu"``.

    Returns:
        ``out`` ``[T, H, value_dim]`` and the fp32 ``lse`` ``[T, H]``, which is not differentiable.
    """
    keys = KeySet(kv, indices, ranges, k_rope)
    inputs = attention_inputs("sparse_attention", q, q_rope, keys, extra_keys, sinks, scale)
    value_dim = checked_value_dim("sparse_attention", value_dim, q)
    keep_residual = keeps_residual(keep_residual, inputs, keys, extra_keys)
    out, lse, _, top = _forward(*inputs, value_dim, keep_residual, return_max, backend)
    return (out, lse, top) if return_max else (out, lse)


class AttentionGradients(NamedTuple):
    """The results of :func:`sparse_attention_backward`. Each is None where its input is."""

    d_q: Tensor
    d_q_rope: Tensor | None
    d_kv: Tensor
    d_k_rope: Tensor | None
    d_extra_kv: Tensor | None
    d_extra_k_rope: Tensor | None
    d_sinks: Tensor | None
    probabilities: Tensor | None
    extra_probabilities: Tensor | None


@distributable
def sparse_attention_backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor | None = None,
    ranges: KeyRanges | None = None,
    *,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    scale: float | None = None,
    extra_keys: KeySet | None = None,
    sinks: Tensor | None = None,
    residual: Tensor | None = None,
    delta: Tensor | None = None,
    return_probabilities: bool = False,
    backend: str | None = None,
) -> AttentionGradients:
    """The backward of :func:`sparse_attention` as a plain function, which builds no graph::

        p[j] = exp(s[j] - lse),    d_s[j] = p[j] * (d_out . v[j] - d_out . out - delta)

    ``out`` and ``lse`` may be those of a softmax with further terms, such as keys on another rank.
    The results are then the shares of these keys and sinks in its gradients.

    Args:
        d_out, out: ``[T, H, value_dim]``, in the type of ``q``.
        lse: fp32 ``[T, H]``.
        residual: What rounding took from ``out``, in its shape and type.
        delta: fp32 ``[T, H]``: ``d_out . out`` over any further output channels, less any gradient
            of ``lse``.
        return_probabilities: Whether to return ``p`` averaged over heads for each key set that has
            indices: fp32, shaped like them, with 0 in dead slots. Its bits always repeat.

    The other arguments are the forward's.
    """
    operator = "sparse_attention_backward"
    check_tensor(operator, "d_out", d_out, (3, 4))
    check_tensor(operator, "out", out, (3, 4))
    check_tensor(operator, "lse", lse)
    check_optional(operator, "residual", residual)
    check_optional(operator, "delta", delta)
    with torch.no_grad():
        keys = KeySet(kv, indices, ranges, k_rope)
        inputs = attention_inputs(operator, q, q_rope, keys, extra_keys, sinks, scale)
        delta = torch.zeros_like(lse) if delta is None else widened(delta)
        saved = autocast(out), lse, autocast(residual)
        wanted = return_probabilities, return_probabilities
        return differentiate(inputs, *saved, autocast(d_out), delta, wanted, backend)


def attention_inputs(
    operator: str,
    q: Tensor,
    q_rope: Tensor | None,
    keys: KeySet,
    extra_keys: KeySet | None,
    sinks: Tensor | None,
    scale: float | None,
) -> tuple[Any, ...]:
    """The leading arguments of the registered ops, checked and cast."""
    check_tensor(operator, "q", q, (3, 4))
    check_optional(operator, "q_rope", q_rope, (3, 4))
    check_optional(operator, "sinks", sinks)
    return (
        autocast(q),
        autocast(q_rope),
        *_flatten(operator, "", keys),
        *_flatten(operator, "extra_keys.", extra_keys),
        None if sinks is None else widened(sinks),
        default_scale(scale, q, q_rope),
    )


def checked_value_dim(operator: str, value_dim: int | None, q: Tensor) -> int:
    if value_dim is None:
        value_dim = q.shape[-1]
    if not 1 <= value_dim <= q.shape[-1]:
        raise ValueError(f"{operator}: value_dim must be from 1 to {q.shape[-1]}, got {value_dim}")
    return value_dim


def keeps_residual(asked: bool | None, inputs: tuple[Any, ...], *key_sets: KeySet | None) -> bool:
    """Whether a forward pass on :func:`attention_inputs` saves its output's rounding residual."""
    q = inputs[0]
    if q.dtype == torch.float32 or not needs_gradient(*inputs[:_NUM_TENSORS]):
        return False
    if asked is None:
        return not q.is_cuda or sum(map(_slots, key_sets)) >= _RESIDUAL_MIN_KEYS
    return bool(asked)


def default_scale(scale: float | None, q: Tensor, q_rope: Tensor | None) -> float:
    """The given scale, or the inverse root of the width of a query."""
    if scale is not None:
        return scale
    width = q.shape[-1] + (0 if q_rope is None else q_rope.shape[-1])
    return float(max(int(width), 1) ** -0.5)


def _flatten(operator: str, prefix: str, keys: KeySet | None) -> tuple[Tensor | None, ...]:
    if keys is None:
        return (None,) * 5
    if not isinstance(keys, KeySet):
        raise TypeError(f"{operator}: extra_keys must be a KeySet, got {type(keys).__name__}")
    check_tensor(operator, prefix + "kv", keys.kv, (2, 3))
    check_optional(operator, prefix + "k_rope", keys.k_rope)
    check_optional(operator, prefix + "indices", keys.indices, (2, 3))
    bounds = bounds_of(operator, keys.ranges)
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
_LISTS = (4, 9)


def _fields(inputs: Sequence[Any]) -> list[Any]:
    fields = list(inputs)
    for i, tensor in enumerate(inputs[:_NUM_TENSORS]):
        if tensor is not None:
            fields[i] = aligned(tensor) if i in _OPERANDS else unit_stride(tensor)
    return fields


def _allocate(q: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    value_dim, keep_residual, return_max, _backend = args[-4:]
    *heads, _ = q.shape
    out = q.new_empty(*heads, value_dim)
    lse = q.new_empty(*heads, dtype=torch.float32)
    residual = empty_like(out) if keep_residual else None
    return out, lse, residual, empty_like(lse) if return_max else None


@register(
    "sparse_attention",
    f"({_INPUTS}, SymInt value_dim, bool keep_residual, bool return_max, str? backend)"
    " -> (Tensor, Tensor, Tensor?, Tensor?)",
    fake=_allocate,
)
def _forward(*args: Any) -> tuple[Any, ...]:
    results = _allocate(*args)
    launch("sparse_attention", args[-1], args[0].device, *_fields(args[:-4]), *results)
    return results


def _allocate_gradients(*args: Any) -> tuple[Tensor | None, ...]:
    results = [empty_like(args[i]) for i in _DIFFERENTIABLE]
    for i, wanted in zip(_LISTS, args[-3:-1], strict=True):
        present = wanted and args[i] is not None
        results.append(args[0].new_empty(args[i].shape, dtype=torch.float32) if present else None)
    return tuple(results)


@register(
    "sparse_attention_backward",
    f"({_INPUTS}, Tensor out, Tensor lse, Tensor? residual, Tensor d_out, Tensor? delta,"
    " bool probabilities, bool probabilities2, str? backend)"
    f" -> ({', '.join(['Tensor?'] * len(AttentionGradients._fields))})",
    fake=_allocate_gradients,
)
def _backward(*args: Any) -> tuple[Any, ...]:
    *inputs, out, lse, residual, d_out, delta, _, _, backend = args
    results = _allocate_gradients(*args)
    saved = aligned(out), unit_stride(lse), aligned(residual), aligned(d_out)
    fields = *_fields(inputs), *saved, unit_stride(delta), *results
    launch("sparse_attention_backward", backend, out.device, *fields)
    return results


def differentiate(
    inputs: Sequence[Any],
    out: Tensor,
    lse: Tensor,
    residual: Tensor | None,
    d_out: Tensor,
    delta: Tensor | None,
    probabilities: tuple[bool, bool],
    backend: str | None,
) -> AttentionGradients:
    """The backward on :func:`attention_inputs`, with the probabilities of the chosen key sets."""
    results = _backward(*inputs, out, lse, residual, d_out, delta, *probabilities, backend)
    return AttentionGradients(*results)


def by_input(gradients: AttentionGradients) -> list[Tensor | None]:
    """The gradients in the places of :func:`attention_inputs`."""
    results: list[Tensor | None] = [None] * (_NUM_TENSORS + 1)
    for place, i in enumerate(_DIFFERENTIABLE):
        results[i] = gradients[place]
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.scale, _, _, _, ctx.backend = inputs
    ctx.save_for_backward(*tensors, *output[:3])
    mark_constant(ctx, *output[1:])


def _gradient(ctx: Any, d_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * (_NUM_TENSORS + 5)
    *tensors, out, lse, residual = ctx.saved_tensors
    inputs = *tensors, ctx.scale
    gradients = differentiate(inputs, out, lse, residual, d_out, None, (False, False), ctx.backend)
    return *by_input(gradients), *(None,) * 4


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
