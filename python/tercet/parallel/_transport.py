"""Asynchronous messages within a process group.

Each function starts a transfer and returns at once. NCCL moves GPU tensors directly. gloo cannot
send or receive them, so there they are staged through the host. Peers are ranks within the group,
and None stands for the default group. Nothing here is differentiable. What is being sent must stay
unchanged until its transfer has been waited for.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

# PyTorch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass(eq=False)
class Transfer:
    """A message in flight, which keeps its buffers alive."""

    work: Any
    result: Tensor
    device: torch.device
    source: Tensor | None = None

    def wait(self) -> Tensor:
        """What arrived. NCCL makes the current stream wait, and gloo the host."""
        if self.work is not None:
            self.work.wait()
            self.work = self.source = None
        return self.result.to(self.device)


def all_gather(x: Tensor, group: ProcessGroup | None) -> Transfer:
    """Every rank's ``x``, as ``[ranks, *x.shape]``."""
    source = _outgoing(x, group)
    result = source.new_empty((dist.get_world_size(group), *x.shape))
    work = _all_gather(result.view(-1), source.view(-1), group=group, async_op=True)
    return Transfer(work, result, x.device, source)


def reduce_scatter(x: Tensor, group: ProcessGroup | None) -> Transfer:
    """The sum of every rank's ``x[r]``, on rank ``r``."""
    source = _outgoing(x, group)
    result = source.new_empty(x.shape[1:])
    work = _reduce_scatter(result.view(-1), source.view(-1), group=group, async_op=True)
    return Transfer(work, result, x.device, source)


def all_reduce(x: Tensor, group: ProcessGroup | None) -> Transfer:
    """The sum of every rank's ``x``, in a new tensor."""
    result = _outgoing(x, group, copy=True)
    return Transfer(dist.all_reduce(result, group=group, async_op=True), result, x.device)


def all_to_all(
    rows: Tensor, sent: Sequence[int], received: Sequence[int], group: ProcessGroup | None
) -> Transfer:
    """Sends each rank ``r`` the next ``sent[r]`` rows, and joins the ``received[r]`` from each."""
    source = _outgoing(rows, group)
    result = source.new_empty((sum(received), *rows.shape[1:]))
    work = dist.all_to_all_single(result, source, list(received), list(sent), group, async_op=True)
    return Transfer(work, result, rows.device, source)


def broadcast(x: Tensor, peer: int, group: ProcessGroup | None) -> Transfer:
    """The ``x`` of ``peer``. On the other ranks ``x`` gives only the shape, type and device."""
    result = _outgoing(x, group) if dist.get_rank(group) == peer else _incoming(x, group)
    work = dist.broadcast(result, group=group, async_op=True, group_src=peer)
    return Transfer(work, result, x.device)


def send(x: Tensor, peer: int, group: ProcessGroup | None) -> Transfer:
    """Sends ``x``. NCCL has one queue for both directions between two ranks."""
    source = _outgoing(x, group)
    return Transfer(dist.isend(source, group=group, group_dst=peer), x, x.device, source)


def receive(like: Tensor, peer: int, group: ProcessGroup | None) -> Transfer:
    """A new tensor from ``peer``, with the shape, type and device of ``like``."""
    result = _incoming(like, group)
    return Transfer(dist.irecv(result, group=group, group_src=peer), result, like.device)


def _carrier(x: Tensor, group: ProcessGroup | None) -> torch.device:
    """The device from which the group can move ``x``."""
    staged = x.is_cuda and "cuda:gloo" in dist.get_backend_config(group)
    return torch.device("cpu") if staged else x.device


def _outgoing(x: Tensor, group: ProcessGroup | None, copy: bool = False) -> Tensor:
    return x.detach().contiguous().to(_carrier(x, group), copy=copy)


def _incoming(like: Tensor, group: ProcessGroup | None) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device=_carrier(like, group))
