"""Halos: the tokens just before each fragment, fetched from whichever ranks hold them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tercet.parallel import _transport
from tercet.parallel.sequence import ShardedSequence, check_sequence


def halo(x: Tensor, width: int, sequence: ShardedSequence, dim: int = -2) -> Tensor:
    """The ``width`` tokens before each of this rank's fragments, oldest first.

    A halo may span several ranks, and takes no notice of documents. Tokens before the sequence are
    zero. Gradients return to the tokens' ranks, so every rank's loss must depend on its result,
    even where that is all zeros.

    Args:
        x: This rank's shard, with its tokens along ``dim``.

    Returns:
        ``[fragments, *x.shape]``, with ``width`` in place of the tokens.
    """
    check_sequence("halo", sequence)
    sequence.check_shard("halo", "x", x, dim)
    if not isinstance(width, int) or width < 0:
        raise ValueError(f"halo: width must be an int, at least 0, got {width!r}")
    rows: Tensor = _Exchange.apply(x, dim % x.dim(), width, sequence)
    return rows.unflatten(0, (len(sequence.fragments), width)).movedim(1, dim % x.dim() + 1)


class _Run(NamedTuple):
    """Consecutive tokens: where they lie in their holder's shard, and in their reader's halos."""

    row: int
    slot: int
    length: int


def _runs(sequence: ShardedSequence, width: int, holder: int, reader: int) -> list[_Run]:
    runs = []
    for index, fragment in enumerate(sequence.fragments_of(reader)):
        first = fragment.start - width
        for held in sequence.fragments_of(holder):
            start, stop = max(first, held.start), min(fragment.start, held.stop)
            if start < stop:
                row, slot = held.row + start - held.start, index * width + start - first
                runs.append(_Run(row, slot, stop - start))
    return runs


def _trade(
    source: Tensor,
    sent: list[list[slice]],
    target: Tensor,
    received: list[list[slice]],
    sequence: ShardedSequence,
) -> None:
    """Sends rank ``r`` the rows ``sent[r]``, and adds what it sends to the rows ``received[r]``."""
    rows = torch.cat([source[:0], *(source[run] for runs in sent for run in runs)])
    rows = _transport.all_to_all(rows, _counts(sent), _counts(received), sequence.group).wait()
    for place in (target[run] for runs in received for run in runs):
        place += rows[: len(place)]
        rows = rows[len(place) :]


def _counts(runs_by_rank: list[list[slice]]) -> list[int]:
    return [sum(run.stop - run.start for run in runs) for runs in runs_by_rank]


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, width: int, sequence: ShardedSequence) -> Tensor:
        ranks, here = range(sequence.size), sequence.rank
        lent = (_runs(sequence, width, here, reader) for reader in ranks)
        borrowed = (_runs(sequence, width, holder, here) for holder in ranks)
        ctx.rows = [[slice(r.row, r.row + r.length) for r in runs] for runs in lent]
        ctx.slots = [[slice(r.slot, r.slot + r.length) for r in runs] for runs in borrowed]
        ctx.shape, ctx.dim, ctx.sequence = x.shape, dim, sequence
        tokens = x.movedim(dim, 0)
        halos = x.new_zeros((len(sequence.fragments) * width, *tokens.shape[1:]))
        _trade(tokens, ctx.rows, halos, ctx.slots, sequence)
        return halos

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_halos: Tensor) -> tuple[Tensor, None, None, None]:
        d_x = d_halos.new_zeros(ctx.shape)
        _trade(d_halos, ctx.slots, d_x.movedim(ctx.dim, 0), ctx.rows, ctx.sequence)
        return d_x, None, None, None
