"""Where a batch's documents lie. The patched layers get this in place of a ``[T, T]`` mask."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tercet.integrations.transformers._training import Losses
from tercet.ops.compress_kv import compress_kv
from tercet.ops.key_ranges import KeyRanges


class Groups(NamedTuple):
    """Each document cut into groups of ``ratio`` tokens, which are pooled into one key each.

    Key ``s`` of a row is the group that holds token ``s * ratio``. Every whole group holds exactly
    one such token, so a document's keys are consecutive wherever it starts. No query sees the
    other keys.
    """

    ranges: KeyRanges  #: The keys that each query sees.
    positions: Tensor  #: ``[B, S]``: where each group starts, unless an earlier call ended it.


class Documents:
    """One call's ``T`` new tokens, which follow ``past`` cached ones.

    Attributes:
        live: ``[B, T]``: whether a token is not padding.
        first: ``[B, T]``: the first token of its document, counting the cached ones.
        packed: Whether any row has more than one document.
        losses: Collects the indexers' losses, if they are being trained.
    """

    def __init__(
        self, inputs: Tensor, mask: Tensor | None, positions: Tensor | None, past: int
    ) -> None:
        batch, length = inputs.shape[:2]
        self.past, self.total, self.padded = past, past + length, mask is not None
        _check_shape("attention_mask", mask, (batch,), self.total)
        _check_shape("position_ids", positions, (batch, 1), length)
        tokens = torch.arange(self.total, device=inputs.device)
        live = (tokens >= 0).expand(batch, -1) if mask is None else mask.to(inputs.device).bool()
        self._tokens = tokens[past:].expand(batch, -1)
        self._positions = self._tokens if positions is None else positions.expand(batch, -1)

        after_live = pad(live[:, :-1], (1, 0))
        begins = live & ~after_live
        resumes = begins & (begins.cumsum(1) > 1) & ~pad(self._positions == 0, (past, 0))
        begins |= live & pad(self._positions.diff() != 1, (past + 1, 0))
        holes, packed, self._count = False, False, batch
        if mask is not None or positions is not None:
            facts = resumes.any(), (begins.sum(1) > 1).any(), begins.sum()
            holes, packed, self._count = torch.stack(facts).tolist()
        self.packed = bool(packed)
        if holes:
            raise ValueError(
                "patched model: attention_mask must not have padding inside a document, got some "
                f"in row {int(resumes.any(1).nonzero()[0])}; pad on the left to generate"
            )
        self._firsts = tokens.where(begins, 0).cummax(1).values
        self._edges = (begins | (live != after_live) | (tokens == past))[:, past:]
        self.live, self.first = live[:, past:], self._firsts[:, past:]
        self.losses: Losses | None = None
        self._groups: dict[int, Groups] = {}
        self._pieces: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    @functools.cached_property
    def offsets(self) -> Tensor:
        """Cuts the flattened batch into documents and runs of padding."""
        return pad(self._edges.flatten(), (0, 1), value=True).nonzero().flatten().int()

    @functools.cached_property
    def lengths(self) -> list[int]:
        """The sizes of the pieces that :attr:`offsets` cuts."""
        return self.offsets.diff().tolist()

    @functools.cached_property
    def causal(self) -> KeyRanges:
        """Each query sees its document up to itself."""
        return self._ranges(self.first, self._tokens + 1, self.total)

    def window(self, size: int, num_keys: int) -> KeyRanges:
        """Each query sees its newest ``size`` tokens, of which only a row's last are kept."""
        dropped, end = self.total - num_keys, self._tokens + 1
        return self._ranges(self.first.maximum(end - size) - dropped, end - dropped, size)

    def groups(self, ratio: int) -> Groups:
        """A query sees a group of its document once it has seen the group's last token."""
        if ratio not in self._groups:
            anchors = torch.arange(0, self.total, ratio, device=self.first.device)
            firsts = self._firsts[:, ::ratio]
            starts = anchors - (anchors - firsts) % ratio
            new = (starts - self.past).clamp(min=0)
            positions = self._positions.gather(1, new) - (self.past + new - starts)
            start = (self.first + ratio - 1) // ratio
            end = start + (self._tokens + 1 - self.first) // ratio
            ranges = self._ranges(start, end, len(anchors))
            self._groups[ratio] = Groups(ranges, positions)
        return self._groups[ratio]

    def compress(
        self, x: Tensor, logits: Tensor, bias: Tensor, overlap: bool = False, first_key: int = 0
    ) -> Tensor:
        """The keys of :meth:`groups` from ``first_key`` on, pooled from each row's last tokens."""
        (batch, length, _), ratio = x.shape, len(bias)
        dropped = self.total - length
        lost = -(-dropped // ratio)
        keys = -(-self.total // ratio) - lost
        if (ratio, dropped) not in self._pieces:
            offsets = self._cut_for_groups(ratio, dropped)
            rows, tokens = offsets // length, offsets % length + dropped
            self._pieces[ratio, dropped] = (
                offsets,
                rows * keys + (tokens + ratio - 1) // ratio - lost,
            )
        offsets, key_offsets = self._pieces[ratio, dropped]
        pooled, _ = compress_kv(
            x.flatten(0, 1),
            logits.flatten(0, 1),
            bias,
            ratio=ratio,
            overlap=overlap,
            offsets=offsets,
            key_offsets=key_offsets,
            num_keys=batch * keys,
        )
        return pooled.view(batch, keys, pooled.shape[1])[:, first_key - lost :]

    def _cut_for_groups(self, ratio: int, dropped: int) -> Tensor:
        """Offsets at each row's first kept token, its first kept group, and each document."""
        tokens = torch.arange(dropped, self.total, device=self.first.device)
        place = tokens - self._firsts[:, dropped:]
        cuts = (
            (place == 0) | (tokens == dropped) | (place % ratio == 0) & (tokens < dropped + ratio)
        )
        # Counting the cuts would wait for the GPU. Spare offsets make empty pieces at the end.
        numbers = torch.arange(1, self._count + 2 * len(cuts) + 2, device=cuts.device)
        return torch.searchsorted(cuts.flatten().cumsum(0), numbers, out_int32=True)

    def _ranges(self, start: Tensor, end: Tensor, max_keys: int) -> KeyRanges:
        sees = self.live & (end > start)
        return KeyRanges(start.where(sees, 0).int(), end.where(sees, 0).int(), max_keys)


def _check_shape(name: str, given: object, rows: tuple[int, ...], length: int) -> None:
    found = list(given.shape) if isinstance(given, Tensor) else type(given).__name__
    if given is not None and found not in [[count, length] for count in rows]:
        raise ValueError(f"patched model: {name} must be {[rows[0], length]}, got {found}")
