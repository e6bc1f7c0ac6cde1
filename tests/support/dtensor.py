"""Runs a call on DTensors, and holds every result and gradient to those of one rank.

A test writes a letter for each leading dimension: ``b`` batch, ``t`` tokens, ``h`` heads, ``q``
flattened queries and ``_`` none. A mesh is a letter for each of its dimensions, or ``-`` for one
that only replicates.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass, replace

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from support.compare import assert_close, assert_identical

# A 2-D mesh takes all four ranks. (1, 3) is a subgroup whose ranks are not the global ones.
_RANKS = {"b": (1, 3), "t": 4, "h": 2}


@dataclass
class Spread:
    """An argument that becomes a DTensor.

    ``summed`` lists the axes over which its gradient is a partial sum, if it lacks them.
    """

    tensor: torch.Tensor
    layout: str = ""
    summed: str = "bth"


@dataclass
class PerRank:
    """An argument that differs between the ranks of a data-parallel dimension of two."""

    whole: object
    halves: tuple


@dataclass
class Case:
    """``results`` has each result's layout, then ``+`` and the axes over which it is a sum.

    ``rows`` counts the batch rows in a ``q`` dimension, if it is cut row by row.
    """

    function: Callable
    arguments: dict
    results: tuple
    rows: int = 1
    limit: float = 2e-5
    meshes: tuple = field(default=("b", "t", "bt"))


def normal(layout, *shape, summed="bth"):
    return Spread(torch.randn(shape), layout, summed)


def by_mesh(builders):
    """The names of the cases, each with every mesh that it lists."""
    return [(name, mesh) for name, build in builders.items() for mesh in build().meshes]


def built(builders, name):
    torch.manual_seed(0)
    return builders[name]()


@functools.cache
def mesh_of(group, dimensions=1, device="cpu"):
    if dimensions == 1:
        return DeviceMesh.from_group(group, device)
    return init_device_mesh(device, (2, 2))


def placements(layout, axes, summed="", rows=1):
    def on(i, axis):
        if "q" in layout and axis in "bt":
            runs = rows // 2 ** axes[:i].count("b") if axis == "t" else 1
            dim = layout.index("q")
            return _StridedShard(dim, split_factor=runs) if runs > 1 else Shard(dim)
        if axis in layout:
            return Shard(layout.index(axis))
        return Partial() if axis in summed else Replicate()

    return tuple(on(i, axis) for i, axis in enumerate(axes))


def spread(tensor, mesh, placed):
    """Like ``distribute_tensor``, for a tensor that every rank has."""
    return distribute_tensor(tensor.detach().clone(), mesh, placed, src_data_rank=None)


def assert_as_one_rank(ranks, case, axes, device="cpu", on=None):
    __tracebackhide__ = True
    expected = _evaluate(case, *_bind(case, device))
    for actual in ranks.run(_on_a_rank, case, axes, device, on=on or _RANKS.get(axes, 4)):
        assert actual.keys() == expected.keys()
        for name, tensor in actual.items():
            assert tensor.dtype == expected[name].dtype, name
            if tensor.element_size() > 1 and tensor.is_floating_point():
                finite = expected[name].isfinite().cpu()
                assert torch.equal(tensor[~finite], expected[name].cpu()[~finite]), name
                assert_close(tensor[finite], expected[name].cpu()[finite], case.limit, name)
            else:
                assert_identical({name: tensor}, {name: expected[name]})


def _bind(case, device, mesh=None, axes=""):
    """The arguments, and by path those that need a gradient, each with its description."""
    leaves = {}

    def bind(path, value):
        if isinstance(value, PerRank):
            halved = "b" in axes
            return value.halves[mesh.get_coordinate()[axes.index("b")]] if halved else value.whole
        if isinstance(value, Spread):
            tensor = value.tensor.to(device, copy=True)
            if mesh is not None:
                tensor = spread(tensor, mesh, placements(value.layout, axes, rows=case.rows))
            if tensor.is_floating_point() and tensor.element_size() > 1:
                leaves[path] = tensor.requires_grad_(), value
            return tensor
        if is_dataclass(value):
            return replace(value, **{k: bind(f"{path}.{k}", x) for k, x in vars(value).items()})
        return value.to(device) if isinstance(value, torch.Tensor) else value

    return {name: bind(name, value) for name, value in case.arguments.items()}, leaves


def _evaluate(case, arguments, leaves):
    torch.manual_seed(1)
    results = case.function(**arguments)
    results = results if isinstance(results, tuple) else (results,)
    assert [x is None for x in results] == [layout is None for layout in case.results]
    found = {str(i): x for i, x in enumerate(results) if x is not None}
    outputs = [x for x in found.values() if x.requires_grad]
    if outputs:
        inputs = [leaf for leaf, _ in leaves.values()]
        upstream = [_upstream(x) for x in outputs]
        gradients = torch.autograd.grad(outputs, inputs, upstream, allow_unused=True)
        found |= {f"d_{k}": x for k, x in zip(leaves, gradients, strict=True) if x is not None}
    return found


def _upstream(x):
    values = torch.randn(x.shape, generator=torch.Generator().manual_seed(2)).to(x.device, x.dtype)
    if not isinstance(x, DTensor):
        return values
    return spread(
        values, x.device_mesh, [Replicate() if p.is_partial() else p for p in x.placements]
    )


def _on_a_rank(group, case, axes, device):
    arguments, leaves = _bind(case, device, mesh_of(group, len(axes), device), axes)
    found = _evaluate(case, arguments, leaves)
    for name, x in found.items():
        if name.startswith("d_"):
            _, leaf = leaves[name[2:]]
            layout, summed = leaf.layout, leaf.summed
        else:
            layout, _, summed = case.results[int(name)].partition("+")
        wanted = placements(layout, axes, summed, case.rows)
        assert repr(x.placements) == repr(wanted), f"{name} is {x.placements}, not {wanted}"
    return {name: _whole(x, mesh_of(group, len(axes)), case.rows) for name, x in found.items()}


@torch.no_grad()
def _whole(x, cpu_mesh, rows):
    """Through the host, and FP8 as bytes, since gloo moves neither."""
    local = x.to_local().detach().cpu()
    local = local.view(torch.uint8) if local.element_size() == 1 else local
    placed, shape = x.placements, x.shape
    if strided := [p for p in placed if isinstance(p, _StridedShard)]:
        dim = strided[0].dim  # PyTorch 2.11 cannot gather these, so they are unflattened first
        local = local.unflatten(dim, (strided[0].split_factor, -1))
        shape = torch.empty(shape).unflatten(dim, (rows, -1)).shape
        placed = [Shard(dim + 1) if type(p) is _StridedShard else p for p in placed]
    stride = torch.empty(shape).stride()
    whole = DTensor.from_local(local, cpu_mesh, placed, shape=shape, stride=stride).full_tensor()
    assert whole.shape == shape
    return whole.clone().view(x.dtype).reshape(x.shape)
