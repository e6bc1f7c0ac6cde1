"""Turns the BSND and TND arguments of the Ascend entry points into native ones, with no host sync.

BSND is the native batched layout and TND the packed one, except that keys, indices and statistics
have an axis for the KV head, and that indices count from the first key of the query's document::

    queries = Queries.of(operator, layout, query, cu_seq_lens("cu_seq_lens_q", cu_seq_lens_q))
    kv = queries.without_head("cmp_kv", cmp_kv)
    mask = queries.mask(kv.shape[-2], cu_seq_lens("cu_seq_lens_cmp_kv", ...), ratio=4)
    sparse_attention(query, kv, mask.native_indices("cmp_sparse_indices", indices), mask.ranges)
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tercet.ops._common import check_tensor
from tercet.ops.key_ranges import Counts, KeyRanges, as_counts, as_offsets

MAX = 2**63 - 1
FULL, CAUSAL, BAND = 0, 3, 4
_MAX_RATIO = 128
_NO_LIMIT = 2**30


@dataclass(frozen=True, eq=False)
class QueryShard:
    """Stands in for the queries' bounds in a call that holds one rank's share of them.

    Attributes:
        bounds, count: The bounds, and ``S1`` or ``T1``, before context parallelism cut them.
        cuts: Applied in turn, these take this rank's queries from a last dimension of ``count``.
        origin: As for ``shard_seed``.
    """

    bounds: Counts | None
    count: int
    cuts: tuple[Callable[[Tensor], Tensor], ...]
    origin: tuple[int, int, int]

    def of(self, ranges: KeyRanges) -> KeyRanges:
        for cut in self.cuts:
            ranges = KeyRanges(cut(ranges.start), cut(ranges.end), ranges.max_keys)
        return ranges


@dataclass(frozen=True)
class Bounds:
    """An argument that bounds packed documents. BSND ignores it, and TND needs it."""

    name: str
    value: Counts | QueryShard | None
    leading_zero: bool

    def offsets(self, operator: str, device: torch.device) -> Tensor:
        value = self.value.bounds if isinstance(self.value, QueryShard) else self.value
        if value is None:
            raise ValueError(f"{operator}: {self.name} must be given, got None")
        if self.leading_zero:
            return as_offsets(operator, self.name, value, device)
        return pad(as_counts(operator, self.name, value, device), (1, 0))


def cu_seq_lens(name: str, value: Counts | None) -> Bounds:
    """Cumulative lengths with a leading zero."""
    return Bounds(name, value, leading_zero=True)


def actual_seq(name: str, value: Counts | None) -> Bounds:
    """Cumulative lengths without one."""
    return Bounds(name, value, leading_zero=False)


def check_mode(operator: str, name: str, mode: int, allowed: tuple[int, ...]) -> None:
    if mode not in allowed:
        raise ValueError(f"{operator}: {name} must be {' or '.join(map(str, allowed))}, got {mode}")


def check_backend(operator: str, backend: str) -> None:
    """The ``backend`` of the ``dsa_*`` functions names an Ascend library, and has no effect."""
    if backend not in ("cann", "omni"):
        raise ValueError(f"{operator}: backend must be 'cann' or 'omni', got {backend!r}")


def flattened(operator: str, name: str, tensor: Tensor, rank: int = 4) -> Tensor:
    """A BSND tensor as TND. It is a view unless B and S cannot share a stride."""
    check_tensor(operator, name, tensor)
    if tensor.dim() != rank:
        raise ValueError(
            f"{operator}: {name} must have {rank} dimensions, got {list(tensor.shape)}"
        )
    return tensor.flatten(0, 1)


@dataclass(frozen=True, eq=False)
class Queries:
    """The query side of one call: its shape and its documents."""

    operator: str
    shape: tuple[int, ...]  # (B, S1) or (T1,)
    device: torch.device
    offsets: Tensor | None  # None in BSND
    lengths: Tensor | None
    shard: QueryShard | None

    @staticmethod
    def of(
        operator: str,
        layout: str,
        query: Tensor,
        bounds: Bounds,
        seqused: Counts | None = None,
        name: str = "query",
    ) -> "Queries":
        """From a query of ``[B, S1, N, D]`` or ``[T1, N, D]``."""
        if layout not in ("BSND", "TND"):
            raise ValueError(f"{operator}: layout must be 'BSND' or 'TND', got {layout!r}")
        check_tensor(operator, name, query)
        if query.dim() != len(layout):
            raise ValueError(
                f"{operator}: {name} must have {len(layout)} dimensions in layout {layout}, "
                f"got {list(query.shape)}"
            )
        offsets = bounds.offsets(operator, query.device) if layout == "TND" else None
        shard = bounds.value if isinstance(bounds.value, QueryShard) else None
        unused = Queries(operator, tuple(query.shape[:-2]), query.device, offsets, None, shard)
        lengths = unused.per_document("seqused_q", seqused)
        return Queries(operator, unused.shape, query.device, offsets, lengths, shard)

    @property
    def packed(self) -> bool:
        return self.offsets is not None

    @property
    def documents(self) -> int:
        return self.shape[0] if self.offsets is None else self.offsets.shape[0] - 1

    def per_document(self, name: str, counts: Counts | None) -> Tensor | None:
        """A ``seqused_*`` or a residual, as int32 ``[B]`` on the queries' device."""
        if counts is None:
            return None
        tensor = as_counts(self.operator, name, counts, self.device)
        self._check_documents(name, tensor.shape[0])
        return tensor

    def key_offsets(self, bounds: Bounds) -> Tensor:
        offsets = bounds.offsets(self.operator, self.device)
        self._check_documents(bounds.name, offsets.shape[0] - 1)
        return offsets

    def without_head(self, name: str, tensor: Tensor) -> Tensor:
        """Keys ``[P, 1, D]``, or indices or a target ``[Q, 1, K]``, as a native view."""
        check_tensor(self.operator, name, tensor)
        if tensor.dim() != len(self.shape) + 2 or tensor.shape[-2] != 1:
            wanted = "[T, 1, D]" if self.packed else "[B, S, 1, D]"
            raise ValueError(f"{self.operator}: {name} must be {wanted}, got {list(tensor.shape)}")
        return tensor.squeeze(-2)

    def native_statistic(self, name: str, tensor: Tensor) -> Tensor:
        """``[B, N2, S1, N / N2]`` or ``[N2, T1, N / N2]`` as ``[Q, N]``: a view if N2 is 1 or N."""
        check_tensor(self.operator, name, tensor)
        if tensor.shape[:-3] + tensor.shape[-2:-1] != self.shape or tensor.dim() < 3:
            wanted = ", ".join(map(str, (*self.shape[:-1], "N2", self.shape[-1], "N / N2")))
            raise ValueError(
                f"{self.operator}: {name} must be [{wanted}], got {list(tensor.shape)}"
            )
        return tensor.transpose(-3, -2).flatten(-2)

    def lse(self, softmax_max: Tensor, softmax_sum: Tensor) -> Tensor:
        """The native log-sum-exp ``[Q, N]``, which is -inf for an empty row's (0, 0)."""
        top = self.native_statistic("softmax_max", softmax_max)
        total = self.native_statistic("softmax_sum", softmax_sum)
        if top.shape != total.shape:
            raise ValueError(
                f"{self.operator}: softmax_sum must be shaped like softmax_max, "
                f"{list(softmax_max.shape)}, got {list(softmax_sum.shape)}"
            )
        return top.detach() + total.detach().log()

    def used(self) -> Tensor:
        """Which queries are not padding, even if they see no key: bool, broadcasting to ``[Q]``."""
        ranges = self._ranges(self.shape[-1], self.offsets, None, None, causal=False)
        return ranges.end > ranges.start

    def mask(
        self,
        num_keys: int,
        bounds: Bounds,
        *,
        mode: int = CAUSAL,
        seqused: Tensor | None = None,
        ratio: int = 1,
        residual: Tensor | None = None,
        band: tuple[int, int] = (-1, -1),
    ) -> "Mask":
        """What these queries see of a tensor of ``num_keys`` rows (S2 or T2).

        Args:
            mode: One that :func:`check_mode` has passed.
            seqused, residual: The keys', from :meth:`per_document`.
            band: Mode 4's left and right limits; -1 removes one.
        """
        if not 1 <= ratio <= _MAX_RATIO:
            raise ValueError(
                f"{self.operator}: cmp_ratio must be from 1 to {_MAX_RATIO}, got {ratio}"
            )
        left, right = band if mode == BAND else (-1, 0)
        if min(left, right) < -1:
            raise ValueError(
                f"{self.operator}: the window's limits must be at least -1, got {(left, right)}"
            )
        keys = num_keys, self.key_offsets(bounds) if self.packed else None, seqused
        ranges = self._ranges(
            *keys,
            residual if mode == CAUSAL and ratio > 1 else None,
            causal=mode != FULL,
            window=left + 1 if 0 <= left < _NO_LIMIT else None,
            lookahead=min(right, _NO_LIMIT) if right >= 0 else _NO_LIMIT,
            ratio=ratio,
        )
        return Mask(self, ranges, keys if left >= 0 else None)

    def _ranges(
        self,
        num_keys: int,
        key_offsets: Tensor | None,
        key_lengths: Tensor | None,
        remainders: Tensor | None,
        *,
        causal: bool,
        window: int | None = None,
        lookahead: int = 0,
        ratio: int = 1,
    ) -> KeyRanges:
        shared: dict[str, Any] = {
            "key_lengths": key_lengths,
            "remainders": remainders,
            "causal": causal,
            "window": window,
            "lookahead": lookahead,
            "ratio": ratio,
            "device": self.device,
        }
        count = self.shape[-1] if self.shard is None else self.shard.count
        if self.offsets is None:
            ranges = KeyRanges.from_lengths(self.lengths, count, num_keys, **shared)
        else:
            ranges = KeyRanges.from_offsets(
                self.offsets, count, key_offsets=key_offsets, lengths=self.lengths, **shared
            )
        return ranges if self.shard is None else self.shard.of(ranges)

    def _check_documents(self, name: str, count: int) -> None:
        if count != self.documents:
            raise ValueError(
                f"{self.operator}: {name} must describe {self.documents} documents, got {count}"
            )


