"""The short depthwise causal convolution that precedes linear attention."""

from collections.abc import Sequence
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
from tercet.ops._distribute import distributable
from tercet.ops.key_ranges import as_offsets


@distributable
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    offsets: Tensor | Sequence[int] | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Mixes each channel over the latest ``W`` tokens of its document::

        out[t] = activation(bias + sum_i weight[:, i] * x[t - W + 1 + i])

    Args:
        x: ``[T, C]`` or ``[B, T, C]``, bf16, fp16 or fp32.
        weight: ``[C, W]``, with ``W`` from 1 to 16. The GPU kernels are tuned for 4.
        bias: ``[C]``.
        activation: None or ``"silu"``.
        offsets: Cumulative lengths with a leading zero, which cut one row into ``N`` documents.
            Later tokens are not read, and get zero output and gradient. Without offsets, each
            batch row is a document.
        initial_state: ``[N, W - 1, C]``, in the type of ``x``: the tokens before each document,
            oldest first. Zero by default.
        output_final_state: Whether to return each document's last ``W - 1`` tokens, from which a
            later call continues.
        backend: Forces ``"sm90"``, ``"cuda"`` or ``"cpu"``.

    Returns:
        ``out``, shaped as ``x``, and the final state or None. Both are differentiable.
    """
    check_tensor("causal_conv", "x", x, (2, 3))
    check_tensor("causal_conv", "weight", weight)
    check_optional("causal_conv", "bias", bias)
    check_optional("causal_conv", "initial_state", initial_state)
    if weight.dim() != 2 or weight.shape[1] == 0:
        raise ValueError(f"causal_conv: weight must be [channels, width], got {list(weight.shape)}")
    if activation not in (None, "silu"):
        raise ValueError(f"causal_conv: activation must be None or 'silu', got {activation!r}")
    parameters = widened(weight), None if bias is None else widened(bias)
    if offsets is not None:
        offsets = as_offsets("causal_conv", "offsets", offsets, x.device)
    documents = offsets, autocast(initial_state)
    silu = activation == "silu"
    return _forward(autocast(x), *parameters, *documents, silu, output_final_state, backend)


# Both ops begin with the fields of the C++ struct CausalConvInputs.
_INPUTS = "Tensor x, Tensor weight, Tensor? bias, Tensor? offsets, Tensor? initial_state, bool silu"
_DIFFERENTIABLE = (0, 1, 2, 4)


def _fields(args: Sequence[Any]) -> tuple[Any, ...]:
    x, weight, bias, offsets, initial_state, silu = args[:6]
    parameters = aligned(weight), unit_stride(bias)
    return aligned(x), *parameters, unit_stride(offsets), aligned(initial_state), silu


def _allocate(*args: Any) -> tuple[Tensor, Tensor | None]:
    x, weight, _, offsets, _, _, output_final_state, _ = args
    if not output_final_state:
        return empty_like(x), None
    rows = x.shape[0] if x.dim() == 3 else 1
    documents = rows if offsets is None else offsets.shape[0] - 1
    return empty_like(x), x.new_empty(documents, weight.shape[1] - 1, x.shape[-1])


@register(
    "causal_conv",
    f"({_INPUTS}, bool output_final_state, str? backend) -> (Tensor, Tensor?)",
    fake=_allocate,
)
def _forward(*args: Any) -> tuple[Tensor, Tensor | None]:
    results = _allocate(*args)
    launch("causal_conv", args[-1], args[0].device, *_fields(args), *results)
    return results


def _allocate_gradients(*args: Any) -> tuple[Tensor | None, ...]:
    return tuple([empty_like(args[i]) for i in _DIFFERENTIABLE])


@register(
    "causal_conv_backward",
    f"({_INPUTS}, Tensor d_out, Tensor? d_final_state, str? backend)"
    " -> (Tensor, Tensor, Tensor?, Tensor?)",
    fake=_allocate_gradients,
)
def _backward(*args: Any) -> tuple[Tensor | None, ...]:
    *_, d_out, d_state, backend = args
    gradients = _allocate_gradients(*args)
    fields = *_fields(args), aligned(d_out), aligned(d_state), *gradients
    launch("causal_conv_backward", backend, d_out.device, *fields)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], _output: object) -> None:
    *tensors, ctx.silu, _, ctx.backend = inputs
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _gradient(ctx: Any, d_out: Tensor | None, d_state: Tensor | None) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    if d_out is None:
        d_out = torch.zeros_like(tensors[0])
    d_x, d_weight, d_bias, d_initial = _backward(*tensors, ctx.silu, d_out, d_state, ctx.backend)
    return d_x, d_weight, d_bias, None, d_initial, None, None, None


register_gradient("causal_conv", _gradient, _save)
register_last_derivative("causal_conv")


@register_flop_formula(torch.ops.tercet.causal_conv)
def _forward_flops(x: Size, weight: Size, *_: object, **__: object) -> int:
    return 2 * x.numel() * weight[1]


@register_flop_formula(torch.ops.tercet.causal_conv_backward)
def _backward_flops(x: Size, weight: Size, *_: object, **__: object) -> int:
    return 4 * x.numel() * weight[1]
