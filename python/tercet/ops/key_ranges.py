"""The mask: one range of visible keys per query."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tercet._backends import launch
from tercet.ops._common import check_tensor, register, unit_stride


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
        _check_sizes(num_queries, window, ratio)
        if num_keys is None:
            num_keys = num_queries // ratio
        anchor = torch.empty(0, device=device)
        bounds = _key_ranges(anchor, None, None, num_queries, num_keys, True, window or 0, ratio)
        return KeyRanges(*bounds, window)

    @staticmethod
    def from_offsets(
        offsets: Tensor | Sequence[int],
        num_queries: int,
        *,
        key_offsets: Tensor | Sequence[int] | None = None,
        causal: bool = True,
        window: int | None = None,
        ratio: int = 1,
        device: torch.device | str | None = None,
    ) -> "KeyRanges":
        """The mask of packed documents, each seeing only its own keys. Never reads the host.

        Args:
            offsets: Cumulative query counts with a leading zero: documents of 3 and 5 tokens give
                ``[0, 3, 8]``. Documents may be empty. Queries past the last offset are padding.
            num_queries: The packed length, padding included.
            key_offsets: The same for keys. By default a document has ``length // ratio`` keys.
            causal: Whether each document is masked as in :meth:`causal`, or fully visible.
            device: Defaults to the device of ``offsets``.
        """
        _check_sizes(num_queries, window, ratio)
        offsets = as_offsets("key_ranges", "offsets", offsets, device)
        if key_offsets is not None:
            key_offsets = as_offsets("key_ranges", "key_offsets", key_offsets, offsets.device)
        elif ratio == 1:
            key_offsets = offsets
        else:
            keys = offsets.diff(prepend=offsets[:1]) // ratio
            key_offsets = keys.cumsum(0, dtype=torch.int32)
        bounds = _key_ranges(
            offsets, offsets, key_offsets, num_queries, 0, causal, window or 0, ratio
        )
        return KeyRanges(*bounds, window)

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


def _check_sizes(num_queries: int, window: int | None, ratio: int) -> None:
    if num_queries < 0:
        raise ValueError(f"key_ranges: num_queries must be at least 0, got {num_queries}")
    if window is not None and window < 1:
        raise ValueError(f"key_ranges: window must be at least 1, got {window}")
    if ratio < 1:
        raise ValueError(f"key_ranges: ratio must be at least 1, got {ratio}")


def as_offsets(
    operator: str, name: str, offsets: Tensor | Sequence[int], device: torch.device | str | None
) -> Tensor:
    """Cumulative lengths as the int32 tensor that the C++ API takes."""
    tensor = torch.as_tensor(offsets, device=device)
    if tensor.dim() != 1 or len(tensor) == 0 or tensor.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{operator}: {name} must be int32 or int64 [documents + 1], "
            f"got {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
        )
    if tensor.dtype == torch.int64:  # saturate, so that an oversized offset stays an invalid one
        limits = torch.iinfo(torch.int32)
        return tensor.clamp(limits.min, limits.max).int()
    return tensor


def _allocate(
    anchor: Tensor, offsets: Tensor | None, key_offsets: Tensor | None, num_queries: int, *_: object
) -> tuple[Tensor, Tensor]:
    start = anchor.new_empty(num_queries, dtype=torch.int32)
    return start, torch.empty_like(start)


@register("key_ranges", fake=_allocate)
def _key_ranges(
    anchor: Tensor,  # gives the device
    offsets: Tensor | None,
    key_offsets: Tensor | None,
    num_queries: int,
    num_keys: int,
    causal: bool,
    window: int,
    ratio: int,
) -> tuple[Tensor, Tensor]:
    start, end = _allocate(anchor, offsets, key_offsets, num_queries)
    documents = unit_stride(offsets), unit_stride(key_offsets), num_keys
    launch("key_ranges", None, anchor.device, *documents, causal, window, ratio, start, end)
    return start, end
