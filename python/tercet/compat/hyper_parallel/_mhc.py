"""hyper-parallel's mHC functions. ``*`` stands for the token dimensions, ``[T]`` or ``[B, S]``."""

import torch
from torch import Tensor

from tercet.compat.hyper_parallel._function import DFunction
from tercet.ops import mhc_post_op, mhc_pre_op
from tercet.ops._common import check_tensor, widened
from tercet.ops._distribute import distributable
from tercet.ops.mhc import checked_settings, mhc_post, pre_inputs

_Gradients = tuple[Tensor, Tensor, Tensor, Tensor]


@distributable
def npu_mhc_pre_sinkhorn(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    hc_mult: int = 4,
    num_iters: int = 20,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    out_flag: bool = True,
) -> tuple[Tensor, ...]:
    """:func:`tercet.mhc_pre`, with eight results. Only the first three are differentiable.

    Returns:
        ``h_in`` ``[*, C]``, ``h_post`` ``[*, n]`` and ``h_res`` ``[*, n * n]``. Then, or empty
        without ``out_flag``: ``h_pre`` ``[*, n]``, ``hc_before_norm`` ``[*, M]``, ``inv_rms``
        ``[*, 1]``, and Sinkhorn's ``sum_out`` ``[2 I, *, n]`` and ``norm_out`` ``[2 I, *, n, n]``.
    """
    options = hc_mult, num_iters, hc_eps, norm_eps, out_flag
    return _pre("npu_mhc_pre_sinkhorn", x, (phi, alpha, bias), *options, None)[:8]


@distributable
def npu_mhc_pre_clamp_sinkhorn(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    hc_mult: int = 4,
    num_iters: int = 20,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    out_flag: bool = True,
    clamp_min: float = 0.0,
    clamp_max: float = 0.0,
) -> tuple[Tensor, ...]:
    """:func:`npu_mhc_pre_sinkhorn` with bounds on Sinkhorn's logits. Two zeros mean no bounds.

    A ninth result has the logits before the clamp, expanded to ``[2 I, *, n, n]``.
    """
    operator = "npu_mhc_pre_clamp_sinkhorn"
    options = hc_mult, num_iters, hc_eps, norm_eps, out_flag
    return _pre(operator, x, (phi, alpha, bias), *options, _clamp(operator, clamp_min, clamp_max))


@distributable
def npu_mhc_post(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor) -> Tensor:
    """:func:`tercet.mhc_post`. ``h_res`` is ``[*, n, n]``, ``[*, n * n]`` or None."""
    check_tensor("npu_mhc_post", "x", x, (3, 4))
    return mhc_post(x, h_out, h_post, _square(h_res, x))


@distributable
def npu_mhc_pre_sinkhorn_backward(
    grad_h_in: Tensor,
    grad_h_post: Tensor,
    grad_h_res: Tensor,
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    h_pre: Tensor,
    hc_before_norm: Tensor,
    inv_rms: Tensor,
    sum_out: Tensor,
    norm_out: Tensor,
    hc_eps: float = 1e-6,
) -> _Gradients:
    """The gradients of ``x``, ``phi``, ``alpha`` and ``bias``, with no graph.

    The weights are derived again from ``hc_before_norm`` and ``inv_rms``. ``sum_out`` only gives
    the number of rounds, and ``h_pre`` and ``norm_out`` are not read.
    """
    given, saved = (grad_h_in, grad_h_post, grad_h_res), (hc_before_norm, inv_rms, sum_out)
    operator = "npu_mhc_pre_sinkhorn_backward"
    return _pre_backward(operator, given, x, (phi, alpha, bias), saved, hc_eps, None)


@distributable
def npu_mhc_pre_clamp_sinkhorn_backward(
    grad_h_in: Tensor,
    grad_h_post: Tensor,
    grad_h_res: Tensor,
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    h_pre: Tensor,
    hc_before_norm: Tensor,
    inv_rms: Tensor,
    sum_out: Tensor,
    norm_out: Tensor,
    h_res_logits: Tensor,
    hc_eps: float = 1e-6,
    clamp_min: float = 0.0,
    clamp_max: float = 0.0,
) -> _Gradients:
    """As :func:`npu_mhc_pre_sinkhorn_backward`. ``h_res_logits`` is not read either."""
    given, saved = (grad_h_in, grad_h_post, grad_h_res), (hc_before_norm, inv_rms, sum_out)
    operator = "npu_mhc_pre_clamp_sinkhorn_backward"
    clamp = _clamp(operator, clamp_min, clamp_max)
    return _pre_backward(operator, given, x, (phi, alpha, bias), saved, hc_eps, clamp)


