"""Manifold-constrained hyper-connections."""

from typing import Any

import torch
from torch import Tensor

from tercet.ops.mhc import MhcPreOutput
from tercet.reference._slots import wide


def mhc_pre(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    *,
    pre_mix: Tensor | None = None,
    iterations: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
    clamp: tuple[float, float] | None = None,
    variant: str = "deepseek",
) -> MhcPreOutput:
    n = x.shape[-2]
    parts = [n, n, n * n]
    m = _normalized_projection(x, phi, norm_eps, variant == "megatron").split(parts, dim=-1)
    z_pre, z_post, z_res = (alpha[k] * m[k] + bias.split(parts)[k] for k in range(3))
    logits = z_res.unflatten(-1, (n, n))
    if clamp is not None:
        logits = logits.clamp(*clamp)
    h_pre = z_pre.sigmoid() + eps
    h_in = _collapse(x, h_pre if pre_mix is None else pre_mix)
    return MhcPreOutput(x, h_in, 2 * z_post.sigmoid(), _sinkhorn(logits, iterations, eps), h_pre)


def mhc_post(x: Tensor, h_out: Tensor, h_post: Tensor, h_res: Tensor | None) -> Tensor:
    streams = wide(x)
    with torch.autocast(x.device.type, enabled=False):
        mixed = streams if h_res is None else h_res.to(streams.dtype).mT @ streams
    return (mixed + h_post[..., None] * wide(h_out)[..., None, :]).to(x.dtype)


def mhc_post_pre(
    x: Tensor,
    h_out: Tensor,
    h_post: Tensor,
    h_res: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    **options: Any,
) -> MhcPreOutput:
    return mhc_pre(mhc_post(x, h_out, h_post, h_res), phi, alpha, bias, **options)


def mhc_head(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    *,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> Tensor:
    z = alpha * _normalized_projection(x, phi, norm_eps, megatron=False) + bias
    return _collapse(x, z.sigmoid() + eps)


def _normalized_projection(x: Tensor, phi: Tensor, norm_eps: float, megatron: bool) -> Tensor:
    u = wide(x).flatten(-2)
    if megatron:
        r: Tensor = 1 / (u.norm(dim=-1, keepdim=True) * u.shape[-1] ** -0.5 + norm_eps)
    else:
        r = (u.square().mean(dim=-1, keepdim=True) + norm_eps).rsqrt()
    with torch.autocast(x.device.type, enabled=False):
        return torch.nn.functional.linear(u, phi.to(u.dtype)) * r


def _collapse(x: Tensor, weights: Tensor) -> Tensor:
    return (weights[..., None] * wide(x)).sum(dim=-2).to(x.dtype)


def _sinkhorn(logits: Tensor, iterations: int, eps: float) -> Tensor:
    matrix = logits.softmax(dim=-1) + eps
    for step in range(1, 2 * iterations):
        matrix = matrix / (matrix.sum(dim=-2 if step % 2 else -1, keepdim=True) + eps)
    return matrix
