"""Kimi Delta Attention, token by token."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tercet.ops._kda_inputs import Gate
from tercet.ops.kda_summary import KdaSummary
from tercet.reference._slots import wide


def activated(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize: bool = False,
    gate: Gate = None,
    lower_bound: float = -5.0,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_limit: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The inputs as the recurrence uses them: activated, scaled, and one for each value head."""
    q = wide(q)
    k, v, g, beta = (x.to(q.dtype) for x in (k, v, g, beta))
    if normalize:
        q, k = (x * (x.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(v.shape[-2] // x.shape[-2], dim=-2) for x in (q, k))
    if gate is not None:
        z = g if dt_bias is None else g + dt_bias.view(g.shape[-2:])
        a = 1 if a_log is None else a_log.to(z.dtype).exp()[:, None]
        softplus = -torch.nn.functional.logsigmoid(-z)
        g = lower_bound * (a * z).sigmoid() if gate == "bounded" else -a * softplus
    return q, k, v, g, beta if beta_limit is None else beta_limit * beta.sigmoid()


def _recur(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Batched, activated inputs to the output and the last state."""
    outputs = [v[:, :0]]
    for q_t, k_t, v_t, g_t, beta_t in zip(*(x.unbind(1) for x in (q, k, v, g, beta)), strict=True):
        state = g_t.exp()[..., None] * state
        write = beta_t[..., None] * (v_t - (k_t[..., None] * state).sum(dim=-2))
        state = state + k_t[..., None] * write[..., None, :]
        outputs.append((q_t[..., None] * state).sum(dim=-2)[:, None])
    return torch.cat(outputs, dim=1), state


def _zero_states(k: Tensor, v: Tensor, offsets: Tensor | Sequence[int] | None) -> Tensor:
    rows = len(k) if k.dim() == 4 else 1
    documents = rows if offsets is None else len(offsets) - 1
    return wide(k.new_zeros(documents, v.shape[-2], k.shape[-1], v.shape[-1]))


def over_documents(
    recur: Callable[..., tuple[Tensor, Tensor]],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    offsets: Tensor | Sequence[int] | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **activations: Any,
) -> tuple[Tensor, Tensor | None]:
    """Activates the inputs and runs a form of the recurrence on each document."""
    rows = [x if q.dim() == 4 else x[None] for x in (q, k, v, g, beta)]
    state = _zero_states(k, v, offsets)
    if initial_state is not None:
        state = initial_state.to(state.dtype)
    if offsets is None:
        out, state = recur(*activated(*rows, **activations), state)
    else:
        bounds = [int(offset) for offset in offsets]
        inputs = activated(*(x[:, : bounds[-1]] for x in rows), **activations)
        documents = [
            recur(*(x[:, start:end] for x in inputs), state[i, None])
            for i, (start, end) in enumerate(pairwise(bounds))
        ]
        padding = torch.zeros_like(rows[2][:, bounds[-1] :], dtype=state.dtype)
        out = torch.cat([*(out for out, _ in documents), padding], dim=1)
        state = torch.cat([state[:0], *(last for _, last in documents)])
    return out.reshape(v.shape).to(v.dtype), state if output_final_state else None


def kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Defines :func:`tercet.kda`."""
    return over_documents(_recur, q, k, v, g, beta, **options)


def kda_step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, **activations: Any
) -> tuple[Tensor, Tensor]:
    """Defines :func:`tercet.kda_step`."""
    inputs = activated(*(x[:, None] for x in (q, k, v, g, beta)), **activations)
    out, state = _recur(*inputs, state)
    return out[:, 0].to(v.dtype), state


@torch.no_grad()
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
    **activations: Any,
) -> KdaSummary:
    """Defines :func:`tercet.kda_summary`."""

    def run(v: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        states: dict[str, Any] = {"initial_state": state, "output_final_state": True}
        return kda(k if q is None else q, k, v, g, beta, offsets=offsets, **states, **activations)

    matrix = gradient = None
    if transition:
        identity = _zero_states(k, g, offsets) + torch.eye(k.shape[-1], device=k.device)
        _, matrix = run(torch.zeros_like(g), identity)
    if d_out is not None:
        with torch.enable_grad():
            zeros = _zero_states(k, d_out, offsets).requires_grad_()
            out, _ = run(torch.zeros_like(d_out, dtype=zeros.dtype), zeros)
            (gradient,) = torch.autograd.grad((out * d_out).sum() + 0 * zeros.sum(), zeros)
    return KdaSummary(None if v is None else run(v, None)[1], matrix, gradient)
