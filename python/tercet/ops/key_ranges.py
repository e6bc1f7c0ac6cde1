"""The mask: one range of visible keys per query."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tercet._backends import launch
from tercet.ops._common import check_tensor, register, unit_stride
from tercet.ops._distribute import distributable

Counts = Tensor | Sequence[int]


@dataclass(frozen=True, eq=False)
class KeyRanges:
    """Query ``t`` sees the key rows ``start[t] <= j < end[t]``.

    Attributes:
        start, end: int32 ``[T]``, shared by every batch row, or ``[B, T]``. A query whose range is
            empty is padding: its inputs are ignored, and its results and gradients are zero.
        max_keys: An upper bound on the length of a range, where one is known. It only steers
            defaults, never the mask.
    """

    start: Tensor
    end: Tensor
    max_keys: int | None = None

    @staticmethod
    def causal(
        num_queries: int,
        num_keys: int | None = None,
        *,
        window: int | None = None,
        ratio: int = 1,
        device: torch.device | str | None = None,
    ) -> "KeyRanges":
        """The causal mask of one document, aligned so that the last query sees the last key.

        Args:
            num_keys: Defaults to ``num_queries // ratio``.
            window: Keeps only this many of each query's newest keys.
            ratio: The tokens that one key stands for. A key is visible once its last token is.
        """
        return KeyRanges.from_lengths(
            None, num_queries, num_keys, window=window, ratio=ratio, device=device
        )

    @staticmethod
    @distributable
    def from_lengths(
        lengths: Counts | None,
        num_queries: int,
        num_keys: int | None = None,
        *,
        key_lengths: Counts | None = None,
        remainders: Counts | None = None,
        causal: bool = True,
        window: int | None = None,
        lookahead: int = 0,
        ratio: int = 1,
        device: torch.device | str | None = None,
    ) -> "KeyRanges":
        """The mask of a batch with one document in each row. Never waits for the GPU.

        Args:
            lengths: How many of each row's first queries are used; the rest are padding. None
                uses them all.
            num_queries, num_keys: The sizes of a row, padding included. Without ``num_keys``,
                the keys are made from the queries: one for every ``ratio``.
            key_lengths: As ``lengths``, for keys.
            remainders: Each document's tokens after its last key, below ``ratio``. The default is
                exact if every token is a query, and never shows the future.
            causal: Whether each document is masked as in :meth:`causal`, or fully visible.
            lookahead: Also shows this many keys after the query's own, on top of ``window``.
            device: Defaults to the device of the tensors given.
        """
        _check_sizes(num_queries, num_keys, window, lookahead, ratio)
        given = [x for x in (lengths, key_lengths, remainders) if isinstance(x, Tensor)]
        anchor = torch.empty(0, device=given[0].device if given and device is None else device)
        used = _used(lengths, key_lengths, remainders, num_keys is None, ratio, anchor.device)
        sizes = num_queries, num_queries // ratio if num_keys is None else num_keys
        bounds = _key_ranges(
            anchor, None, None, *used, *sizes, causal, window or 0, lookahead, ratio
        )
        return KeyRanges(*bounds, window and window + lookahead)

    @staticmethod
    @distributable
    def from_offsets(
        offsets: Counts,
        num_queries: int,
        *,
        key_offsets: Counts | None = None,
        lengths: Counts | None = None,
        key_lengths: Counts | None = None,
        remainders: Counts | None = None,
        causal: bool = True,
        window: int | None = None,
        lookahead: int = 0,
        ratio: int = 1,
        device: torch.device | str | None = None,
    ) -> "KeyRanges":
        """The mask of packed documents, each seeing only its own keys. Never waits for the GPU.

        Args:
            offsets: Cumulative query counts with a leading zero: documents of 3 and 5 tokens give
                ``[0, 3, 8]``. Documents may be empty. Queries past the last offset are padding.
            num_queries: The packed length, padding included.
            key_offsets: The same for keys. By default a document has ``length // ratio`` keys.
            lengths, key_lengths, remainders, causal, lookahead: As in :meth:`from_lengths`.
            device: Defaults to the device of ``offsets``.
        """
        _check_sizes(num_queries, None, window, lookahead, ratio)
        offsets = as_offsets("key_ranges", "offsets", offsets, device)
        used = _used(lengths, key_lengths, remainders, key_offsets is None, ratio, offsets.device)
        if key_offsets is not None:
            key_offsets = as_offsets("key_ranges", "key_offsets", key_offsets, offsets.device)
        elif ratio == 1:
            key_offsets = offsets
        else:
            keys = offsets.diff(prepend=offsets[:1]) // ratio
            key_offsets = keys.cumsum(0, dtype=torch.int32)
        bounds = _key_ranges(
            offsets,
            offsets,
            key_offsets,
            *used,
            num_queries,
            0,
            causal,
            window or 0,
            lookahead,
            ratio,
        )
        return KeyRanges(*bounds, window and window + lookahead)

    def to(self, device: torch.device | str) -> "KeyRanges":
        """The same mask on another device."""
        return KeyRanges(self.start.to(device), self.end.to(device), self.max_keys)


def bounds_of(operator: str, ranges: KeyRanges | None) -> tuple[Tensor | None, Tensor | None]:
    """The two tensors that stand for a mask in a registered op."""
    if ranges is None:
        return None, None
    if not isinstance(ranges, KeyRanges):
        raise TypeError(f"{operator}: ranges must be a KeyRanges, got {type(ranges).__name__}")
    check_tensor(operator, "ranges.start", ranges.start)
    check_tensor(operator, "ranges.end", ranges.end)
    return ranges.start, ranges.end


def _check_sizes(
    num_queries: int, num_keys: int | None, window: int | None, lookahead: int, ratio: int
) -> None:
    for name, size, least in (
        ("num_queries", num_queries, 0),
        ("num_keys", num_keys, 0),
        ("window", window, 1),
        ("lookahead", lookahead, 0),
        ("ratio", ratio, 1),
    ):
        if size is not None and not least <= size <= 2**30:
            raise ValueError(f"key_ranges: {name} must be from {least} to {2**30}, got {size}")


def _used(
    lengths: Counts | None,
    key_lengths: Counts | None,
    remainders: Counts | None,
    keys_follow_queries: bool,
    ratio: int,
    device: torch.device,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    def convert(name: str, counts: Counts | None) -> Tensor | None:
        return None if counts is None else as_counts("key_ranges", name, counts, device)

    queries, keys = convert("lengths", lengths), convert("key_lengths", key_lengths)
    if keys_follow_queries and keys is None and queries is not None:
        keys = queries // ratio
    return queries, keys, convert("remainders", remainders)


def as_counts(
    operator: str,
    name: str,
    counts: Counts,
    device: torch.device | str | None,
    extra: int = 0,
) -> Tensor:
    """A number for each document, and ``extra`` more, as the int32 tensor that C++ takes."""
    try:
        tensor = torch.as_tensor(counts)
    except (TypeError, ValueError, RuntimeError):
        got = reprlib.repr(counts)
        raise TypeError(
            f"{operator}: {name} must be a tensor or a list of integers, got {got}"
        ) from None
    if not isinstance(counts, Tensor) and not extra and tensor.numel() == 0:
        tensor = tensor.int()
    if tensor.dim() != 1 or len(tensor) < extra or tensor.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{operator}: {name} must be int32 or int64 [documents{' + 1' * extra}], "
            f"got {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
        )
    if tensor.dtype == torch.int64:  # saturate, so that an oversized number stays an invalid one
        limits = torch.iinfo(torch.int32)
        tensor = tensor.clamp(limits.min, limits.max).int()
    if device is None:
        return tensor
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.clone().to(device, non_blocking=True)  # the caller may reuse pinned memory
    return tensor.to(device)


def as_offsets(
    operator: str, name: str, offsets: Counts, device: torch.device | str | None
) -> Tensor:
    """Cumulative lengths as the int32 tensor that the C++ API takes."""
    return as_counts(operator, name, offsets, device, extra=1)


def _allocate(
    anchor: Tensor,
    offsets: Tensor | None,
    key_offsets: Tensor | None,
    lengths: Tensor | None,
    key_lengths: Tensor | None,
    remainders: Tensor | None,
    num_queries: int,
    *_: object,
) -> tuple[Tensor, Tensor]:
    given = [x for x in (lengths, key_lengths, remainders) if x is not None]
    batch = given[0].shape if given and offsets is None else ()
    start = anchor.new_empty((*batch, num_queries), dtype=torch.int32)
    return start, torch.empty_like(start)


@register("key_ranges", fake=_allocate)
def _key_ranges(
    anchor: Tensor,  # gives the device
    offsets: Tensor | None,
    key_offsets: Tensor | None,
    lengths: Tensor | None,
    key_lengths: Tensor | None,
    remainders: Tensor | None,
    num_queries: int,
    num_keys: int,
    causal: bool,
    window: int,
    lookahead: int,
    ratio: int,
) -> tuple[Tensor, Tensor]:
    used = lengths, key_lengths, remainders
    start, end = _allocate(anchor, offsets, key_offsets, *used, num_queries)
    documents = unit_stride(offsets), unit_stride(key_offsets), num_keys, *map(unit_stride, used)
    shape = causal, window, lookahead, ratio
    launch("key_ranges", None, anchor.device, *documents, *shape, start, end)
    return start, end
