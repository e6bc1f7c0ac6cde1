"""The gated RMSNorm that follows linear attention."""

from typing import Any

from torch import Tensor

from tercet._backends import launch
from tercet.ops._common import (
    aligned,
    autocast,
    check_tensor,
    empty_like,
    register,
    register_gradient,
    register_last_derivative,
    unit_stride,
    widened,
)
from tercet.ops._distribute import distributable


@distributable
def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-5,
    activation: str = "sigmoid",
    backend: str | None = None,
) -> Tensor:
    """Normalises each head and then gates it, in fp32::

        out = x * (mean(x ** 2) + eps) ** -0.5 * weight * activation(gate)

    Args:
        x, gate: ``[T, H, D]`` or ``[B, T, H, D]``, both bf16, fp16 or fp32.
        weight: ``[D]``, shared by the heads.
        activation: ``"sigmoid"``, as in Kimi Delta Attention, or ``"silu"``.
        backend: Forces ``"sm90"``, ``"cuda"`` or ``"cpu"``.
    """
    check_tensor("gated_rms_norm", "x", x, (3, 4))
    check_tensor("gated_rms_norm", "gate", gate)
    check_tensor("gated_rms_norm", "weight", weight)
    if activation not in ("sigmoid", "silu"):
        raise ValueError(
            f"gated_rms_norm: activation must be 'sigmoid' or 'silu', got {activation!r}"
        )
    silu = activation == "silu"
    return _forward(autocast(x), autocast(gate), widened(weight), eps, silu, backend)


def _allocate(x: Tensor, *_: object) -> Tensor:
    return empty_like(x)


@register("gated_rms_norm", fake=_allocate)
def _forward(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool, backend: str | None
) -> Tensor:
    out = _allocate(x)
    inputs = aligned(x), aligned(gate), unit_stride(weight), eps, silu
    launch("gated_rms_norm", backend, x.device, *inputs, out)
    return out


def _allocate_gradients(
    x: Tensor, gate: Tensor, weight: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return empty_like(x), empty_like(gate), empty_like(weight)


@register("gated_rms_norm_backward", fake=_allocate_gradients)
def _backward(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float,
    silu: bool,
    d_out: Tensor,
    backend: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = _allocate_gradients(x, gate, weight)
    inputs = aligned(x), aligned(gate), unit_stride(weight), eps, silu
    launch("gated_rms_norm_backward", backend, x.device, *inputs, aligned(d_out), *gradients)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.eps, ctx.silu, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _gradient(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    x, gate, weight = ctx.saved_tensors
    return *_backward(x, gate, weight, ctx.eps, ctx.silu, d_out, ctx.backend), None, None, None


register_gradient("gated_rms_norm", _gradient, _save)
register_last_derivative("gated_rms_norm")
