"""An all-gather of shards whose gradient is a reduce-scatter, both overlapping other work.

Two autograd nodes stand around that work. The forward pass sends in the first and waits in the
second, and the backward pass, which meets them in the opposite order, sends in the second.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tercet.parallel import _transport

if TYPE_CHECKING:
    from tercet.parallel._sequence import ShardedSequence


class Gather:
    """A sequence on its way to every rank."""

    def __init__(self, x: Tensor, dim: int, sequence: "ShardedSequence") -> None:
        self._route = _Route(dim % x.dim(), x.dtype, sequence)
        self._whole = x if sequence.size == 1 else None
        if self._whole is None:
            self._ticket = _Start.apply(x, self._route)

    def wait(self) -> Tensor:
        """The whole sequence, in token order."""
        if self._whole is None:
            self._whole = _Finish.apply(self._ticket, self._route)
        return self._whole


class _Route:
    """What the two nodes share. On the way, every shard is padded to the longest."""

    def __init__(self, dim: int, dtype: torch.dtype, sequence: "ShardedSequence") -> None:
        self.dim, self.dtype, self.sequence = dim, dtype, sequence
        self.longest = max(f.row + f.length for f in sequence.all_fragments)
        self.in_flight: list[_transport.Transfer] = []

    def padded_shape(self, x: Tensor) -> tuple[int, ...]:
        return *x.shape[: self.dim], self.longest, *x.shape[self.dim + 1 :]


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        if x.shape[route.dim] < route.longest:
            shard, x = x, x.new_zeros(route.padded_shape(x))
            x.narrow(route.dim, 0, shard.shape[route.dim]).copy_(shard)
        route.in_flight.append(_transport.all_gather(x, route.sequence.group))
        return x.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        route: _Route = ctx.route
        total = route.in_flight.pop().wait()
        return total.narrow(route.dim, 0, route.sequence.local_length).to(route.dtype), None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        shards, fragments = route.in_flight.pop().wait(), route.sequence.all_fragments
        parts = [shards[f.rank].narrow(route.dim, f.row, f.length) for f in fragments]
        return torch.cat(parts, route.dim)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_whole: Tensor) -> tuple[Tensor, None]:
        route: _Route = ctx.route
        sequence = route.sequence
        # A ring rounds its sum at every rank, so 16 bits would lose more as ranks are added.
        wide = torch.promote_types(d_whole.dtype, torch.float32)
        shards = d_whole.new_zeros((sequence.size, *route.padded_shape(d_whole)), dtype=wide)
        for f in sequence.all_fragments:
            part = d_whole.narrow(route.dim, f.start, f.length)
            shards[f.rank].narrow(route.dim, f.row, f.length).copy_(part)
        route.in_flight.append(_transport.reduce_scatter(shards, sequence.group))
        return d_whole.new_empty(0), None
