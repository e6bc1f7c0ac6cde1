"""What a run of tokens does to KDA's state, so that runs can be computed apart and then joined."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tercet._backends import launch
from tercet.ops._common import (
    aligned,
    autocast,
    check_optional,
    check_tensor,
    register,
    register_gradient,
)
from tercet.ops._distribute import distributable
from tercet.ops._kda_inputs import (
    NUM_FIELDS,
    SCHEMA,
    Gate,
    fields,
    new_states,
    op_inputs,
    product_flops,
)


class KdaSummary(NamedTuple):
    """Each document as a map of its state, in fp32. What was not asked for is None::

        final_state     = transition @ initial_state + state
        d_initial_state = transition.mT @ d_final_state + gradient

    Attributes:
        state, gradient: ``[N, HV, K, V]``.
        transition: ``[N, HV, K, K]``.
    """

    state: Tensor | None
    transition: Tensor | None
    gradient: Tensor | None


@distributable
def kda_summary(
    q: Tensor | None,
    k: Tensor,
    v: Tensor | None,
    g: Tensor,
    beta: Tensor,
    *,
    d_out: Tensor | None = None,
    transition: bool = True,
    offsets: Tensor | Sequence[int] | None = None,
    scale: float | None = None,
    normalize: bool = False,
    gate: Gate = None,
    lower_bound: float = -5.0,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_limit: float | None = None,
    backend: str | None = None,
) -> KdaSummary:
    """Summarises each document of a :func:`kda` call. The results are not differentiable.

    Args:
        v: Asks for ``state``, unless it is None.
        d_out: The gradient of the call's output. Asks for ``gradient``, which alone needs ``q``.
        transition: Whether to compute ``transition``.

    The other arguments are as for :func:`kda`.
    """
    if d_out is not None:
        check_tensor("kda_summary", "q", q)
    check_optional("kda_summary", "d_out", d_out, (3, 4))
    activations = normalize, gate, lower_bound, a_log, dt_bias, beta_limit
    inputs = op_inputs("kda_summary", (q, k, v, g, beta), offsets, scale, *activations)
    return KdaSummary(*_summary(*inputs, autocast(d_out), transition, backend))


def _shaped_by(args: Sequence[Any]) -> tuple[Any, Any, Any]:
    """For each result, the input that has its heads and width, or None if it is not wanted."""
    d_out, transition, _ = args[NUM_FIELDS:]
    return args[2], args[3] if transition else None, d_out


def _allocate(*args: Any) -> tuple[Tensor | None, ...]:
    return tuple(new_states(args, like) for like in _shaped_by(args))


@register(
    "kda_summary",
    f"({SCHEMA}, Tensor? d_out, bool transition, str? backend) -> (Tensor?, Tensor?, Tensor?)",
    fake=_allocate,
)
def _summary(*args: Any) -> tuple[Tensor | None, ...]:
    d_out, _, backend = args[NUM_FIELDS:]
    results = _allocate(*args)
    launch("kda_summary", backend, args[1].device, *fields(args), aligned(d_out), *results)
    return results


register_gradient("kda_summary", None)


@register_flop_formula(torch.ops.tercet.kda_summary)
def _flops(*shapes: Any, **_: object) -> int:
    products = zip((2, 2, 3), _shaped_by(shapes), strict=True)
    return sum(count * product_flops(shapes[3], like[-1]) for count, like in products if like)
