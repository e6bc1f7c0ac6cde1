"""The registered op behind ``mhc_post``, and mHC's tensors as the C++ API takes them."""

from typing import Any

import torch
from torch import Size, Tensor
from torch.utils.flop_counter import register_flop_formula

from tercet._backends import launch
from tercet.ops._common import (
    aligned,
    empty_like,
    register,
    register_gradient,
    register_last_derivative,
)


def token_rows(tensor: Tensor | None, x: Tensor) -> Tensor | None:
    """Streams or vectors, copied unless one stride steps through the tokens of the whole batch."""
    tensor = aligned(tensor)
    if tensor is None or tensor.is_contiguous() or x.dim() == 3:
        return tensor
    evenly_spaced = tensor.dim() > 2 and tensor.stride(0) == tensor.shape[1] * tensor.stride(1)
    return tensor if evenly_spaced else tensor.contiguous()


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def post_fields(
    x: Tensor, h_out: Tensor | None, h_post: Tensor | None, h_res: Tensor | None
) -> tuple[Tensor | None, ...]:
    return token_rows(x, x), token_rows(h_out, x), aligned(dense(h_post)), aligned(dense(h_res))


def _allocate(x: Tensor, *_: Any) -> Tensor:
    return empty_like(x)


@register("mhc_post", fake=_allocate)
def forward(
    x: Tensor, h_out: Tensor, h_post: Tensor, h_res: Tensor | None, backend: str | None
) -> Tensor:
    y = _allocate(x)
    launch("mhc_post", backend, x.device, *post_fields(x, h_out, h_post, h_res), y)
    return y


def _allocate_gradients(*args: Any) -> tuple[Tensor | None, ...]:
    return tuple(map(empty_like, args[:4]))


@register(
    "mhc_post_backward",
    "(Tensor x, Tensor h_out, Tensor h_post, Tensor? h_res, Tensor d_y, str? backend)"
    " -> (Tensor, Tensor, Tensor, Tensor?)",
    fake=_allocate_gradients,
)
def backward(*args: Any) -> tuple[Any, ...]:
    *inputs, d_y, backend = args
    gradients = _allocate_gradients(*args)
    fields = *post_fields(*inputs), token_rows(d_y, inputs[0]), *gradients
    launch("mhc_post_backward", backend, inputs[0].device, *fields)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], _output: Tensor) -> None:
    *tensors, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _gradient(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
    return *backward(*ctx.saved_tensors, d_y, ctx.backend), None


register_gradient("mhc_post", _gradient, _save)
register_last_derivative("mhc_post")


def post_flops(x: Size) -> int:
    return 2 * x.numel() * (x[-2] + 1)


@register_flop_formula(torch.ops.tercet.mhc_post)
def _forward_flops(x: Size, *_: Any, **__: Any) -> int:
    return post_flops(x)


@register_flop_formula(torch.ops.tercet.mhc_post_backward)
def _backward_flops(x: Size, *_: Any, **__: Any) -> int:
    return 2 * post_flops(x)
