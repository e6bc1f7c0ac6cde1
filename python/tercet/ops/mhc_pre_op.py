"""The one registered op behind ``mhc_pre``, ``mhc_post_pre`` and ``mhc_head``."""

from typing import Any, NamedTuple

import torch
from torch import Size, Tensor
from torch.utils.flop_counter import register_flop_formula

from tercet._backends import launch
from tercet.ops._common import (
    aligned,
    empty_like,
    mark_constant,
    register,
    register_gradient,
    register_last_derivative,
    with_gradient,
)
from tercet.ops._shortcut import Shortcut
from tercet.ops.mhc_post_op import dense, post_fields, post_flops, token_rows


class Settings(NamedTuple):
    head: bool
    iterations: int
    eps: float
    norm_eps: float
    clamp_min: float
    clamp_max: float
    megatron: bool


# Both ops begin with the fields of the C++ struct MhcPreInputs: x, these tensors, and the settings.
_AFTER_X = (
    "Tensor? h_out, Tensor? h_post, Tensor? h_res, Tensor? pre_mix, "
    "Tensor phi, Tensor alpha, Tensor bias, bool head, int iterations, float eps, float norm_eps, "
    "float clamp_min, float clamp_max, bool megatron"
)
_NUM_TENSORS = 8
_H_OUT, _PHI, _HEAD, _ITERATIONS = 1, 5, 8, 9

# After the streams: h_in, h_post, h_res, h_pre, the projection, the inverse RMS and the trace.
_RESULTS = "Tensor, Tensor?, Tensor?, Tensor, Tensor, Tensor, Tensor?"


def _name(args: tuple[Any, ...]) -> str:
    if args[_HEAD]:
        return "mhc_head"
    return "mhc_pre" if args[_H_OUT] is None else "mhc_post_pre"


def _fields(inputs: list[Any]) -> tuple[Any, ...]:
    pre_mix, phi, alpha, bias = map(dense, inputs[4:_NUM_TENSORS])
    return *post_fields(*inputs[:4]), pre_mix, aligned(phi), alpha, bias, *inputs[_NUM_TENSORS:]


