"""The peers of Kimi Delta Attention."""

import functools
import importlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tercet.cli.bench.contenders import Contender
from tercet.cli.bench.kda_problem import LOWER_BOUND, KdaProblem


def _long_offsets(problem: KdaProblem) -> Tensor | None:
    offsets: Tensor | None = problem.arguments.get("offsets")
    return None if offsets is None else offsets.long()


def _fla(problem: KdaProblem, disable_recompute: bool = False) -> Callable[[], Tensor]:
    bounded = problem.arguments["gate"] == "bounded"
    offsets = _long_offsets(problem)
    call = functools.partial(
        importlib.import_module("fla.ops.kda").chunk_kda,
        **problem.per_query,
        A_log=problem.shared["a_log"],
        dt_bias=problem.shared["dt_bias"],
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        safe_gate=bounded,
        lower_bound=LOWER_BOUND if bounded else None,
        disable_recompute=disable_recompute,
        cu_seqlens=offsets,
        cu_seqlens_cpu=None if offsets is None else offsets.cpu(),
    )
    return lambda: call()[0]


def _flash_kda(problem: KdaProblem) -> Callable[[], Tensor]:
    forward = functools.partial(
        importlib.import_module("flash_kda").fwd,
        *(tensor.detach() for tensor in problem.per_query.values()),
        problem.shape.width**-0.5,
        A_log=problem.shared["a_log"].detach(),
        dt_bias=problem.shared["dt_bias"].detach().view(problem.shape.heads, -1),
        lower_bound=LOWER_BOUND,
        cu_seqlens=_long_offsets(problem),
    )

    def call() -> Tensor:
        out = torch.empty_like(problem.per_query["v"])
        forward(out)
        return out

    return call


def _cudnn(problem: KdaProblem) -> Callable[..., Tensor]:
    """Its plan for Hopper, which takes the batch packed into one row."""
    from cudnn.linear_attention.ops import kimi_delta_attention

    v = problem.per_query["v"]
    row_starts = v.shape[1] * torch.arange(len(v) + 1, dtype=torch.int32, device=v.device)
    offsets = problem.arguments.get("offsets", row_starts)

    def call(*tokens: Tensor, **options: object) -> Tensor:
        packed = (tensor.flatten(0, 1) for tensor in tokens)
        out: Tensor
        out, _ = kimi_delta_attention(*packed, offsets, plan_name="kda_hopper_cuda", **options)
        return out.view(v.shape)

    return call


def _cudnn_forward(problem: KdaProblem) -> Callable[[], Tensor]:
    """It reads the gate and beta in fp32. Converting them is left out of its time."""
    attend = _cudnn(problem)
    q, k, v, g, beta, a_log, dt_bias = (leaf.detach() for leaf in problem.leaves)
    return functools.partial(
        attend,
        *(q, k, v, g.float(), beta.float()),
        use_qk_l2norm_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        safe_gate=True,
        gate_lower_bound=LOWER_BOUND,
        a_log=a_log,
        dt_bias=dt_bias.view(len(a_log), -1),
    )


def _activated(
    q: Tensor, k: Tensor, g: Tensor, beta: Tensor, a_log: Tensor, dt_bias: Tensor
) -> tuple[Tensor, ...]:
    q, k = (functional.normalize(x.float(), dim=-1).to(x.dtype) for x in (q, k))
    logits = a_log.exp()[:, None] * (g + dt_bias.view(len(a_log), -1))
    return q, k, LOWER_BOUND * logits.sigmoid(), beta.float().sigmoid()


def _cudnn_training(problem: KdaProblem) -> Callable[[], Tensor]:
    """Its backward fuses no activation, so ``torch.compile`` runs them, within its time."""
    attend = _cudnn(problem)
    torch.compiler.reset()  # or, after eight shapes, it would stop compiling
    activated = torch.compile(_activated, fullgraph=True, dynamic=False)

    def call() -> Tensor:
        q, k, v, *gates = problem.leaves
        q, k, g, beta = activated(q, k, *gates)
        return attend(q, k, v, g, beta)

    return call


FLA = Contender("FLA", _fla, rounds=True)
FLA_SAVING = Contender("FLA saving", functools.partial(_fla, disable_recompute=True), rounds=True)
FLASH_KDA = Contender("FlashKDA", _flash_kda, rounds=True)
CUDNN_FORWARD = Contender("cuDNN", _cudnn_forward, rounds=True)
CUDNN_TRAINING = Contender("cuDNN", _cudnn_training, rounds=True)
