"""KDA a chunk of tokens at a time: equal to the recurrence up to rounding, and much quicker."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tercet.reference.kda import over_documents


def chunked_kda(
    *tokens: Tensor, chunk: int = 64, block: int = 16, **arguments: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes the arguments of ``tercet.reference.kda``.

    The decay over half a ``block`` of tokens must fit the type, as must its inverse. Blocks of 16
    take gates down to -5 in fp32 and -80 in float64, and blocks of 1 take any.
    """
    recur = functools.partial(_recur, chunk=chunk, block=block)
    q = tokens[0] if tokens else arguments["q"]
    with torch.autocast(q.device.type, enabled=False):
        return over_documents(recur, *tokens, **arguments)


def _overlaps(q: Tensor, k: Tensor, total: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Each query, and each key, times the decayed keys before it in its chunk."""
    position = torch.arange(k.shape[-2], device=k.device)
    later_block = position[::block, None] + block <= position
    blocks = torch.unflatten(total, -2, (-1, block))
    middle = blocks[..., block // 2, None, :]
    since_middle = (blocks - middle).exp()
    until_middle = (middle - total[..., None, :, :]).masked_fill(later_block[..., None], 0).exp()
    keys = (k[..., None, :, :] * until_middle).mT

    def times_keys(x: Tensor) -> Tensor:
        return torch.flatten(torch.unflatten(x, -2, (-1, block)) * since_middle @ keys, -3, -2)

    return times_keys(q).tril(), times_keys(k).tril(-1)


def _recur(*inputs: Tensor, chunk: int, block: int) -> tuple[Tensor, Tensor]:
    q, k, v, g, beta, state = inputs
    length = q.shape[1]
    if length == 0:
        return v, state

    def in_chunks(x: Tensor) -> Tensor:  # [chunks, B, H, chunk, width]
        x = functional.pad(x, (0, 0, 0, 0, 0, -length % chunk))
        return torch.unflatten(x, 1, (-1, chunk)).permute(1, 0, 3, 2, 4).contiguous()

    q, k, v, g, beta = map(in_chunks, (q, k, v, g, beta[..., None]))
    total = g.cumsum(dim=-2)
    from_start, last = total.exp(), total[..., -1:, :]
    query_overlaps, key_overlaps = _overlaps(q, k, total, block)
    identity = torch.eye(chunk, dtype=k.dtype, device=k.device)
    inverse = torch.linalg.solve_triangular(
        beta * key_overlaps, identity, upper=False, unitriangular=True
    )
    mixing = inverse * beta.mT
    steps = mixing @ v, mixing @ (k * from_start), (k * (last - total).exp()).mT, last.exp().mT

    states, writes = [], []
    for values, keys, keys_to_end, decay in zip(*steps, strict=True):
        states.append(state)
        writes.append(values - keys @ state)
        state = torch.addcmul(keys_to_end @ writes[-1], decay, state)
    out = (q * from_start) @ torch.stack(states) + query_overlaps @ torch.stack(writes)
    return out.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length], state
