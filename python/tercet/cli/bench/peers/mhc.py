"""mHC's peers. A problem's leaves are the streams, ``phi``, ``alpha`` and ``bias``."""

import functools
import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from tercet import reference
from tercet.cli.bench.contenders import Contender
from tercet.cli.bench.problem import Problem

_ROUNDS = 20
_EPS = 1e-6


def _sinkhorn_round(matrix: Tensor) -> Tensor:
    matrix = matrix / (matrix.sum(dim=-1, keepdim=True) + _EPS)
    return matrix / (matrix.sum(dim=-2, keepdim=True) + _EPS)


def _compiled(problem: Problem) -> Callable[[], Tensor]:
    """Broadcasts and sums, which a compiler fuses; it would hand small products to a library."""
    sinkhorn_round = torch.compiler.nested_compile_region(_sinkhorn_round)  # compiled only once

    def connection(x: Tensor, *parameters: Tensor) -> Tensor:
        pre = reference.mhc_pre(x, *parameters, iterations=1)
        h_res = pre.h_res
        for _ in range(_ROUNDS - 1):
            h_res = sinkhorn_round(h_res)
        mixed = (h_res[..., None] * x[..., None, :]).sum(dim=-3)
        return (mixed + pre.h_post[..., None] * pre.h_in[..., None, :]).to(x.dtype)

    compiled = torch.compile(connection, fullgraph=True, dynamic=False)
    return functools.partial(compiled, *problem.leaves)


def _liger(problem: Problem) -> Callable[[], Tensor]:
    """Liger takes the transposes of ``phi`` and ``h_res``. Making them is part of its time."""
    liger = importlib.import_module("liger_kernel.transformers.functional")
    x, phi, alpha, bias = problem.leaves

    def call() -> Tensor:
        h_pre, h_post, h_res = liger.liger_mhc_coeffs(x, phi.T, bias, *alpha, pre_eps=_EPS)
        y: Tensor = liger.liger_mhc_post_res(x, liger.liger_mhc_pre(x, h_pre), h_post, h_res.mT)
        return y

    return call


def _tile_kernels(problem: Problem) -> Callable[[], Tensor]:
    """Its backward adds the streams' three gradients in one buffer."""
    layer = importlib.import_module("tile_kernels.modeling.mhc.functional")
    x, *parameters = problem.leaves

    def call() -> Tensor:
        h_in, mixes = layer.mhc_pre(x, *parameters, post_mult_value=2.0, sinkhorn_repeat=_ROUNDS)
        y: Tensor = layer.mhc_post(h_in, x, *mixes)
        return y

    return call


COMPILED = Contender("torch.compile", _compiled, rounds=True)
LIGER = Contender("Liger-Kernel", _liger, rounds=True)
TILE_KERNELS = Contender("TileKernels", _tile_kernels, rounds=True)
