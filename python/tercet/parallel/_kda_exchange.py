"""How one pass over a shard trades states, or their gradients, with the other ranks."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from tercet.parallel import _transport
from tercet.parallel._kda_boundary import Boundary, advance
from tercet.parallel._kda_stretches import Stretch


class Summary(NamedTuple):
    """What a stretch sends on if nothing arrives, and its transition if something does."""

    added: Tensor
    matrix: Tensor | None


class Exchange(Protocol):
    """One pass's messages. Local work may come between any two calls."""

    def share(self, summaries: Mapping[Stretch, Summary]) -> None:
        """Takes the summary of each stretch that has a target."""

    def arrived(self, stretch: Stretch) -> Tensor:
        """What came from a stretch's source."""

    def close(self) -> None:
        """Waits for what was sent."""


# Opens an exchange, given the stretches, a tensor like their states, and whether it is backward.
Route = Callable[[Sequence[Stretch], Tensor, bool], Exchange]


class Relay:
    """Hands each document's state from rank to rank.

    Every rank posts its messages in the order of the cuts that they cross, so ranks cannot wait for
    each other in a circle, even where sends and receives share one queue.
    """

    def __init__(
        self, group: ProcessGroup | None, stretches: Sequence[Stretch], like: Tensor, backward: bool
    ) -> None:
        self._group, self._like, self._backward = group, like, backward
        self._stretches = stretches[::-1] if backward else stretches
        self._incoming: dict[Stretch, _transport.Transfer] = {}
        self._arrived: dict[Stretch, Tensor] = {}
        self._outgoing: list[_transport.Transfer] = []
        self._expect(self._stretches[0])

    def share(self, summaries: Mapping[Stretch, Summary]) -> None:
        for stretch in self._stretches:
            self._expect(stretch)
            if (target := stretch.target(self._backward)) is None:
                continue
            state, matrix = summaries[stretch]
            if matrix is not None:
                state = advance(self.arrived(stretch), state, matrix, self._backward)
            self._outgoing.append(_transport.send(state, target, self._group))

    def arrived(self, stretch: Stretch) -> Tensor:
        if stretch not in self._arrived:
            self._arrived[stretch] = self._incoming[stretch].wait()
        return self._arrived[stretch]

    def close(self) -> None:
        for transfer in self._outgoing:
            transfer.wait()

    def _expect(self, stretch: Stretch) -> None:
        source = stretch.source(self._backward)
        if source is not None and stretch not in self._incoming:
            self._incoming[stretch] = _transport.receive(self._like, source, self._group)


class ThroughBoundary:
    """Leaves the messages of a contiguous shard to an executor, whose call waits for all ranks.

    The forward pass makes that call after its sweeps, none of which needs the result. The backward
    pass makes it first, or other ranks would wait for work here that they do not need.
    """

    def __init__(
        self, boundary: Boundary, _: Sequence[Stretch], like: Tensor, backward: bool
    ) -> None:
        self._boundary, self._like, self._backward = boundary, like, backward
        self._arrived: Tensor | None = None

    def share(self, summaries: Mapping[Stretch, Summary]) -> None:
        like = self._like
        (self._summary,) = summaries.values() or [Summary(like.new_zeros(like.shape), None)]
        if self._backward:
            self._joined()

    def arrived(self, stretch: Stretch) -> Tensor:
        return self._joined()

    def close(self) -> None:
        self._joined()

    def _joined(self) -> Tensor:
        if self._arrived is not None:
            return self._arrived
        like, (added, matrix) = self._like, self._summary
        if matrix is None:
            matrix = like.new_zeros((*like.shape[:3], like.shape[2]))
        join = self._boundary.backward if self._backward else self._boundary.forward
        self._arrived = state = join(added, matrix)
        kind = (state.dtype, state.shape, state.device) if isinstance(state, Tensor) else state
        if kind != (torch.float32, like.shape, like.device):
            raise ValueError(
                f"kda: a boundary must return torch.float32 {list(like.shape)} on {like.device}, "
                f"got {kind}"
            )
        return state
