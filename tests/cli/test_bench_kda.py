"""The benchmark's KDA cases at small sizes, with stand-ins for the optional peers."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tercet import reference
from tercet.cli.bench import contenders, kda, meters
from tercet.cli.bench.case import Case
from tercet.cli.bench.kda_problem import Kda, KdaStep
from tercet.cli.bench.runner import measure
from tercet.compat import fla
from tercet.reference.kda_chunked import chunked_kda

CPU = torch.device("cpu")


def flash_kda_fwd(q, k, v, g, beta, scale, out, *, A_log, dt_bias, lower_bound, cu_seqlens):
    assert dt_bias.shape == g.shape[2:]
    assert cu_seqlens is None or cu_seqlens.dtype == torch.int64
    gate = {"gate": "bounded", "lower_bound": lower_bound, "a_log": A_log, "dt_bias": dt_bias}
    options = {"offsets": cu_seqlens, "scale": scale, "normalize": True, "beta_limit": 1}
    out.copy_(reference.kda(q, k, v, g, beta, **gate, **options)[0])


def cudnn_kda(q, k, v, g, beta, cu_seqlens, *, plan_name, **fused):
    assert (q.dim(), g.dtype, beta.dtype) == (3, torch.float32, torch.float32)
    options = {}
    if fused:
        assert not g.requires_grad  # its backward fuses nothing
        options = {
            "normalize": fused["use_qk_l2norm_in_kernel"],
            "beta_limit": fused["use_beta_sigmoid_in_kernel"] and 1,
            "gate": fused["safe_gate"] and "bounded",
            "lower_bound": fused["gate_lower_bound"],
            "a_log": fused["a_log"],
            "dt_bias": fused["dt_bias"],
        }
    tokens = (x[None].double() for x in (q, k, v, g, beta))
    return chunked_kda(*tokens, offsets=cu_seqlens, **options)[0][0].to(v.dtype), None


@pytest.fixture(autouse=True)
def quick_peers(monkeypatch):
    monkeypatch.setattr(meters, "_MAX_REPEATS", 1)
    monkeypatch.setitem(sys.modules, "fla.ops.kda", fla)
    monkeypatch.setitem(sys.modules, "flash_kda", SimpleNamespace(fwd=flash_kda_fwd))
    cudnn = SimpleNamespace(kimi_delta_attention=cudnn_kda)
    monkeypatch.setitem(sys.modules, "cudnn.linear_attention.ops", cudnn)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


def shrunk(case):
    if isinstance(case.shape, KdaStep):
        return replace(case, shape=KdaStep(2, 3))
    shape = replace(case.shape, batch=min(case.shape.batch, 2), tokens=70, heads=3)
    return replace(case, shape=shape)


DISTINCT = {replace(case, name=""): case for case in map(shrunk, kda.cases())}.values()


@pytest.mark.parametrize("case", DISTINCT, ids=lambda case: case.name)
def test_every_contender_passes_its_check(case, device):
    for contender in case.contenders:
        if (contender, device) == (contenders.TERCET_CUDA, CPU):
            continue
        found = measure(replace(case, device=device.type), contender)
        assert (found.status, found.message) == ("ok", ""), contender
        assert ("d_a_log" in found.errors) == (case.passes != "forward")


def test_a_wrong_parameter_gradient_fails():
    def prepare(problem):
        a_log = problem.shared["a_log"]
        return lambda: problem.run(None) + 1e-3 * (a_log - a_log.detach()).sum()

    case = Case("test", Kda(1, 40, 3, width=16), "both", device="cpu")
    found = measure(case, contenders.Contender("peer", prepare))
    assert found.message.startswith("d_a_log is off by")


def test_counts():
    problem = Kda(2, 5, 3, width=8).build(CPU)
    assert problem.flops("both") == 18 * 2 * 5 * 3 * 8 * 8
    assert problem.traffic_bytes("forward") == 4 * (2 * 5 * 3 * (5 * 8 + 1) + 3 + 3 * 8)
