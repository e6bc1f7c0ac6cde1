"""Manifold-constrained hyper-connections: a residual of several streams."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from tercet.ops import mhc_post_op, mhc_pre_op
from tercet.ops._common import autocast, check_optional, check_tensor, widened
from tercet.ops._distribute import distributable
from tercet.ops.mhc_pre_op import Settings

_VARIANTS = ("deepseek", "megatron")


class MhcPreOutput(NamedTuple):
    """What :func:`mhc_pre` and :func:`mhc_post_pre` give a branch. All five are differentiable.

    Attributes:
        streams: ``[T, n, C]``: what the rest was derived from, and what post should take.
        h_in: ``[T, C]``: the branch's input.
        h_post: fp32 ``[T, n]``.
        h_res: fp32 ``[T, n, n]``, from stream i to stream j.
        h_pre: fp32 ``[T, n]``.
    """

    streams: Tensor
    h_in: Tensor
    h_post: Tensor
    h_res: Tensor
    h_pre: Tensor


@distributable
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
    backend: str | None = None,
) -> MhcPreOutput:
    """Derives three sets of weights from each token's streams, and collapses the streams::

        z      = alpha * (phi @ x.flatten()) / sqrt(mean(x ** 2) + norm_eps) + bias
        h_pre  = sigmoid(z_pre) + eps
        h_post = 2 * sigmoid(z_post)
        h_res  = sinkhorn(z_res)
        h_in   = sum_i h_pre[i] * x[i]

    Give :func:`mhc_post` the returned ``streams``, a view of ``x``: the backward then adds both
    gradients of ``x`` in one pass.

    Args:
        x: ``[T, n, C]``, bf16, fp16 or fp32. Batched input puts ``B`` before every ``T``.
        phi: ``[n * n + 2 * n, n * C]``. Its rows are pre (n), post (n) and res (n * n, by rows).
        alpha: ``[3]``, a factor for each of those parts.
        bias: ``[n * n + 2 * n]``.
        pre_mix: ``[T, n]`` weights that collapse the streams in place of ``h_pre``. The
            single-pass form of mHC passes the previous branch's ``h_pre``.
        iterations: Sinkhorn's rounds, each over rows and then columns.
        eps: Added to ``h_pre``, and in Sinkhorn to the first softmax and to every sum.
        clamp: Bounds on ``z_res``, either of which may be infinite.
        variant: ``"megatron"`` divides by ``sqrt(mean(x ** 2)) + norm_eps``, as Megatron-Core does
            by default.
        backend: Forces ``"sm90"``, ``"cuda"`` or ``"cpu"``.
    """
    settings = checked_settings("mhc_pre", iterations, eps, norm_eps, clamp, variant)
    inputs = pre_inputs("mhc_pre", x, None, pre_mix, phi, alpha, bias)
    return MhcPreOutput(*mhc_pre_op.handing_through(*inputs, *settings, False, backend)[:5])


@distributable
def mhc_post(
    x: Tensor, h_out: Tensor, h_post: Tensor, h_res: Tensor | None, *, backend: str | None = None
) -> Tensor:
    """Mixes the streams and adds a branch's output::

        y[j] = sum_i h_res[i, j] * x[i] + h_post[j] * h_out

    Args:
        x: ``[T, n, C]``, bf16, fp16 or fp32. Batched input puts ``B`` before every ``T``.
        h_out: ``[T, C]``, in the type of ``x``.
        h_post: ``[T, n]``.
        h_res: ``[T, n, n]``, or None for the identity.
        backend: Forces ``"sm90"``, ``"cuda"`` or ``"cpu"``.
    """
    check_tensor("mhc_post", "x", x, (3, 4))
    branch = _branch("mhc_post", h_out, h_post, h_res)
    return mhc_post_op.forward(autocast(x), *branch, backend)


@distributable
def mhc_post_pre(
    x: Tensor,
    h_out: Tensor,
    h_post: Tensor,
    h_res: Tensor,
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
    backend: str | None = None,
) -> MhcPreOutput:
    """``mhc_pre(mhc_post(x, h_out, h_post, h_res), phi, alpha, bias)``, in fewer passes.

    It ends one branch and starts the next. The returned ``streams`` are post's result.
    """
    check_tensor("mhc_post_pre", "h_res", h_res)
    settings = checked_settings("mhc_post_pre", iterations, eps, norm_eps, clamp, variant)
    previous = _branch("mhc_post_pre", h_out, h_post, h_res)
    inputs = pre_inputs("mhc_post_pre", x, previous, pre_mix, phi, alpha, bias)
    return MhcPreOutput(*mhc_pre_op.forward(*inputs, *settings, False, backend)[:5])


@distributable
def mhc_head(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    *,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
    backend: str | None = None,
) -> Tensor:
    """Collapses the streams at the end of a model: the ``h_in`` of :func:`mhc_pre`, ``[T, C]``.

    There are no post and res rows, so ``phi`` is ``[n, n * C]``, ``alpha`` ``[1]`` and ``bias``
    ``[n]``.
    """
    inputs = pre_inputs("mhc_head", x, None, None, phi, alpha, bias)
    settings = Settings(True, 1, eps, norm_eps, -math.inf, math.inf, False)
    return mhc_pre_op.forward(*inputs, *settings, False, backend)[1]


def checked_settings(
    operator: str,
    iterations: int,
    eps: float,
    norm_eps: float,
    clamp: tuple[float, float] | None,
    variant: str,
) -> Settings:
    if variant not in _VARIANTS:
        raise ValueError(f"{operator}: variant must be one of {_VARIANTS}, got {variant!r}")
    if clamp is None:
        clamp = -math.inf, math.inf
    if not isinstance(clamp, tuple | list) or len(clamp) != 2:
        raise TypeError(f"{operator}: clamp must be None or a pair of bounds, got {clamp!r}")
    return Settings(False, iterations, eps, norm_eps, *clamp, variant == "megatron")


def pre_inputs(
    operator: str,
    x: Tensor,
    previous: tuple[Tensor, Tensor, Tensor | None] | None,
    pre_mix: Tensor | None,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
) -> tuple[Any, ...]:
    """The tensors of the registered op, in its types."""
    check_tensor(operator, "x", x, (3, 4))
    check_optional(operator, "pre_mix", pre_mix)
    for name, parameter in (("phi", phi), ("alpha", alpha), ("bias", bias)):
        check_tensor(operator, name, parameter)
    pre_mix = None if pre_mix is None else widened(pre_mix)
    parameters = widened(phi), widened(alpha), widened(bias)
    return autocast(x), *(previous or (None, None, None)), pre_mix, *parameters


def _branch(
    operator: str, h_out: Tensor, h_post: Tensor, h_res: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    check_tensor(operator, "h_out", h_out)
    check_tensor(operator, "h_post", h_post)
    check_optional(operator, "h_res", h_res)
    return autocast(h_out), widened(h_post), None if h_res is None else widened(h_res)