@dataclass(frozen=True, eq=False)
class Mask:
    """The visible rows of one key tensor, and the meaning of indices into it."""

    queries: Queries
    ranges: KeyRanges
    # Where a window hides a document's first key, the keys' size, offsets and lengths.
    _windowed_keys: tuple[int, Tensor | None, Tensor | None] | None

    def native_indices(
        self, name: str, indices: Tensor, topk_length: Tensor | None = None
    ) -> Tensor:
        """``[Q, 1, K]`` as native ``[Q, K]``, cut to ``topk_length`` ``[Q, 1]``.

        In BSND without ``topk_length`` this is a view.
        """
        operator, shape = self.queries.operator, self.queries.shape
        rows = self.queries.without_head(name, indices)
        if rows.dtype != torch.int32 or rows.shape[:-1] != shape:
            raise ValueError(
                f"{operator}: {name} must be int32 [{', '.join(map(str, shape))}, 1, K], "
                f"got {str(indices.dtype).removeprefix('torch.')} {list(indices.shape)}"
            )
        if self.queries.packed:  # -1 becomes a key before the document, which is dead too
            first = self._first_keys()
            rows = (rows + first).masked_fill_(rows >= self.ranges.end[:, None] - first, -1)
        if topk_length is not None:
            length_name = name.replace("sparse_indices", "topk_length")
            check_tensor(operator, length_name, topk_length)
            if topk_length.shape != (*shape, 1):
                raise ValueError(
                    f"{operator}: {length_name} must be {[*shape, 1]}, "
                    f"got {list(topk_length.shape)}"
                )
            slots = torch.arange(rows.shape[-1], dtype=torch.int32, device=rows.device)
            rows = torch.where(slots < topk_length, rows, -1)
        return rows

    def document_indices(self, picks: Tensor) -> Tensor:
        """``index_topk``'s fresh result, changed in place, as ``[Q, 1, K]``."""
        if self.queries.packed:
            picks = picks.sub_(self._first_keys()).clamp_(min=-1)
        return picks.unsqueeze(-2)

    def _first_keys(self) -> Tensor:
        """The first key of each query's document, ``[T1, 1]``."""
        if self._windowed_keys is None:
            return self.ranges.start[:, None]
        return self.queries._ranges(*self._windowed_keys, None, causal=False).start[:, None]
