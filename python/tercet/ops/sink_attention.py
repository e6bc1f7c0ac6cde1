"""Sparse attention with parameter sinks: learned keys and values that every query also sees."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor
from torch.utils.flop_counter import register_flop_formula

from tercet._backends import launch
from tercet.ops import sparse_attention as sparse
from tercet.ops._common import (
    aligned,
    autocast,
    check_optional,
    check_tensor,
    empty_like,
    mark_constant,
    register,
    register_gradient,
    register_last_derivative,
    unit_stride,
)
from tercet.ops._distribute import distributable
from tercet.ops.key_ranges import KeyRanges
from tercet.ops.sparse_attention import KeySet

_NAME = "sink_attention"


class SinkAttentionOutput(NamedTuple):
    """The results of :func:`sink_attention`. Only ``out`` is differentiable.

    Attributes:
        out: ``[T, H, V]``, in the type of ``q``.
        lse: fp32 ``[T, H]``, over the keys and the sinks.
        key_lse: The same over the keys alone, as the indexer's teacher needs it.
        key_max: The largest logit of a key if it was asked for, or None.
    """

    out: Tensor
    lse: Tensor
    key_lse: Tensor
    key_max: Tensor | None


@distributable
def sink_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor | None = None,
    ranges: KeyRanges | None = None,
    *,
    sink_keys: Tensor,
    sink_values: Tensor,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    value_dim: int | None = None,
    scale: float | None = None,
    extra_keys: KeySet | None = None,
    keep_prob: float = 1.0,
    seed: Tensor | None = None,
    live: Tensor | None = None,
    keep_residual: bool | None = None,
    return_max: bool = False,
    backend: str | None = None,
) -> SinkAttentionOutput:
    """:func:`sparse_attention` with ``M`` learned keys and values in the same softmax::

        z[m] = scale * q[h] . sink_keys[m]
        lse  = log(sum_J exp(s[j]) + sum_m exp(z[m]))
        out  = sum_J exp(s[j] - lse) * v[j]
               + sum_m exp(z[m] - lse) * keep[m] / keep_prob * sink_values[m]

    A query without keys attends to the sinks alone, unless it is padding.

    Args:
        sink_keys: ``[M, S, D + R]``, in the type of ``q``. ``S`` divides ``H``, and head ``h``
            reads sink head ``h // (H // S)``. ``[B, M, S, D + R]`` gives each batch row its own
            sinks, or each of ``B`` equal runs of packed queries.
        sink_values: The same with a width ``V`` of at least ``value_dim``. The keys' values count
            as zero in the further channels.
        keep_prob: The chance that dropout keeps a sink, in (0, 1]. Pass 1 to evaluate.
        seed: int32 ``[2]`` on the device of ``q``, by default drawn from PyTorch's generator. One
            seed gives the same mask in both passes and on every backend.
        live: bool ``[T]`` or ``[B, T]``: the queries that see the sinks. By default those are all
            but the padding, whose ranges are empty.

    The other arguments are those of :func:`sparse_attention`.
    """
    keys = KeySet(kv, indices, ranges, k_rope)
    inputs = sparse.attention_inputs(_NAME, q, q_rope, keys, extra_keys, None, scale)
    value_dim = sparse.checked_value_dim(_NAME, value_dim, q)
    _check_sinks(q, sink_keys, sink_values, value_dim)
    _check_live(q, live)
    check_optional(_NAME, "seed", seed)
    if not 0 < keep_prob <= 1:
        raise ValueError(f"{_NAME}: keep_prob must be above 0 and at most 1, got {keep_prob}")
    if keep_prob < 1 and seed is None:
        seed = draw_seed(q.device)

    sinks = autocast(sink_keys), autocast(sink_values)
    # The sinks' keys stand where sink logits would, as their gradient needs the residual too.
    keep_residual = sparse.keeps_residual(keep_residual, (*inputs[:-2], sinks[0]), keys, extra_keys)
    options = float(keep_prob), value_dim, keep_residual, return_max, backend
    out, lse, key_lse, key_max, _ = _forward(*inputs, *sinks, live, seed, *options)
    return SinkAttentionOutput(out, lse, key_lse, key_max)


def draw_seed(device: torch.device) -> Tensor:
    """A seed that stays on its device, so that each replay of a CUDA graph draws a new one."""
    return torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=device)


def shard_seed(seed: Tensor | None, origin: tuple[int, int, int], device: torch.device) -> Tensor:
    """The seed that gives a shard of a call its part of that call's dropout mask.

    Args:
        seed: The whole call's, or None to draw it.
        origin: The shard's first query, numbered through the batch; the queries of a whole batch
            row; and the shard's first head.
    """
    check_optional(_NAME, "seed", seed)
    seed = draw_seed(device) if seed is None else seed
    if seed.dtype != torch.int32 or seed.shape != (2,):
        raise ValueError(
            f"{_NAME}: seed must be int32 [2], "
            f"got {str(seed.dtype).removeprefix('torch.')} {list(seed.shape)}"
        )
    return torch.cat([seed, *(seed.new_full((1,), word) for word in origin)])


def _check_sinks(q: Tensor, keys: Tensor, values: Tensor, value_dim: int) -> None:
    check_tensor(_NAME, "sink_keys", keys, (3, 4))
    check_tensor(_NAME, "sink_values", values, (3, 4))
    if values.shape[:-1] != keys.shape[:-1] or values.shape[-1] < value_dim:
        wanted = ", ".join(map(str, keys.shape[:-1]))
        raise ValueError(
            f"{_NAME}: sink_values must be [{wanted}, at least {value_dim}], "
            f"got {list(values.shape)}"
        )
    if keys.dim() == 4 and q.dim() == 3:
        runs, queries = keys.shape[0], q.shape[0]
        if queries % runs if runs else queries:
            raise ValueError(
                f"{_NAME}: the batch of sink_keys must divide the {queries} packed queries, "
                f"got {runs}"
            )


def _check_live(q: Tensor, live: Tensor | None) -> None:
    check_optional(_NAME, "live", live)
    if live is None:
        return
    shape = q.shape[-3:-2] if live.dim() == 1 else q.shape[:-2]
    if live.dtype != torch.bool or live.shape != shape:
        raise ValueError(
            f"{_NAME}: live must be bool {list(shape)}, "
            f"got {str(live.dtype).removeprefix('torch.')} {list(live.shape)}"
        )


# Both ops begin with sparse attention's inputs and then these.
_INPUTS = (
    f"{sparse._INPUTS}, Tensor sink_keys, Tensor sink_values, Tensor? live, Tensor? seed, "
    "float keep_prob, SymInt value_dim"
)
_SINK_KEYS = sparse._NUM_TENSORS + 1
_NUM_INPUTS = _SINK_KEYS + 6
_DIFFERENTIABLE = (*sparse._OPERANDS, _SINK_KEYS, _SINK_KEYS + 1)


def _outside_padding(inputs: Sequence[Any]) -> Tensor | None:
    """Which queries have a range that is not empty, or None if a key set has no ranges."""
    key_sets = inputs[2:7], inputs[7:12]
    bounds = [(start, end) for kv, _, _, start, end in key_sets if kv is not None]
    if any(start is None for start, _ in bounds):
        return None
    first, *second = (end > start for start, end in bounds)
    live: Tensor = first | second[0] if second else first
    return live


def _launch_sinks(operator: str, args: Sequence[Any], per_query: Sequence[Any], *rest: Any) -> None:
    """Launches an operator whose fields are those of SinkInputs, ``per_query`` and ``rest``."""
    q, q_rope, *_, scale, keys, values, live, seed, keep_prob, _ = args[:_NUM_INPUTS]
    live = _outside_padding(args) if live is None else live
    live = None if live is None else unit_stride(live.int().expand(q.shape[:-2]))
    queries = [aligned(q), aligned(q_rope), live, *per_query]
    tables = [aligned(keys), aligned(values)]
    if keys.dim() > q.dim():
        runs = len(keys), len(q) // max(len(keys), 1)
        queries = [None if x is None else x.unflatten(0, runs) for x in queries]
    elif keys.dim() < q.dim():
        tables = [None if x is None else x.expand(len(q), *x.shape) for x in tables]
    inputs = *queries[:2], *tables, queries[2], unit_stride(seed), scale, keep_prob
    launch(operator, args[-1], q.device, *inputs, *queries[3:], *rest)


def _allocate(*args: Any) -> tuple[Any, ...]:
    q, values, (keep_residual, return_max, _) = args[0], args[_SINK_KEYS + 1], args[_NUM_INPUTS:]
    out = q.new_empty((*q.shape[:-1], values.shape[-1]))
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
    key_max = empty_like(lse) if return_max else None
    residual = empty_like(out) if keep_residual else None
    return out, lse, torch.empty_like(lse), key_max, residual


@register(
    _NAME,
    f"({_INPUTS}, bool keep_residual, bool return_max, str? backend)"
    " -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)",
    fake=_allocate,
)
def _forward(*args: Any) -> tuple[Tensor, ...]:
    *_, value_dim, _keep_residual, _return_max, backend = args
    results = out, lse, key_lse, key_max, residual = _allocate(*args)
    inputs = sparse._fields(args[:_SINK_KEYS])
    narrow_residual = None if residual is None else residual[..., :value_dim]
    outputs = out[..., :value_dim], key_lse, narrow_residual, key_max
    launch("sparse_attention", backend, out.device, *inputs, *outputs)
    lse.copy_(key_lse)
    further = out.shape[-1] - value_dim
    _launch_sinks("merge_sinks", (*inputs, *args[_SINK_KEYS:]), (out, lse, residual), further)
    return results


def _allocate_gradients(*args: Any) -> tuple[Tensor | None, ...]:
    return tuple(empty_like(args[i]) for i in _DIFFERENTIABLE)


def _allocate_for_sinks(q: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Delta, and the sinks' gradients with a batch dimension wherever the queries have one."""
    batch = q.shape[:1] if q.dim() > keys.dim() else ()
    delta = q.new_empty(q.shape[:-1], dtype=torch.float32)
    return delta, keys.new_empty((*batch, *keys.shape)), values.new_empty((*batch, *values.shape))