def split_trace(trace: Tensor, x: Tensor, iterations: int) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of the C++ struct MhcTrace, which share one buffer."""
    tokens, n, steps = x.shape[:-2].numel(), x.shape[-2], 2 * max(iterations, 0)
    cells = tokens * n * n
    logits, matrices, sums = trace.split([cells, steps * cells, steps * tokens * n])
    return (
        logits.view(tokens, n, n),
        sums.view(steps, tokens, n),
        matrices.view(steps, tokens, n, n),
    )


def _allocate(*args: Any) -> tuple[Any, ...]:
    x, head, traced = args[0], args[_HEAD], args[-2]
    *tokens, n, width = x.shape
    steps = 2 * max(args[_ITERATIONS], 0)
    floats = x.new_empty(*tokens, n, dtype=torch.float32)  # h_pre, and the others' model
    return (
        None if args[_H_OUT] is None else empty_like(x),
        x.new_empty(*tokens, width),
        None if head else torch.empty_like(floats),
        None if head else floats.new_empty(*tokens, n, n),
        floats,
        floats.new_empty(*tokens, n if head else n * (n + 2)),
        floats.new_empty(*tokens, 1),
        floats.new_empty(floats.numel() * (n + steps * (n + 1))) if traced else None,
    )


@register(
    "mhc_pre",
    f"(Tensor x, {_AFTER_X}, bool traced, str? backend) -> (Tensor?, {_RESULTS})",
    fake=_allocate,
)
def forward(*args: Any) -> tuple[Tensor, ...]:
    *inputs, traced, backend = args
    results = _allocate(*args)
    trace = split_trace(results[-1], args[0], args[_ITERATIONS]) if traced else (None,) * 3
    launch(_name(args), backend, args[0].device, *_fields(inputs), *results[:-1], *trace)
    return results


def _allocate_gradients(*args: Any) -> tuple[Tensor | None, ...]:
    return tuple(map(empty_like, args[:_NUM_TENSORS]))


@register(
    "mhc_pre_backward",
    f"(Tensor x, {_AFTER_X}, Tensor? streams, Tensor projection, Tensor inv_rms, "
    "Tensor? d_streams, Tensor d_h_in, Tensor? d_h_post, Tensor? d_h_res, Tensor? d_h_pre, "
    f"str? backend) -> ({', '.join(['Tensor?'] * _NUM_TENSORS)})",
    fake=_allocate_gradients,
)
def backward(*args: Any) -> tuple[Any, ...]:
    *inputs, streams, projection, inv_rms, d_streams, d_h_in, d_post, d_res, d_pre, backend = args
    x = args[0]
    gradients = _allocate_gradients(*args)
    saved = token_rows(streams, x), dense(projection), dense(inv_rms)
    given = token_rows(d_streams, x), token_rows(d_h_in, x), *map(dense, (d_post, d_res, d_pre))
    fields = *_fields(inputs), *saved, *given, *gradients
    launch(f"{_name(args)}_backward", backend, x.device, *fields)
    return gradients


_FOR_SETTINGS = (None,) * (len(Settings._fields) + 2)  # and for `traced` and the backend


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.settings, ctx.backend = inputs[_NUM_TENSORS:-2], inputs[-1]
    streams, *_, projection, inv_rms, trace = output
    merges = inputs[_H_OUT] is not None
    ctx.save_for_backward(*inputs[:_NUM_TENSORS], streams if merges else None, projection, inv_rms)
    mark_constant(ctx, projection, inv_rms, trace)


def _gradient(
    ctx: Any, d_streams: Tensor | None, d_h_in: Tensor | None, *d_weights: Tensor | None
) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if d_h_in is None:
        x = saved[0]
        d_h_in = x.new_zeros((*x.shape[:-2], x.shape[-1]))
    inputs = saved[:_NUM_TENSORS] + ctx.settings + saved[_NUM_TENSORS:]
    return backward(*inputs, d_streams, d_h_in, *d_weights[:3], ctx.backend) + _FOR_SETTINGS


register_gradient("mhc_pre", _gradient, _save)
register_last_derivative("mhc_pre")


def _with_view(*args: Any) -> tuple[Tensor, ...]:
    """The op with a view of x for its streams, whose gradient the op's backward then adds."""
    return args[0].view_as(args[0]), *forward(*args)[1:]


# A kernel's results may not alias its inputs, so the view comes from a composite op. Dynamo takes
# that whole, and need not trace the function.
_COMPOSITES = torch.library.Library("tercet", "FRAGMENT")
_COMPOSITES.define(
    f"mhc_pre_through(Tensor(a) x, {_AFTER_X}, bool traced, str? backend)"
    f" -> (Tensor(a), {_RESULTS})",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_shortcut = Shortcut(torch.ops.tercet.mhc_pre_through.default, _with_view)
_COMPOSITES.impl(
    "mhc_pre_through",
    with_gradient("mhc_pre_through", _shortcut, _shortcut.kernel, _gradient, _save),
    "CompositeImplicitAutograd",
)
_through = _shortcut.function(otherwise=_shortcut.op)


def handing_through(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Like :func:`forward` without a previous branch, but with x for its streams."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x, *forward(x, *args)[1:]
    results: tuple[Tensor, ...] = _through(x, *args)
    return results


def _flops(shapes: tuple[Any, ...]) -> int:
    """The projection and the collapse, and the merging of a previous branch."""
    x: Size = shapes[0]
    rows: int = shapes[_PHI][0]
    return 2 * x.numel() * (rows + 1) + (post_flops(x) if shapes[_H_OUT] else 0)


@register_flop_formula(torch.ops.tercet.mhc_pre)
def _forward_flops(*shapes: Any, **_: Any) -> int:
    return _flops(shapes)


@register_flop_formula(torch.ops.tercet.mhc_pre_backward)
def _backward_flops(*shapes: Any, **_: Any) -> int:
    return 2 * _flops(shapes)
