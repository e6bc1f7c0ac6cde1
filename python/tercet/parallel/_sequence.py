"""A sequence whose tokens are spread over the ranks of a process group."""

import itertools
from bisect import bisect_right
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from tercet.ops._common import check_tensor
from tercet.ops.key_ranges import Counts, KeyRanges, as_offsets
from tercet.parallel._gather import Gather

Layout = Literal["contiguous", "zigzag"]

_NAME = "ShardedSequence"


class Fragment(NamedTuple):
    """The tokens ``start <= t < stop`` of the whole sequence, which may be none.

    Attributes:
        rank: The rank in the group that holds them.
        row: Where they begin in that rank's shard.
    """

    start: int
    stop: int
    rank: int
    row: int

    @property
    def length(self) -> int:
        return self.stop - self.start


class Piece(NamedTuple):
    """The tokens ``start <= t < stop`` that one document has in one fragment: at least one.

    Attributes:
        fragment: The fragment's index among those of its rank.
        before, after: How many tokens the document has on either side.
    """

    start: int
    stop: int
    fragment: int
    before: int
    after: int


class ShardedSequence:
    """Says which tokens each rank holds. All ranks build it alike, and building sends nothing.

    The sequence is cut into fragments. A rank's shard is its fragments, joined in token order.

    Args:
        length: The tokens of the whole sequence, or of each batch row, padding included.
        group: The ranks that share it, by default all.
        layout: Of ``P`` ranks, ``"contiguous"`` gives rank ``r`` fragment ``r`` of ``P``.
            ``"zigzag"`` gives it ``r`` and ``2P - 1 - r`` of ``2P``, which evens out causal work.
        offsets: Cumulative document lengths with a leading zero, read on the host. Documents may be
            empty, and later tokens are padding. By default the sequence is one document.
        cuts: Cumulative fragment lengths, from 0 to ``length``. By default they are even.

    Attributes:
        rank, size: This rank's place in the group, and the group's size.
        all_fragments: Every rank's fragments, in token order.
        fragments: Those of this rank.
        local_length: The tokens of this rank.
        packed: Whether ``offsets`` were given.
    """

    def __init__(
        self,
        length: int,
        group: ProcessGroup | None = None,
        *,
        layout: Layout = "contiguous",
        offsets: Counts | None = None,
        cuts: Counts | None = None,
    ) -> None:
        _require(isinstance(length, int) and length >= 0, "length", "an int, at least 0", length)
        known = layout in ("contiguous", "zigzag")
        _require(known, "layout", "'contiguous' or 'zigzag'", repr(layout))
        self.length, self.group, self.layout = length, group, layout
        self.packed = offsets is not None
        self.offsets = (0, length) if offsets is None else _rising("offsets", offsets, length)
        self.rank, self.size = _place_in(group)

        owners = [*range(self.size), *(reversed(range(self.size)) if layout == "zigzag" else ())]
        count = len(owners)
        even = [length * i // count for i in range(count + 1)]
        self.cuts = _rising("cuts", even if cuts is None else cuts, length)
        complete = len(self.cuts) == count + 1 and self.cuts[-1] == length
        _require(complete, "cuts", f"{count + 1} numbers that end with {length}", list(self.cuts))

        fragments, rows = [], [0] * self.size
        for (start, stop), owner in zip(itertools.pairwise(self.cuts), owners, strict=True):
            fragments.append(Fragment(start, stop, owner, rows[owner]))
            rows[owner] += stop - start
        self.all_fragments = tuple(fragments)
        self.fragments = self.fragments_of(self.rank)
        self.local_length = rows[self.rank]

    def __repr__(self) -> str:
        return f"{_NAME}({self.length}, layout={self.layout!r}, rank {self.rank} of {self.size})"

    def fragments_of(self, rank: int) -> tuple[Fragment, ...]:
        """The fragments of a rank in the group: one if contiguous, and two if zigzag."""
        return tuple(fragment for fragment in self.all_fragments if fragment.rank == rank)

    def pieces(self, rank: int | None = None) -> tuple[Piece, ...]:
        """A rank's shard, by default this one's, cut where a document or a fragment ends.

        Only padding follows the last piece.
        """
        pieces = []
        for index, fragment in enumerate(self.fragments_of(self.rank if rank is None else rank)):
            first = bisect_right(self.offsets, fragment.start) - 1
            last = bisect_right(self.offsets, fragment.stop)
            for begin, end in itertools.pairwise(self.offsets[first : last + 1]):
                start, stop = max(begin, fragment.start), min(end, fragment.stop)
                if start < stop:
                    pieces.append(Piece(start, stop, index, start - begin, end - stop))
        return tuple(pieces)

    def local_offsets(self) -> tuple[int, ...]:
        """The cumulative lengths of :meth:`pieces`, with a leading zero."""
        return (0, *itertools.accumulate(piece.stop - piece.start for piece in self.pieces()))

    def tokens(self, device: torch.device | str | None = None) -> Tensor:
        """The int64 index in the whole sequence of each of this rank's tokens."""
        return torch.cat([torch.arange(f.start, f.stop, device=device) for f in self.fragments])

    def positions(self, device: torch.device | str | None = None) -> Tensor:
        """The int64 position in its document of each of this rank's tokens, as RoPE takes it."""
        tokens = self.tokens(device)
        offsets = as_offsets(_NAME, "offsets", self.offsets, tokens.device).long()
        return tokens - offsets[torch.searchsorted(offsets, tokens, right=True) - 1]

    def ranges(
        self, *, window: int | None = None, ratio: int = 1, device: torch.device | str | None = None
    ) -> KeyRanges:
        """The causal mask of this rank's queries over the keys of all ranks, in token order.

        The arguments are those of :meth:`KeyRanges.from_offsets`.
        """
        whole = KeyRanges.from_offsets(
            self.offsets, self.length, window=window, ratio=ratio, device=device
        )
        return KeyRanges(self.shard(whole.start, 0), self.shard(whole.end, 0), whole.max_keys)

    def divisor(self, rows: int = 1, ratio: int = 1) -> int:
        """The queries that see a key, on all ranks and in ``rows`` batch rows, but at least 1."""
        lengths = (end - begin for begin, end in itertools.pairwise(self.offsets))
        return max(rows * sum(max(length - ratio + 1, 0) for length in lengths), 1)

    def compressed(self, ratio: int) -> "ShardedSequence":
        """The sequence of rows that each stand for ``ratio`` tokens of one document.

        A row belongs to the fragment that holds its last token. Padding makes no rows, unless
        ``ratio`` is 1, which gives this sequence.
        """
        _require(isinstance(ratio, int) and ratio >= 1, "ratio", "an int, at least 1", ratio)
        if ratio == 1:
            return self
        counts = ((end - begin) // ratio for begin, end in itertools.pairwise(self.offsets))
        offsets = (0, *itertools.accumulate(counts))

        def rows_before(token: int) -> int:
            document = bisect_right(self.offsets, token) - 1
            return min(offsets[document] + (token - self.offsets[document]) // ratio, offsets[-1])

        return ShardedSequence(
            offsets[-1],
            self.group,
            layout=self.layout,
            offsets=offsets if self.packed else None,
            cuts=[rows_before(cut) for cut in self.cuts],
        )

    def shard(self, x: Tensor, dim: int) -> Tensor:
        """This rank's part of ``x``, which holds the whole sequence along ``dim``."""
        _check_length("shard", "x", x, dim, self.length, "the whole sequence")
        parts = [x.narrow(dim, fragment.start, fragment.length) for fragment in self.fragments]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim)

    def unshard(self, x: Tensor, dim: int) -> Tensor:
        """The whole sequence from every rank's shard ``x``.

        The gradient of a shard is summed over the ranks, in fp32, so all must run backward.
        """
        return self.start_unshard(x, dim).wait()

    def start_unshard(self, x: Tensor, dim: int) -> Gather:
        """:meth:`unshard`, whose result is ``.wait()``. Work between overlaps it in both passes."""
        check_shard("unshard", "x", x, dim, self)
        return Gather(x, dim, self)


def check_shard(operator: str, name: str, x: Tensor, dim: int, sequence: ShardedSequence) -> None:
    """Raises unless ``x`` has this rank's tokens along ``dim``."""
    what = f"the shard of rank {sequence.rank}"
    _check_length(operator, name, x, dim, sequence.local_length, what)


def check_sequence(operator: str, sequence: object) -> None:
    if not isinstance(sequence, ShardedSequence):
        raise TypeError(f"{operator}: sequence must be a {_NAME}, got {type(sequence).__name__}")


def _require(holds: bool, name: str, need: str, value: object) -> None:
    if not holds:
        raise ValueError(f"{_NAME}: {name} must be {need}, got {value}")


def _rising(name: str, counts: Counts, length: int) -> tuple[int, ...]:
    values: Sequence[int] = as_offsets(_NAME, name, counts, None).tolist()
    _require(values[0] == 0, f"{name}[0]", "0", values[0])
    for i, (before, value) in enumerate(itertools.pairwise(values), 1):
        _require(before <= value <= length, f"{name}[{i}]", f"from {before} to {length}", value)
    return tuple(values)


def _place_in(group: ProcessGroup | None) -> tuple[int, int]:
    if not dist.is_initialized():
        raise RuntimeError(f"{_NAME}: call torch.distributed.init_process_group first")
    need = "a ProcessGroup that holds this rank"
    _require(group is None or isinstance(group, ProcessGroup), "group", need, repr(group))
    return dist.get_rank(group), dist.get_world_size(group)


def _check_length(operator: str, name: str, x: Tensor, dim: int, length: int, what: str) -> None:
    check_tensor(operator, name, x)
    if not -x.dim() <= dim < x.dim() or x.shape[dim] != length:
        raise ValueError(
            f"{operator}: {name} must have the {length} rows of {what} in dimension {dim}, "
            f"got {list(x.shape)}"
        )
