"""What the layers share: a backend, a versioned state dict and argument checks."""

import functools
from collections.abc import Callable
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from tercet import reference
from tercet.nn._rope import document_positions
from tercet.ops._common import check_optional, check_tensor
from tercet.ops.key_ranges import KeyRanges, bounds_of
from tercet.parallel._sequence import ShardedSequence, check_shard
from tercet.reference.kda_chunked import chunked_kda

_BACKENDS = (None, "sm90", "cuda", "cpu", "reference")

# In place of definitions that loop over tokens, which are too slow to train with.
_FASTER_DEFINITIONS = {"kda": functools.partial(chunked_kda, chunk=32, block=1)}


class Context(NamedTuple):
    """What an attention layer's tokens see, where they stand, and which ranks hold the rest."""

    ranges: KeyRanges
    positions: Tensor
    sequence: ShardedSequence | None

    def start_gather(self, keys: Tensor) -> Callable[[], Tensor]:
        """Sends this rank's keys on their way, and returns the call that gives every rank's."""
        if self.sequence is None:
            return lambda: keys
        return self.sequence.start_unshard(keys, -2).wait


class Layer(nn.Module):
    """A module made of Tercet's operators."""

    FORMAT_VERSION: ClassVar[int] = 1

    def __init__(self, backend: str | None) -> None:
        super().__init__()
        self._require(backend in _BACKENDS, "backend", f"one of {_BACKENDS}", repr(backend))
        self.backend = backend

    def _call(self, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs an operator on this layer's backend."""
        if self.backend == "reference":
            name = operator.__name__
            return (_FASTER_DEFINITIONS.get(name) or getattr(reference, name))(*args, **kwargs)
        return operator(*args, **kwargs, backend=self.backend)

    # The version is a tensor entry, because `state_dict._metadata` does not survive safetensors.
    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.FORMAT_VERSION, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Nothing to restore: the version is checked before any weight is loaded."""

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kw: Any) -> None:
        # Weights converted from another library have no version.
        version = state_dict.setdefault(prefix + "_extra_state", self.get_extra_state())
        self._expect(version, Tensor, "the state dict's format", "a tensor")
        if not version.is_meta and (number := int(version)) > self.FORMAT_VERSION:
            need = f"at most {self.FORMAT_VERSION} in this release of Tercet"
            self._require(False, "the state dict's format", need, number)
        super()._load_from_state_dict(state_dict, prefix, *args, **kw)

    def _require(self, holds: bool, name: str, need: str, value: object) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__}: {name} must be {need}, got {value}")

    def _expect(self, value: object, kind: Any, name: str, need: str) -> None:
        if not isinstance(value, kind):
            found = type(value).__name__
            raise TypeError(f"{type(self).__name__}: {name} must be {need}, got {found}")

    def _check_sizes(self, **sizes: int) -> None:
        for name, size in sizes.items():
            self._expect(size, Integral, name, "an int")
            self._require(size >= 1, name, "at least 1", size)

    def _check_optional_sizes(self, **sizes: int | None) -> None:
        self._check_sizes(**{name: size for name, size in sizes.items() if size is not None})

    def _check_eps(self, **values: float) -> None:
        for name, eps in values.items():
            self._require(eps >= 0, name, "at least 0", eps)

    def _check_rope(self, rope_dim: int, rope_base: float) -> None:
        self._expect(rope_dim, Integral, "rope_dim", "an int")
        even = rope_dim >= 0 and rope_dim % 2 == 0
        self._require(even, "rope_dim", "even and at least 0", rope_dim)
        self._require(rope_base > 0, "rope_base", "positive", rope_base)

    def _check_tokens(self, x: Tensor, dim: int) -> None:
        check_tensor(type(self).__name__, "x", x)
        if x.dim() not in (2, 3) or x.shape[-1] != dim:
            self._require(False, "x", f"[T, {dim}] or [B, T, {dim}]", list(x.shape))

    def _context(
        self,
        x: Tensor,
        dim: int,
        ranges: KeyRanges | ShardedSequence,
        positions: Tensor | None,
        indices: Tensor | None,
    ) -> Context:
        """Checks an attention layer's arguments, which must be done before any key is sent."""
        self._check_tokens(x, dim)
        name, sequence = type(self).__name__, None
        if isinstance(ranges, ShardedSequence):
            check_shard(name, "x", x, -2, ranges)
            sequence, ranges = ranges, ranges.ranges(device=x.device)
            positions = sequence.positions(x.device) if positions is None else positions
        self._expect(ranges, KeyRanges, "ranges", "a KeyRanges or a ShardedSequence")
        start, _ = bounds_of(name, ranges)
        check_optional(name, "positions", positions)
        if positions is not None and positions.dim() == 2 and len(positions) == 1:
            positions = positions[0]
        for label, tensor in (("ranges", start), ("positions", positions)):
            if tensor is None:
                continue
            shape = x.shape[:-1] if tensor.dim() > 1 else x.shape[-2:-1]
            if tensor.shape != shape or tensor.device != x.device:
                raise ValueError(
                    f"{name}: {label} must be {list(shape)} on {x.device}, as x is, "
                    f"got {list(tensor.shape)} on {tensor.device}"
                )
        if indices is not None:
            check_tensor(name, "indices", indices)
            found = indices.dtype, indices.shape[:-1], indices.device
            if found != (torch.int32, x.shape[:-1], x.device):
                raise ValueError(
                    f"{name}: indices must be int32 {list(x.shape[:-1])} lists on {x.device}, "
                    f"got {indices.dtype} {list(indices.shape)} on {indices.device}"
                )
        positions = document_positions(ranges) if positions is None else positions
        return Context(ranges, positions, sequence)


def normalize(norm: nn.RMSNorm | nn.LayerNorm, x: Tensor) -> Tensor:
    """``norm(x)`` in the type of ``x``, which under autocast is not that of the weight."""
    result: Tensor = norm(x.to(norm.weight.dtype))
    return result.to(x.dtype)


def without_padding(x: Tensor, ranges: KeyRanges) -> Tensor:
    """Zeroes the tokens whose range is empty, so that what they hold reaches no gradient."""
    return x.where((ranges.end > ranges.start)[..., None], 0)
