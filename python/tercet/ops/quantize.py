"""Rounds vectors to FP8, each with a scale of its own."""

import torch
from torch import Tensor

from tercet._backends import launch
from tercet.ops._common import aligned, check_tensor, register, register_gradient
from tercet.ops._distribute import distributable


@distributable
def quantize_fp8(
    x: Tensor, *, power_of_two: bool = False, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Rounds each vector along the last dimension to FP8, as :func:`index_topk` takes it::

        scale  = max(max |x|, 1e-4) / 448
        values = x / scale, rounded to nearest even

    A vector that is not finite gets NaN for both. Neither result is differentiable.

    Args:
        x: ``[..., D]`` with 2 to 4 dimensions, bf16, fp16 or fp32.
        power_of_two: Whether to round each scale up to one, as DeepSeek-V3.2 does.
        backend: Forces ``"sm90"``, ``"cuda"`` or ``"cpu"``.

    Returns:
        ``float8_e4m3fn`` values shaped like ``x``, and fp32 scales ``[...]``.
    """
    check_tensor("quantize_fp8", "x", x)
    floating = x.dtype in (torch.bfloat16, torch.float16, torch.float32)
    if not floating or not 2 <= x.dim() <= 4 or x.shape[-1] == 0:
        raise ValueError(
            "quantize_fp8: x must be bfloat16, float16 or float32, with 2 to 4 dimensions and a "
            f"width of at least 1, got {str(x.dtype).removeprefix('torch.')} {list(x.shape)}"
        )
    return _quantize(x, power_of_two, backend)


def _allocate(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    values = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    return values, x.new_empty(x.shape[:-1], dtype=torch.float32)


@register("quantize_fp8", fake=_allocate)
def _quantize(x: Tensor, power_of_two: bool, backend: str | None) -> tuple[Tensor, Tensor]:
    values, scales = _allocate(x)
    fields = aligned(x), values, scales
    if x.dim() < 4:  # the rows of keys are tokens, not heads
        fields = aligned(x.unsqueeze(-2)), values.unsqueeze(-2), scales.unsqueeze(-1)
    if x.numel():
        launch("quantize_fp8", backend, x.device, fields[0], power_of_two, *fields[1:])
    return values, scales


register_gradient("quantize_fp8", None)
