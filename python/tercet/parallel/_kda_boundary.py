"""Executors that find the state at each rank's boundary with collectives instead of a relay."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Protocol, runtime_checkable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from tercet.ops._common import check_tensor
from tercet.parallel import _transport


@runtime_checkable
class Boundary(Protocol):
    """Joins the summaries of contiguous shards. Every rank calls each method once in its pass.

    All tensors are fp32 ``[B, HV, K, V]``, except ``matrix``, the shard's ``[B, HV, K, K]``
    transition. The maps are those of :class:`tercet.KdaSummary`.
    """

    def forward(self, state: Tensor, matrix: Tensor) -> Tensor:
        """The state that enters this shard, from the one that it leaves if none enters."""

    def backward(self, gradient: Tensor, matrix: Tensor) -> Tensor:
        """The gradient of the leaving state, from what the outputs give the entering one."""


def check_boundary(operator: str, name: str, boundary: object) -> None:
    if not isinstance(boundary, Boundary):
        kind = type(boundary).__name__
        raise TypeError(f"{operator}: {name} must have forward and backward methods, got {kind}")


def advance(state: Tensor, added: Tensor, matrix: Tensor, backward: bool) -> Tensor:
    """Carries a state across a shard, or its gradient back."""
    with torch.autocast(state.device.type, enabled=False):
        return ((matrix.mT if backward else matrix) @ state).add_(added)


class AllGatherBoundary:
    """Gathers every rank's summary, and applies those of the ranks before this one.

    Args:
        group: The ranks, in token order.
        rank, size: This rank's place in the group, and the group's size.
    """

    def __init__(self, group: ProcessGroup | None, rank: int, size: int) -> None:
        _require(self, _is_int(size) and size >= 1, "size", "an int, at least 1", size)
        _require(self, _is_int(rank) and 0 <= rank < size, "rank", f"from 0 to {size - 1}", rank)
        self.group, self.rank, self.size = group, rank, size

    def forward(self, state: Tensor, matrix: Tensor) -> Tensor:
        """As :meth:`Boundary.forward`."""
        return self._join(state, matrix, backward=False)

    def backward(self, gradient: Tensor, matrix: Tensor) -> Tensor:
        """As :meth:`Boundary.backward`."""
        return self._join(gradient, matrix, backward=True)

    def _join(self, added: Tensor, matrix: Tensor, backward: bool) -> Tensor:
        _check_summary(self, added, matrix, backward)
        if self.size == 1:
            return torch.zeros_like(added)
        _check_place(self, self.group, self.rank, self.size)
        maps = _transport.all_gather(torch.cat([added, matrix], -1), self.group).wait()
        return _through(torch.zeros_like(added), _upstream(maps, self.rank, backward), backward)


class GroupedAllGatherBoundary:
    """Gathers summaries within blocks of ranks, such as nodes, and relays states between blocks.

    A block's last rank, its owner, carries the state across it in both directions.

    Args:
        group: All the ranks.
        intra_group: This rank's block.
        rank: This rank's place in ``ranks``.
        ranks: The global ranks of ``group``, ascending, which is also token order.
        width: The consecutive ranks in a block: at least 2.
    """

    def __init__(
        self,
        group: ProcessGroup | None,
        intra_group: ProcessGroup | None,
        rank: int,
        ranks: Sequence[int],
        width: int,
    ) -> None:
        ranks = tuple(ranks)
        size = len(ranks)
        divides = _is_int(width) and width >= 2 and size % width == 0
        _require(self, divides, "width", f"an int, at least 2, that divides {size}", width)
        rising = all(first < second for first, second in pairwise(ranks))
        _require(self, rising, "ranks", "strictly increasing", list(ranks))
        _require(self, _is_int(rank) and 0 <= rank < size, "rank", f"from 0 to {size - 1}", rank)
        self.group, self.intra_group = group, intra_group
        self.rank, self.ranks, self.width = rank, ranks, width

    def forward(self, state: Tensor, matrix: Tensor) -> Tensor:
        """As :meth:`Boundary.forward`."""
        return self._join(state, matrix, backward=False)

    def backward(self, gradient: Tensor, matrix: Tensor) -> Tensor:
        """As :meth:`Boundary.backward`."""
        return self._join(gradient, matrix, backward=True)

    def _join(self, added: Tensor, matrix: Tensor, backward: bool) -> Tensor:
        _check_summary(self, added, matrix, backward)
        self._check_groups()
        member, owner = self.rank % self.width, self.width - 1
        step = -self.width if backward else self.width
        source, target = self.rank - step, self.rank + step
        places = range(len(self.ranks))

        maps = _transport.all_gather(torch.cat([added, matrix], -1), self.intra_group).wait()
        state, sent = torch.zeros_like(added), None
        if member == owner and source in places:
            state = _transport.receive(added, source, self.group).wait()
        if member == owner and target in places:
            leaving = _through(state, maps.unbind()[:: -1 if backward else 1], backward)
            sent = _transport.send(leaving, target, self.group)
        if source in places:
            state = _transport.broadcast(state, owner, self.intra_group).wait()
        state = _through(state, _upstream(maps, member, backward), backward)
        if sent:
            sent.wait()
        return state

    def _check_groups(self) -> None:
        _check_place(self, self.group, self.rank, len(self.ranks))
        first = self.rank - self.rank % self.width
        block = self.ranks[first : first + self.width]
        groups = ("group", self.group, self.ranks), ("intra_group", self.intra_group, block)
        for name, group, ranks in groups:
            actual = dist.get_process_group_ranks(group)
            _require(self, tuple(actual) == ranks, name, f"the global ranks {list(ranks)}", actual)


def _upstream(maps: Tensor, rank: int, backward: bool) -> Sequence[Tensor]:
    """The maps that a state, or its gradient, passes through on its way to ``rank``."""
    return maps.unbind()[:rank:-1] if backward else maps.unbind()[:rank]


def _through(state: Tensor, maps: Iterable[Tensor], backward: bool) -> Tensor:
    """Applies maps in turn. Each is a summary and its matrix, joined on the last axis."""
    width = state.shape[-1]
    for joined in maps:
        state = advance(state, joined[..., :width], joined[..., width:], backward)
    return state


def _is_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _require(executor: object, holds: bool, name: str, need: str, value: object) -> None:
    if not holds:
        raise ValueError(f"{type(executor).__name__}: {name} must be {need}, got {value}")


def _check_place(executor: object, group: ProcessGroup | None, rank: int, size: int) -> None:
    actual = dist.get_rank(group), dist.get_world_size(group)
    need = f"one in which this rank is {rank} of {size}"
    _require(executor, actual == (rank, size), "group", need, "{} of {}".format(*actual))


def _check_summary(executor: object, added: Tensor, matrix: Tensor, backward: bool) -> None:
    def describe(x: Tensor) -> str:
        return f"{x.dtype} {list(x.shape)} on {x.device}"

    name = "gradient" if backward else "state"
    check_tensor(type(executor).__name__, name, added)
    check_tensor(type(executor).__name__, "matrix", matrix)
    fits = added.dtype == torch.float32 and added.dim() == 4
    _require(executor, fits, name, "torch.float32 [B, HV, K, V]", describe(added))
    need = f"torch.float32 {[*added.shape[:3], added.shape[2]]} on {added.device}"
    _require(executor, describe(matrix) == need, "matrix", need, describe(matrix))