@register(
    f"{_NAME}_backward",
    f"({_INPUTS}, Tensor out, Tensor lse, Tensor? residual, Tensor d_out, str? backend)"
    f" -> ({', '.join(['Tensor?'] * len(_DIFFERENTIABLE))})",
    fake=_allocate_gradients,
)
def _backward(*args: Any) -> tuple[Tensor, ...]:
    *_, value_dim, out, lse, residual, d_out, backend = args
    inputs = sparse._fields(args[:_SINK_KEYS])
    q, keys, values = inputs[0], *args[_SINK_KEYS : _SINK_KEYS + 2]
    laid_out: list[Any] = [aligned(out), unit_stride(lse), aligned(residual), aligned(d_out)]
    out, lse, residual, d_out = laid_out
    delta, d_keys, d_values = _allocate_for_sinks(q, keys, values)

    def of_keys(out: Tensor, residual: Tensor | None, delta: Tensor | None) -> tuple[Any, ...]:
        narrow = None if residual is None else residual[..., :value_dim]
        saved = out[..., :value_dim], lse, narrow, d_out[..., :value_dim]
        return sparse.differentiate(inputs, *saved, delta, (False, False), backend)

    if keys.shape[-3] == 0:
        gradients = of_keys(out, residual, None)
    else:
        launch("attention_delta", backend, q.device, out, residual, d_out, delta)
        # With all of delta given, one row of zeros spares a second pass over the output.
        gradients = of_keys(out.new_zeros(out.shape[-1]).expand_as(out), None, delta)
        per_query = lse, delta, d_out, *gradients[:2]
        fields = *inputs, *args[_SINK_KEYS:]
        _launch_sinks("merge_sinks_backward", fields, per_query, d_keys, d_values)
    of_operands = gradients[: len(sparse._OPERANDS)]
    return *of_operands, d_keys.sum_to_size(keys.shape), d_values.sum_to_size(values.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.scale = inputs[:_SINK_KEYS]
    *sinks, ctx.keep_prob, ctx.value_dim, _, _, ctx.backend = inputs[_SINK_KEYS:]
    out, lse, *_, residual = output
    ctx.save_for_backward(*tensors, *sinks, out, lse, residual)
    mark_constant(ctx, *output[1:])


def _gradient(ctx: Any, d_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    results: list[Tensor | None] = [None] * (_NUM_INPUTS + 3)
    if d_out is not None:
        *tensors, keys, values, live, seed, out, lse, residual = ctx.saved_tensors
        inputs = *tensors, ctx.scale, keys, values, live, seed, ctx.keep_prob, ctx.value_dim
        gradients = _backward(*inputs, out, lse, residual, d_out, ctx.backend)
        for i, gradient in zip(_DIFFERENTIABLE, gradients, strict=True):
            results[i] = gradient
    return tuple(results)


register_gradient(_NAME, _gradient, _save)
register_last_derivative(_NAME)


def _flops(shapes: Sequence[Any], per_key_channel: int, per_value_channel: int) -> int:
    pairs, width = sparse._pairs_and_width(tuple(shapes))
    values: Size = shapes[_SINK_KEYS + 1]
    sink_pairs: int = shapes[0][:-1].numel() * values[-3]
    value_channels: int = pairs * shapes[_NUM_INPUTS - 1] + sink_pairs * values[-1]
    return 2 * (per_key_channel * (pairs + sink_pairs) * width + per_value_channel * value_channels)


@register_flop_formula(torch.ops.tercet.sink_attention)
def _forward_flops(*shapes: Any, **_: object) -> int:
    return _flops(shapes, 1, 1)


@register_flop_formula(torch.ops.tercet.sink_attention_backward)
def _backward_flops(*shapes: Any, **_: object) -> int:
    return _flops(shapes, 3, 2)
