"""Kimi Delta Attention in plain PyTorch, a chunk of tokens at a time.

It equals :func:`tercet.reference.kda` up to rounding, and is fast enough to train a model with.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tercet.reference.kda import over_documents

_CHUNK = 32


def chunked_kda(*tokens: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
    """Takes the arguments of :func:`tercet.reference.kda`, with gates of any strength."""
    with torch.autocast(tokens[0].device.type, enabled=False):
        return over_documents(_recur, *tokens, **options)


def _recur(*inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Batched, activated inputs and the first state, to the output and the last state."""
    length, state = inputs[0].shape[1], inputs[5]
    if length == 0:
        return inputs[2], state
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
        state = torch.addcmul(k_c @ writes[-1], decay, state)
    out = (q * from_start) @ torch.stack(entering, dim=2) + reads @ torch.stack(writes, dim=2)
    return out.flatten(2, 3).transpose(1, 2)[:, :length], state


def _in_chunks(x: Tensor) -> Tensor:
    """``[B, T, H, D]`` as ``[B, H, chunks, tokens, D]``. Added zeros leave the state as it is."""
    padded = functional.pad(x.transpose(1, 2), (0, 0, 0, -x.shape[1] % _CHUNK))
    return torch.unflatten(padded, 2, (-1, _CHUNK))
