"""The processes that torchrun starts for one run: who holds what, and how they agree."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from tercet.cli.errors import UserError
from tercet.parallel import _transport

_TIMEOUT = timedelta(minutes=10)


@dataclass(frozen=True)
class Place:
    """This process among all, as the launcher's environment tells it."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    launched: bool = False

    @staticmethod
    def from_environment() -> "Place":
        rank, size = _variable("RANK", 0), _variable("WORLD_SIZE", 1)
        if "RANK" not in os.environ or (size == 1 and not dist.is_torchelastic_launched()):
            return Place()
        if rank >= size:
            raise UserError(f"RANK must be below WORLD_SIZE, which is {size}, got {rank}")
        return Place(rank, size, _variable("LOCAL_RANK", 0), launched=True)


@dataclass(frozen=True)
class World:
    """Ranks in runs of equal length. A run shares its windows' bytes, and is a replica.

    Attributes:
        everyone: The group of all ranks that moves tensors. The default group, which is gloo's,
            carries only what the hosts must agree on.
        context: This rank's replica.
    """

    everyone: ProcessGroup
    context: ProcessGroup

    @property
    def size(self) -> int:
        return self.everyone.size()

    @property
    def replicas(self) -> int:
        return self.size // self.context.size()

    @property
    def transport(self) -> str:
        return str(dist.get_backend(self.everyone))

    def rows(self, batch: Tensor) -> Tensor:
        """This replica's windows, which may be none."""
        return batch.tensor_split(self.replicas)[self.everyone.rank() // self.context.size()]

    def sum(self, x: Tensor) -> Tensor:
        return _transport.all_reduce(x, self.everyone).wait()

    def largest(self, value: int) -> int:
        """The largest of the hosts' values. It does not wait for the devices."""
        result = torch.tensor(value)
        dist.all_reduce(result, dist.ReduceOp.MAX)
        return int(result)


@contextmanager
def joined(
    place: Place, context_ranks: int, device: torch.device, run: dict[str, object]
) -> Iterator[World]:
    """Meets the other ranks, all of which must describe their ``run`` alike."""
    try:
        dist.init_process_group("gloo", rank=place.rank, world_size=place.size, timeout=_TIMEOUT)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"rank {place.rank} cannot join the others: {error}") from None
    try:
        backend = _agree(run | {"device": device.type, "--context-parallel": context_ranks}, device)
        everyone: Any = dist.new_group(timeout=_TIMEOUT, backend=backend)
        context, _ = dist.new_subgroups(context_ranks, timeout=_TIMEOUT, backend=backend)
        yield World(everyone, context)
    except RuntimeError as error:
        # gloo has no exception of its own, but names its source file.
        if isinstance(error, dist.DistError) or "gloo/transport" in str(error):
            raise UserError(f"rank {place.rank} lost contact with another: {error}") from None
        raise
    # After a failure NCCL may wait here for ever, so the process ends without it.
    dist.destroy_process_group()


def _agree(run: dict[str, object], device: torch.device) -> str:
    """Compares the ranks' runs, and returns the backend that can join their devices."""
    card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    reports: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(reports, (run, card))
    runs, cards = zip(*reports, strict=True)
    for rank, theirs in enumerate(runs):
        for name, value in runs[0].items():
            if theirs.get(name) != value:
                raise UserError(
                    f"every rank needs the same arguments, text and checkpoint, but {name} is "
                    f"{value} on rank 0 and {theirs.get(name)} on rank {rank}"
                )
    one_card_each = card is not None and len(set(cards)) == len(cards)
    return "nccl" if one_card_each and dist.is_nccl_available() else "gloo"


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise UserError(f"{name} must be a whole number, got {text!r}")
    return int(text)
