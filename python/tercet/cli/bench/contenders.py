"""The implementations that a case times: Tercet's, and its peers'."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional

from tercet.cli.bench import eager
from tercet.cli.bench.attention import AttentionProblem
from tercet.cli.bench.problem import Problem

_FLASH_MLA_HEADS = 64
_FLASH_MLA_SLOTS = 128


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
    """

    name: str
    prepare: Callable[[Any], Callable[[], Tensor]]
    form: str = ""
    rounds: bool = False
    deterministic: bool = False


def _tercet(problem: Problem, backend: str | None = None) -> Callable[[], Tensor]:
    return functools.partial(problem.run, backend)


def _flash_mla(problem: AttentionProblem) -> Callable[[], Tensor]:
    """Padding the heads and lists and joining the keys are left out of its time."""
    from flash_mla import flash_mla_sparse_fwd

    heads = problem.q.shape[2]
    extra_heads = -heads % _FLASH_MLA_HEADS
    (q,), sinks = problem.q.detach(), problem.sinks
    if extra_heads:
        q = functional.pad(q, (0, 0, 0, extra_heads))
    if sinks is not None:
        sinks = functional.pad(sinks.detach(), (0, extra_heads))
    (kv,), (rows,) = (tensor.detach() for tensor in problem.joined())
    rows = functional.pad(rows, (0, -rows.shape[-1] % _FLASH_MLA_SLOTS), value=-1)
    inputs = q, kv.unsqueeze(1), rows.unsqueeze(1), problem.scale
    options = {"d_v": problem.value_dim, "attn_sink": sinks}
    if _has_parameter(flash_mla_sparse_fwd, "use_legacy"):  # a fork's name for the Hopper kernel
        options["use_legacy"] = True

    def call() -> Tensor:
        out: Tensor = flash_mla_sparse_fwd(*inputs, **options)[0]
        return out[None, :, :heads]

    return call


def _has_parameter(function: Callable[..., Any], name: str) -> bool:
    try:
        return name in inspect.signature(function).parameters
    except ValueError:  # a compiled function may have no signature
        return False


def _eager(form: str, prepare: Callable[..., Callable[[], Tensor]], **options: bool) -> Contender:
    return Contender("eager", functools.partial(prepare, **options), form, rounds=True)


TERCET = Contender("tercet", _tercet)
TERCET_CUDA = Contender("tercet", functools.partial(_tercet, backend="cuda"))
TERCET_DETERMINISTIC = Contender("tercet", _tercet, deterministic=True)
PLAIN = Contender("plain", _tercet)
FLASH_MLA = Contender("FlashMLA", _flash_mla)

GATHERED_ATTENTION = (
    _eager("gather", eager.gathered_attention, fused=False),
    _eager("gather, SDPA", eager.gathered_attention, fused=True),
)
DENSE_ATTENTION = _eager("dense", eager.dense_attention, fused=False)
DENSE_SDPA = _eager("dense, SDPA", eager.dense_attention, fused=True)
DENSE_TOPK = _eager("dense", eager.dense_topk)
GATHERED_KL = _eager("gather", eager.divergence, dense=False)
DENSE_KL = _eager("dense", eager.divergence, dense=True)
