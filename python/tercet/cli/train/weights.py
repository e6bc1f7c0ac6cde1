"""Keeps a model's weights in step over ranks: a copy on each (DDP), or a part on each (FSDP2).

A checkpoint holds whole tensors either way, so it suits any number of ranks.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only

from tercet.cli.train.model import ByteModel
from tercet.cli.train.world import World
from tercet.parallel import _transport


def distribute(model: ByteModel, world: World, device: torch.device, sharded: bool) -> nn.Module:
    """The module to call, whose gradients are the mean over all ranks."""
    if not sharded:
        return nn.parallel.DistributedDataParallel(model, process_group=world.everyone)
    mesh = DeviceMesh.from_group(world.everyone, device.type)
    for module in (*model.branches, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return model


def split_moments(optimizer: torch.optim.Optimizer) -> None:
    """Cuts the whole moments that were loaded into an optimiser as their parameters are cut."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, DTensor):
            layout = parameter.device_mesh, parameter.placements
            for name in state.keys() - {"step"}:
                state[name] = distribute_tensor(state[name], *layout, src_data_rank=None)


# DTensor's own collectives are avoided below: they cannot stage a GPU's tensors for gloo.


def whole(state: dict[str, Any], world: World) -> dict[str, Any]:
    """``state`` with its sharded tensors joined on the host. Every rank must call it."""

    def join(x: DTensor) -> Tensor:
        part = x.to_local()
        padded = part.new_zeros(-(-len(x) // world.size), *x.shape[1:])
        padded[: len(part)] = part
        parts = _transport.all_gather(padded, world.everyone).wait()
        return parts.flatten(0, 1)[: len(x)].to("cpu", copy=True)

    joined: dict[str, Any] = tree_map_only(DTensor, join, state)
    return joined


def clip_gradients(parameters: list[Tensor], limit: float, world: World | None) -> Tensor:
    """As ``clip_grad_norm_``, which it is unless the parameters are sharded."""
    if world is None or not isinstance(parameters[0], DTensor):
        return nn.utils.clip_grad_norm_(parameters, limit)
    parts = [p.grad.to_local() for p in parameters if isinstance(p.grad, DTensor)]
    norm = world.sum(nn.utils.get_total_norm(parts).square()).sqrt()
    torch._foreach_mul_(parts, (limit / (norm + 1e-6)).clamp(max=1))
    return norm
