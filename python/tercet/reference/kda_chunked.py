"""Kimi Delta Attention in plain PyTorch, a chunk of tokens at a time.

It equals :func:`tercet.reference.kda` up to rounding, and is fast enough to train a model with.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tercet.reference.kda import activated

_CHUNK = 32


def chunked_kda(
    *tokens: Tensor,
    offsets: Tensor | Sequence[int] | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **activations: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes the arguments of :func:`tercet.reference.kda`."""
    _, k, v, _, _ = tokens
    rows = [x if k.dim() == 4 else x[None] for x in tokens]
    bounds = [0, k.shape[-3]] if offsets is None else torch.as_tensor(offsets).tolist()
    with torch.autocast(k.device.type, enabled=False):
        inputs = activated(*(x[:, : bounds[-1]] for x in rows), **activations)
        batch, _, heads, key_dim = inputs[1].shape
        states = inputs[1].new_zeros(batch * (len(bounds) - 1), heads, key_dim, v.shape[-1])
        if initial_state is not None:
            states = initial_state.to(states.dtype)
        out, final = torch.zeros_like(rows[2], dtype=states.dtype), states.clone()
        for i, (start, end) in enumerate(pairwise(bounds)):
            if start < end:
                own = slice(i * batch, (i + 1) * batch)
                out[:, start:end], final[own] = _run(
                    states[own], *(x[:, start:end] for x in inputs)
                )
    return out.view(v.shape).to(v.dtype), final if output_final_state else None


def _run(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Batched, activated inputs to the output and the last state."""
    q, k, v, g, beta = (_in_chunks(x) for x in (*inputs[:4], inputs[4][..., None]))
    total = g.cumsum(dim=-2)
    from_start, to_end = total.exp(), (total[..., -1:, :] - total).exp()
    # Decays are taken pair by pair, as exp(-total) would overflow.
    causal = torch.ones(_CHUNK, _CHUNK, dtype=torch.bool, device=q.device).tril()[..., None]
    between = (total[..., None, :] - total[..., None, :, :]).where(causal, -torch.inf).exp()
    reads, overlaps = ((between * k[..., None, :, :]) @ torch.stack([q, k], dim=-1)).unbind(-1)
    targets = beta * torch.cat([k * from_start, v], dim=-1)
    solved = torch.linalg.solve_triangular(
        (beta * overlaps).tril(-1), targets, upper=False, unitriangular=True
    )
    w, u = solved.split([k.shape[-1], v.shape[-1]], dim=-1)

    entering, writes = [], []
    steps = w, u, (k * to_end).mT, from_start[..., -1:, :].mT
    for w_c, u_c, k_c, decay in zip(*(x.unbind(2) for x in steps), strict=True):
        entering.append(state)
        writes.append(u_c - w_c @ state)
        state = decay * state + k_c @ writes[-1]
    out = (q * from_start) @ torch.stack(entering, dim=2) + reads @ torch.stack(writes, dim=2)
    return out.flatten(2, 3).transpose(1, 2)[:, : inputs[0].shape[1]], state


def _in_chunks(x: Tensor) -> Tensor:
    """``[B, T, H, D]`` as ``[B, H, chunks, tokens, D]``. Added zeros leave the state as it is."""
    padded = functional.pad(x.transpose(1, 2), (0, 0, 0, -x.shape[1] % _CHUNK))
    return torch.unflatten(padded, 2, (-1, _CHUNK))
