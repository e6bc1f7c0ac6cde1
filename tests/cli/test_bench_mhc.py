"""The mHC benchmark at small sizes: every contender computes what the check expects."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tercet import reference
from tercet.cli.bench import contenders, meters, mhc
from tercet.cli.bench.runner import measure

SMALL = [replace(case, shape=replace(case.shape, tokens=45, width=16)) for case in mhc.cases()]
DISTINCT = {replace(case, name=""): case for case in SMALL}.values()


def liger_mhc_coeffs(x, phi, bias, alpha_pre, alpha_post, alpha_res, *, pre_eps):
    alpha = torch.stack([alpha_pre, alpha_post, alpha_res])
    pre = reference.mhc_pre(x, phi.T, alpha, bias, eps=pre_eps)
    return pre.h_pre, pre.h_post, pre.h_res


# Liger-Kernel's conventions: phi is [n C, M], and h_res has the target stream first.
LIGER = SimpleNamespace(
    liger_mhc_coeffs=liger_mhc_coeffs,
    liger_mhc_pre=lambda x, h_pre: (h_pre[..., None] * x).sum(dim=-2).to(x.dtype),
    liger_mhc_post_res=lambda x, f, h_post, h_res: reference.mhc_post(x, f, h_post, h_res.mT),
)


def tile_kernels_pre(x, fn, scale, base, *, post_mult_value=1.0, sinkhorn_repeat=10):
    pre = reference.mhc_pre(x, fn, scale, base, iterations=sinkhorn_repeat)
    return pre.h_in, (pre.h_post * post_mult_value / 2, pre.h_res)


TILE_KERNELS = SimpleNamespace(
    mhc_pre=tile_kernels_pre, mhc_post=lambda h_out, x, *mixes: reference.mhc_post(x, h_out, *mixes)
)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", DISTINCT, ids=lambda case: case.name)
def test_every_contender_passes_its_check(monkeypatch, case, device):
    monkeypatch.setattr(meters, "_MAX_REPEATS", 1)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.functional", LIGER)
    monkeypatch.setitem(sys.modules, "tile_kernels.modeling.mhc.functional", TILE_KERNELS)
    for contender in case.contenders:
        if (contender, device) == (contenders.TERCET_CUDA, "cpu"):
            continue
        found = measure(replace(case, device=device), contender)
        assert (found.status, found.message) == ("ok", ""), contender
        assert ("d_phi" in found.errors) == (case.passes != "forward")


def test_the_fused_backward_is_timed_with_a_gradient_for_every_token():
    problem = mhc.Connection(45, 16, "fused").build(torch.device("cpu"))
    problem.check_gradients(problem.run(None))
    assert all(gradient.flatten(2).any(dim=-1).all() for gradient in problem.upstream)
