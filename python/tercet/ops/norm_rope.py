"""The per-head RMSNorm and partial RoPE on either side of attention."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tercet._backends import launch
from tercet.ops._common import (
    aligned,
    autocast,
    check_optional,
    check_tensor,
    empty_like,
    needs_gradient,
    register,
    register_gradient,
    register_last_derivative,
    unit_stride,
    widened,
)
from tercet.ops._distribute import distributable


@distributable
def norm_rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float | None = None,
    interleaved: bool = True,
    trailing: bool = True,
    inverse: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Normalises each head if given ``eps``, then turns ``R`` of its channels, in fp32::

        n = x * (mean(x ** 2) + eps) ** -0.5 * weight
        a, b = a * cos - b * sin, a * sin + b * cos  # for each pair of n's rotary channels

    The result is a new tensor. The default pairing and end are DeepSeek-V4's.

    Args:
        x: ``[T, H, D]`` or ``[B, T, H, D]``, bf16, fp16 or fp32. One head has ``H`` = 1.
        cos, sin: ``[T, R / 2]``, or for batched input also ``[B, T, R / 2]`` or
            ``[1, T, R / 2]``. They may carry a scale, as YaRN's do, and get no gradient.
        weight: ``[D]``, shared by the heads. It needs ``eps``.
        eps: None skips the norm.
        interleaved: Whether pair ``i`` is rotary channels ``2 i`` and ``2 i + 1``, or else ``i``
            and ``i + R / 2``.
        trailing: Whether the rotary channels are the head's last ``R``, or else its first.
        inverse: Turns the other way.
        backend: Forces ``"sm90"``, ``"cuda"`` or ``"cpu"``.
    """
    check_tensor("norm_rope", "x", x, (3, 4))
    check_optional("norm_rope", "weight", weight)
    tables = _table("cos", cos, x), _table("sin", sin, x)
    weight = None if weight is None else widened(weight)
    return _forward(autocast(x), *tables, weight, eps, interleaved, trailing, inverse, backend)


def _table(name: str, table: Tensor, x: Tensor) -> Tensor:
    check_tensor("norm_rope", name, table, (2, 3))
    if needs_gradient(table):
        raise ValueError(f"norm_rope: {name} must be a constant, got one that requires a gradient")
    shared = x.dim() == 4 and table.dim() == 3 and table.shape[0] == 1
    return widened(table[0] if shared else table)


_INPUTS = (
    "Tensor x, Tensor cos, Tensor sin, Tensor? weight, float? eps, bool interleaved, "
    "bool trailing, bool inverse"
)


def _fields(args: Sequence[Any]) -> tuple[Any, ...]:
    """The C++ struct NormRopeInputs, from the arguments that both ops begin with."""
    x, cos, sin, weight, eps, *flags = args[:8]
    tensors = aligned(x), unit_stride(cos), unit_stride(sin), aligned(weight)
    return *tensors, eps is not None, eps or 0.0, *flags


def _allocate(x: Tensor, *_: object) -> Tensor:
    return empty_like(x)


@register("norm_rope", f"({_INPUTS}, str? backend) -> Tensor", fake=_allocate)
def _forward(*args: Any) -> Tensor:
    out = _allocate(*args)
    launch("norm_rope", args[-1], out.device, *_fields(args), out)
    return out


def _allocate_gradients(*args: Any) -> tuple[Tensor, Tensor | None]:
    x, _, _, weight, *_ = args
    return empty_like(x), empty_like(weight)


@register(
    "norm_rope_backward",
    f"({_INPUTS}, Tensor d_out, str? backend) -> (Tensor, Tensor?)",
    fake=_allocate_gradients,
)
def _backward(*args: Any) -> tuple[Tensor, Tensor | None]:
    x, cos, sin, weight, eps, *flags, d_out, backend = args
    d_x, d_weight = _allocate_gradients(*args)
    d_out = aligned(d_out)
    inputs = _fields((d_out if eps is None else x, cos, sin, weight, eps, *flags))
    launch("norm_rope_backward", backend, d_x.device, *inputs, d_out, d_x, d_weight)
    return d_x, d_weight


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, cos, sin, weight, eps, *flags, ctx.backend = inputs
    ctx.options = eps, *flags
    ctx.save_for_backward(None if eps is None else x, cos, sin, weight)


def _gradient(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    x, cos, sin, weight = ctx.saved_tensors
    x = d_out if x is None else x  # without the norm, only its shape is needed
    d_x, d_weight = _backward(x, cos, sin, weight, *ctx.options, d_out, ctx.backend)
    return d_x, None, None, d_weight, *[None] * 5


register_gradient("norm_rope", _gradient, _save)
register_last_derivative("norm_rope")
