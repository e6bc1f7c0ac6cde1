"""FP8 with a scale for each vector."""

import torch
from torch import Tensor


@torch.no_grad()
def quantize_fp8(x: Tensor, *, power_of_two: bool = False) -> tuple[Tensor, Tensor]:
    """Defines :func:`tercet.quantize_fp8`, whose arithmetic is fp32."""
    x = x.float()
    largest = x.abs().amax(dim=-1)
    scales = largest.clamp(min=1e-4) * (1 / 448)
    if power_of_two:
        fraction, _ = scales.frexp()
        scales = scales.where(fraction == 0.5, scales / fraction)
    scales = scales.where(largest.isfinite(), torch.nan)
    return (x / scales[..., None]).to(torch.float8_e4m3fn), scales
