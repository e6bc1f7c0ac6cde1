"""The fields of the C++ struct KdaInputs, with which every KDA op begins."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from tercet.ops._common import aligned, autocast, check_optional, check_tensor, unit_stride, widened
from tercet.ops.key_ranges import as_offsets

Gate = Literal["bounded", "softplus"] | None

# In the order of the C++ enum tercet::KdaGate.
_GATES = (None, "bounded", "softplus")

SCHEMA = (
    "Tensor? q, Tensor k, Tensor? v, Tensor g, Tensor beta, Tensor? a_log, Tensor? dt_bias, "
    "Tensor? offsets, float scale, bool normalize, int gate, float lower_bound, float beta_limit"
)
NUM_TENSORS = 8
NUM_FIELDS = 13
_NUM_OPERANDS = 4  # q, k, v and g, whose rows the sm90 kernels need aligned


def op_inputs(
    operator: str,
    tokens: tuple[Tensor | None, Tensor, Tensor | None, Tensor, Tensor],
    offsets: Tensor | Sequence[int] | None,
    scale: float | None,
    normalize: bool,
    gate: Gate,
    lower_bound: float,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    beta_limit: float | None,
) -> tuple[Any, ...]:
    """A public function's arguments as ``SCHEMA`` has them."""
    q, k, v, g, beta = tokens
    check_optional(operator, "q", q, (3, 4))
    check_tensor(operator, "k", k, (3, 4))
    check_optional(operator, "v", v, (3, 4))
    check_tensor(operator, "g", g, (3, 4))
    check_tensor(operator, "beta", beta)
    check_optional(operator, "a_log", a_log)
    check_optional(operator, "dt_bias", dt_bias)
    if gate not in _GATES:
        raise ValueError(f"{operator}: gate must be None, 'bounded' or 'softplus', got {gate!r}")
    if beta_limit is not None and not beta_limit > 0:
        raise ValueError(f"{operator}: beta_limit must be positive, got {beta_limit}")
    q, k, v = autocast(q), autocast(k), autocast(v)
    return (
        q,
        k,
        v,
        g if g.dtype == k.dtype else widened(g),
        beta if beta.dtype == k.dtype else widened(beta),
        None if a_log is None else widened(a_log),
        None if dt_bias is None else widened(dt_bias),
        None if offsets is None else as_offsets(operator, "offsets", offsets, k.device),
        float(max(int(k.shape[-1]), 1) ** -0.5) if scale is None else scale,
        normalize,
        _GATES.index(gate),
        lower_bound,
        0.0 if beta_limit is None else beta_limit,
    )


def fields(args: Sequence[Any]) -> list[Any]:
    """An op's leading arguments as the C++ API takes them."""
    return [
        *map(aligned, args[:_NUM_OPERANDS]),
        *map(unit_stride, args[_NUM_OPERANDS:NUM_TENSORS]),
        *args[NUM_TENSORS:NUM_FIELDS],
    ]


def new_states(args: Sequence[Any], like: Tensor | None) -> Tensor | None:
    """A state for each document, with the heads and width of ``like``, if there is one."""
    if like is None:
        return None
    k: Tensor = args[1]
    offsets = args[NUM_TENSORS - 1]
    rows = k.shape[0] if k.dim() == 4 else 1
    documents = rows if offsets is None else offsets.shape[0] - 1
    shape = documents, like.shape[-2], k.shape[-1], like.shape[-1]
    return k.new_empty(shape, dtype=torch.float32)


def product_flops(g: torch.Size, columns: int) -> int:
    """The work of multiplying a ``[K, columns]`` state by a vector, for every token and head."""
    return 2 * g.numel() * columns
