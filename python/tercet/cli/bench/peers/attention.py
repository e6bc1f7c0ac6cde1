"""Sparse attention's peers. Joining the keys and padding the lists are left out of their time."""

import importlib
import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import tercet
from tercet.cli.bench.attention import AttentionProblem
from tercet.cli.bench.contenders import Contender, with_backward

_FLASH_MLA_HEADS = 64
_SLOTS = 128  # every peer takes lists of a multiple of this


def _joined(problem: AttentionProblem) -> tuple[Tensor, Tensor]:
    """The one batch row's keys, and its padded lists."""
    (kv,), (rows,) = (tensor.detach() for tensor in problem.joined())
    return kv, functional.pad(rows, (0, -rows.shape[-1] % _SLOTS), value=-1)


def _flash_mla(problem: AttentionProblem) -> Callable[[], Tensor]:
    from flash_mla import flash_mla_sparse_fwd

    heads = problem.q.shape[2]
    extra_heads = -heads % _FLASH_MLA_HEADS
    (q,), sinks = problem.q.detach(), problem.sinks
    if extra_heads:
        q = functional.pad(q, (0, 0, 0, extra_heads))
    if sinks is not None:
        sinks = functional.pad(sinks.detach(), (0, extra_heads))
    kv, rows = _joined(problem)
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


@torch.no_grad()
def _saved(problem: AttentionProblem, kv: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """What a peer's backward needs of the forward: the output, and the keys' ``lse`` alone."""
    _, lse = tercet.sparse_attention(problem.q[0], kv, rows, value_dim=problem.value_dim)
    return problem.run(None), lse.contiguous()


def _cudnn_backward(problem: AttentionProblem) -> Callable[[], Tensor]:
    from cudnn.deepseek_sparse_attention import sparse_attention_backward_wrapper

    (q,), (kv, rows) = problem.q.detach(), _joined(problem)
    out, lse = _saved(problem, kv, rows)
    sinks = torch.full_like(lse[0], -torch.inf) if problem.sinks is None else problem.sinks.detach()
    live = rows >= 0
    lengths = None if live.all() else live.sum(dim=-1, dtype=torch.int32)
    key_counts = [keys.kv.shape[1] for keys in problem.key_sets]

    def gradients(d_out: Tensor) -> tuple[Tensor, ...]:
        inputs = q, kv, out[0], d_out[0], lse, sinks, rows
        found = sparse_attention_backward_wrapper(
            *inputs, softmax_scale=problem.scale, topk_length=lengths
        )
        return found["dq"], *found["dkv"].split(key_counts), found["d_sink"]

    return partial(with_backward, gradients, out, problem.leaves)


def _tilelang_forward(problem: AttentionProblem, schedule: str) -> Callable[[], Tensor]:
    """Its kernel masks by position, so the queries are placed after the last key."""
    kernel = importlib.import_module(f"sparse_mla_fwd_{schedule}").sparse_mla_fwd
    q, (kv, rows) = problem.q.detach(), _joined(problem)
    *_, heads, width = q.shape
    first_position = rows.new_full((1,), len(kv))
    rows = rows.where(rows >= 0, len(kv) + len(rows))
    tensors = q, kv[None, :, None], rows[None, :, None], first_position
    sizes = heads, problem.value_dim, width - problem.value_dim, rows.shape[-1]
    call = partial(kernel, *tensors, *sizes, kv_stride=1, sm_scale=problem.scale, CP0=False)
    return lambda: call()[0]


def _tilelang_backward(problem: AttentionProblem) -> Callable[[], Tensor]:
    """Query ``t`` sees no key after ``t``, so this suits a whole causal sequence only."""
    backward = importlib.import_module("sparse_mla_bwd").sparse_mla_bwd
    q, (kv, rows) = problem.q.detach(), _joined(problem)
    out, lse = _saved(problem, kv, rows)
    lse_log2, rows = lse[None] / math.log(2), rows.where(rows >= 0, len(kv))[None, :, None]

    def gradients(d_out: Tensor) -> Any:
        return backward(q, kv[None, :, None], out, d_out, rows, lse_log2, problem.scale)

    return partial(with_backward, gradients, out, problem.leaves)


FLASH_MLA = Contender("FlashMLA", _flash_mla)
CUDNN_BACKWARD = Contender("cuDNN", _cudnn_backward, rounds=True)
TILELANG_FORWARD = tuple(
    Contender("TileLang", partial(_tilelang_forward, schedule=schedule), schedule, rounds=True)
    for schedule in ("pipelined", "seesaw")
)
TILELANG_BACKWARD = Contender("TileLang", _tilelang_backward, rounds=True)
