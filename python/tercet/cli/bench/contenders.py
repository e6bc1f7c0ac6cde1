"""What a case times, and the contenders that need no other package."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tercet.cli.bench import eager
from tercet.cli.bench.problem import Problem


@dataclass(frozen=True)
class Contender:
    """One way to solve a problem.

    Attributes:
        name: Of the contenders that share a name, the fastest counts.
        prepare: Given the problem, does untimed set-up and returns the call to check and time.
            Autograd must reach the problem's inputs from its result if the case has a backward
            pass. A peer's package is imported here, and ``ImportError`` marks it as missing.
        form: Tells apart the contenders that share a name.
        rounds: Whether 16-bit intermediate results excuse it from Tercet's limits on error.
        deterministic: Whether it runs in PyTorch's deterministic mode.
        finish: For one that does only the first part of a forward pass. Given the problem and the
            call's result, does the rest for the check, untimed.
    """

    name: str
    prepare: Callable[[Any], Callable[[], Tensor]]
    form: str = ""
    rounds: bool = False
    deterministic: bool = False
    finish: Callable[[Any, Tensor], Tensor] | None = None


class _GivenBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Callable[..., Any], out: Tensor, *leaves: Tensor) -> Tensor:
        ctx.gradients, ctx.shapes = gradients, [leaf.shape for leaf in leaves]
        return out.detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        present = [x for x in ctx.gradients(d_out) if x is not None and x.numel()]
        return None, None, *(x.view(shape) for x, shape in zip(present, ctx.shapes, strict=False))


def with_backward(gradients: Callable[[Tensor], Any], out: Tensor, leaves: list[Tensor]) -> Tensor:
    """Lets autograd reach ``leaves`` from ``out`` through a backward that is a plain function."""
    apply: Callable[..., Tensor] = _GivenBackward.apply
    return apply(gradients, out, *leaves)


def _tercet(problem: Problem, backend: str | None = None) -> Callable[[], Tensor]:
    return functools.partial(problem.run, backend)


def _eager(form: str, prepare: Callable[..., Callable[[], Tensor]], **options: bool) -> Contender:
    return Contender("eager", functools.partial(prepare, **options), form, rounds=True)


TERCET = Contender("tercet", _tercet)
TERCET_CUDA = Contender("tercet", functools.partial(_tercet, backend="cuda"))
TERCET_DETERMINISTIC = Contender("tercet", _tercet, deterministic=True)
PLAIN = Contender("plain", _tercet)

GATHERED_ATTENTION = (
    _eager("gather", eager.gathered_attention, fused=False),
    _eager("gather, SDPA", eager.gathered_attention, fused=True),
)
DENSE_ATTENTION = _eager("dense", eager.dense_attention, fused=False)
DENSE_SDPA = _eager("dense, SDPA", eager.dense_attention, fused=True)
DENSE_TOPK = _eager("dense", eager.dense_topk)
GATHERED_KL = _eager("gather", eager.divergence, dense=False)
DENSE_KL = _eager("dense", eager.divergence, dense=True)
