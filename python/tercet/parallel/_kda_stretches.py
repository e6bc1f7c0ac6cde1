"""Cuts a shard where KDA's state enters it from another rank, or leaves it for one."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from tercet.parallel._sequence import ShardedSequence


class Stretch(NamedTuple):
    """The rows ``start <= t < stop`` of a shard: part of one document, or whole documents.

    Attributes:
        before, after: The ranks in the group that hold the document's neighbouring tokens, if any.
        offsets: Those of whole documents, counted from ``start``. None if there is just one.
    """

    start: int
    stop: int
    before: int | None = None
    after: int | None = None
    offsets: tuple[int, ...] | None = None

    def source(self, backward: bool) -> int | None:
        """The rank that sends this stretch a state, or in the backward pass a state's gradient."""
        return self.after if backward else self.before

    def target(self, backward: bool) -> int | None:
        return self.source(not backward)


def cut_shard(sequence: ShardedSequence) -> list[Stretch]:
    """This rank's stretches, in token order. There is at least one."""
    held = (fragment for fragment in sequence.all_fragments if fragment.length)
    turns = [list(fragments) for _, fragments in groupby(held, lambda fragment: fragment.rank)]
    ranks = [None, *(turn[0].rank for turn in turns), None]
    stretches = []
    for i, turn in enumerate(turns):
        first, last = turn[0], turn[-1]
        if first.rank == sequence.rank:
            tokens = range(first.start, last.stop)
            stretches += cut_tokens(tokens, sequence.offsets, ranks[i], ranks[i + 2], first.row)
    return stretches or [Stretch(0, 0)]


def cut_tokens(
    tokens: range, offsets: Sequence[int], before: int | None, after: int | None, row: int = 0
) -> list[Stretch]:
    """The stretches of consecutive tokens of a sequence, which a shard holds from ``row`` on."""
    shift, end = row - tokens.start, row + len(tokens)
    inside = offsets[bisect_left(offsets, tokens.start) : bisect_right(offsets, tokens.stop)]
    bounds = [offset + shift for offset in dict.fromkeys(inside)]
    continues = tokens.stop < offsets[-1]
    if not bounds:
        return [Stretch(row, end, before, after) if continues else Stretch(row, end, offsets=(0,))]

    first, last = bounds[0], bounds[-1] if continues else end
    within = None if bounds == [first, last] else tuple(bound - first for bound in bounds)
    parts = (
        Stretch(row, first, before=before),
        Stretch(first, last, offsets=within),
        Stretch(last, end, after=after),
    )
    return [part for part in parts if part.start < part.stop] or [Stretch(row, end)]
