"""One token of Kimi Delta Attention, for decoding."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tercet._backends import launch
from tercet.ops._common import check_tensor, needs_gradient, register, register_inference_only
from tercet.ops._distribute import distributable
from tercet.ops._kda_inputs import (
    NUM_FIELDS,
    NUM_TENSORS,
    SCHEMA,
    Gate,
    fields,
    op_inputs,
    product_flops,
)


@distributable
def kda_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    inplace: bool = False,
    scale: float | None = None,
    normalize: bool = False,
    gate: Gate = None,
    lower_bound: float = -5.0,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_limit: float | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Advances ``N`` sequences by one token each, reading and writing their states once.

    Args:
        q, k, v, g, beta: As for :func:`kda`, with ``N`` in place of ``T``.
        state: fp32 ``[N, HV, K, V]``, with any strides.
        inplace: Whether to overwrite ``state`` and return it. Such a step has no gradient.

    The other arguments are as for :func:`kda`. A step that must record a gradient runs as that.

    Returns:
        ``out`` ``[N, HV, V]`` and the next state.
    """
    check_tensor("kda_step", "q", q)
    check_tensor("kda_step", "v", v)
    check_tensor("kda_step", "state", state)
    if q.dim() != 3:
        raise ValueError(f"kda_step: q must be [N, H, K], got {list(q.shape)}")
    activations = normalize, gate, lower_bound, a_log, dt_bias, beta_limit
    inputs = op_inputs("kda_step", (q, k, v, g, beta), None, scale, *activations)
    if not needs_gradient(*inputs[:NUM_TENSORS], state):
        if inplace:
            return _step_inplace(*inputs, state, backend), state
        return _step(*inputs, state, backend)
    if inplace:
        raise ValueError("kda_step: inplace must come with no_grad, got inputs that need gradients")
    rows = [tensor[:, None] for tensor in inputs[:5]]
    out, state, _ = torch.ops.tercet.kda(*rows, *inputs[5:], state, True, False, backend)
    return out[:, 0], state


def _allocate_out(*args: Any) -> Tensor:
    v: Tensor = args[2]
    return v.new_empty(v.shape)


def _allocate(*args: Any) -> tuple[Tensor, Tensor]:
    return _allocate_out(*args), torch.empty_like(args[NUM_FIELDS])


@register("kda_step", f"({SCHEMA}, Tensor state, str? backend) -> (Tensor, Tensor)", fake=_allocate)
def _step(*args: Any) -> tuple[Tensor, Tensor]:
    state, backend = args[NUM_FIELDS:]
    out, next_state = _allocate(*args)
    launch("kda_step", backend, out.device, *fields(args), state, out, next_state)
    return out, next_state


@register("kda_step_", f"({SCHEMA}, Tensor(a!) state, str? backend) -> Tensor", fake=_allocate_out)
def _step_inplace(*args: Any) -> Tensor:
    state, backend = args[NUM_FIELDS:]
    out = _allocate_out(*args)
    launch("kda_step", backend, out.device, *fields(args), state, out, state)
    torch.autograd.graph.increment_version(state)
    return out


register_inference_only("kda_step", "kda_step")
register_inference_only("kda_step_", "kda_step")


@register_flop_formula([torch.ops.tercet.kda_step, torch.ops.tercet.kda_step_])
def _flops(*shapes: Any, **_: object) -> int:
    return 3 * product_flops(shapes[3], shapes[2][-1])