@torch.no_grad()
@distributable
def npu_mhc_post_backward(
    grad_y: Tensor, x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """The gradients of ``x``, ``h_res``, ``h_out`` and ``h_post``, with no graph."""
    check_tensor("npu_mhc_post_backward", "x", x, (3, 4))
    for name, tensor in (("grad_y", grad_y), ("h_out", h_out), ("h_post", h_post)):
        check_tensor("npu_mhc_post_backward", name, tensor)
    d_x, d_h_out, d_h_post, d_h_res = mhc_post_op.backward(
        x, h_out, widened(h_post), _square(h_res, x), grad_y, None
    )
    as_given = None if h_res is None else d_h_res.view(h_res.shape).to(h_res.dtype)
    return d_x, as_given, d_h_out, d_h_post.to(h_post.dtype)


class NpuMhcPreSinkhornDFunction(DFunction, function=npu_mhc_pre_sinkhorn):
    """``apply`` is :func:`npu_mhc_pre_sinkhorn`."""


class NpuMhcPreClampSinkhornDFunction(DFunction, function=npu_mhc_pre_clamp_sinkhorn):
    """``apply`` is :func:`npu_mhc_pre_clamp_sinkhorn`."""


class NpuMhcPostDFunction(DFunction, function=npu_mhc_post):
    """``apply`` is :func:`npu_mhc_post`."""


def _clamp(operator: str, low: float, high: float) -> tuple[float, float] | None:
    if not low <= high:
        raise ValueError(f"{operator}: clamp_min must be at most clamp_max, {high}, got {low}")
    return None if low == high == 0 else (low, high)


def _square(matrix: Tensor | None, x: Tensor) -> Tensor | None:
    """A flat matrix as ``[*, n, n]``, in fp32. Anything else passes, for the operator to judge."""
    if not isinstance(matrix, Tensor):
        return matrix
    n = x.shape[-2]
    flat = matrix.shape == (*x.shape[:-2], n * n)
    return widened(matrix.unflatten(-1, (n, n)) if flat else matrix)


def _pre(
    operator: str,
    x: Tensor,
    parameters: tuple[Tensor, Tensor, Tensor],
    hc_mult: int,
    num_iters: int,
    hc_eps: float,
    norm_eps: float,
    out_flag: bool,
    clamp: tuple[float, float] | None,
) -> tuple[Tensor, ...]:
    inputs = pre_inputs(operator, x, None, None, *parameters)
    *tokens, n, _ = x.shape
    if hc_mult != n:
        raise ValueError(f"{operator}: hc_mult must be the streams of x, {n}, got {hc_mult}")
    if num_iters < 1:
        raise ValueError(f"{operator}: num_iters must be at least 1, got {num_iters}")
    settings = checked_settings(operator, num_iters, hc_eps, norm_eps, clamp, "deepseek")
    results = mhc_pre_op.forward(*inputs, *settings, bool(out_flag), None)
    _, h_in, h_post, h_res, h_pre, projection, inv_rms, trace = results
    differentiable = h_in, h_post, h_res.flatten(-2)
    if not out_flag:
        return *differentiable, *(h_pre.new_empty(0) for _ in range(6))
    logits, sums, matrices = mhc_pre_op.split_trace(trace, x, num_iters)
    sums, matrices = sums.unflatten(1, tokens), matrices.unflatten(1, tokens)
    logits = logits.unflatten(0, tokens).expand(matrices.shape)
    return *differentiable, h_pre.detach(), projection, inv_rms, sums, matrices, logits


@torch.no_grad()
def _pre_backward(
    operator: str,
    given: tuple[Tensor, Tensor, Tensor],
    x: Tensor,
    parameters: tuple[Tensor, Tensor, Tensor],
    saved: tuple[Tensor, Tensor, Tensor],
    hc_eps: float,
    clamp: tuple[float, float] | None,
) -> _Gradients:
    inputs = pre_inputs(operator, x, None, None, *parameters)
    names = "grad_h_in", "grad_h_post", "grad_h_res", "hc_before_norm", "inv_rms", "sum_out"
    for name, tensor in zip(names, (*given, *saved), strict=True):
        check_tensor(operator, name, tensor)
    (d_h_in, d_h_post, d_h_res), (projection, inv_rms, sum_out) = given, saved
    if sum_out.shape[1:] != x.shape[:-1] or len(sum_out) < 2 or len(sum_out) % 2:
        raise ValueError(
            f"{operator}: sum_out must be [2 * num_iters, {str(list(x.shape[:-1]))[1:]}, from a "
            f"forward with out_flag, got {list(sum_out.shape)}"
        )
    # norm_eps is already in inv_rms.
    settings = checked_settings(operator, len(sum_out) // 2, hc_eps, 0.0, clamp, "deepseek")
    upstream = None, d_h_in, widened(d_h_post), _square(d_h_res, x), None
    d_x, *_, d_phi, d_alpha, d_bias = mhc_pre_op.backward(
        *inputs, *settings, None, projection, inv_rms, *upstream, None
    )
    phi, alpha, bias = parameters
    return d_x.to(x.dtype), d_phi.to(phi.dtype), d_alpha.to(alpha.dtype), d_bias.to(bias.dtype)
