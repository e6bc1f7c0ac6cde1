"""Halos: the tokens just before each fragment, fetched from whichever ranks hold them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tercet.ops._common import check_tensor
from tercet.ops.key_ranges import as_offsets
from tercet.parallel import _transport
from tercet.parallel._sequence import ShardedSequence, check_sequence, check_shard


def halo(x: Tensor, width: int, sequence: ShardedSequence, *, dim: int = -2) -> Tensor:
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
    check_shard("halo", "x", x, dim, sequence)
    if not isinstance(width, int) or width < 0:
        raise ValueError(f"halo: width must be an int, at least 0, got {width!r}")
    rows: Tensor = _Exchange.apply(x, dim % x.dim(), width, sequence)
    return torch.unflatten(rows, 0, (len(sequence.fragments), width)).movedim(1, dim % x.dim() + 1)


def token_groups(
    x: Tensor, ratio: int, sequence: ShardedSequence, *, span: int | None = None
) -> Tensor:
    """The tokens that a compressor pools into this rank's rows of ``sequence.compressed(ratio)``.

    Args:
        x: This rank's shard, ``[T, C]`` or ``[B, T, C]``.
        span: How many tokens a row reads, up to its last: by default ``ratio``. Those before its
            document are zero.

    Returns:
        ``[rows, span, C]``, after ``B`` if ``x`` has it.
    """
    check_tensor("token_groups", "x", x, (2, 3))
    check_sequence("token_groups", sequence)
    check_shard("token_groups", "x", x, -2, sequence)
    span = ratio if span is None else span
    check_positive("token_groups", ratio=ratio, span=span)
    # A row's document, and its position there, give its last token.
    compressed, tokens = sequence.compressed(ratio), sequence.tokens(x.device)
    starts = as_offsets("token_groups", "offsets", sequence.offsets, x.device)
    first_rows = as_offsets("token_groups", "offsets", compressed.offsets, x.device).long()
    document = torch.searchsorted(first_rows, compressed.tokens(x.device), right=True) - 1
    position = (compressed.positions(x.device) + 1) * ratio - 1
    last = torch.searchsorted(tokens, starts[document] + position)[:, None]

    joined, rows = with_halos(x, span - 1, sequence)
    distance = torch.arange(span - 1, -1, -1, device=x.device)
    in_document = distance <= position[:, None]
    return joined[..., rows[last] - distance, :].where(in_document[..., None], 0)


def with_halos(x: Tensor, width: int, sequence: ShardedSequence) -> tuple[Tensor, Tensor]:
    """``[(B,) T, C]`` with each fragment after its halo, and the row that each token has there."""
    parts, rows = [], []
    halos = halo(x, width, sequence)
    for index, (fragment, before) in enumerate(zip(sequence.fragments, halos, strict=True)):
        parts += [before, x.narrow(-2, fragment.row, fragment.length)]
        first = fragment.row + (index + 1) * width
        rows.append(torch.arange(first, first + fragment.length, device=x.device))
    return torch.cat(parts, -2), torch.cat(rows)


def check_positive(operator: str, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{operator}: {name} must be an int, at least 1, got {size!r}")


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
