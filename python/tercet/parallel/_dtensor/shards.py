"""Checks a call's placements, runs it on this rank's shards, and places its results.

A layout has a letter for each leading dimension of a tensor; further dimensions are whole:

    b t h   batch rows, tokens and heads: the axes that a mesh dimension may cut
    H T     groups of heads or tokens, cut in proportion. A single group is whole
    g       a dimension that may arrive sharded, and is then gathered
    _       a whole dimension

The first tensor leads. Its layout names all its dimensions, and its placements say which axis each
mesh dimension cuts. If it is one dimension short, the call is packed and no layout has a ``b``.
On a mesh dimension, a tensor that has the axis is sharded along it. One that lacks the axis is
replicated as an input, and a partial sum as a gradient or a result.
"""

import math
from collections.abc import Container, Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, empty

from tercet._backends import explain
from tercet.parallel._dtensor.call import Call

Placements = tuple[Placement, ...]

_AXES = {"b": "batch", "t": "tokens", "h": "heads"}
_MASKS = "ranges.start", "ranges.end", "live"


def chunk(size: int, parts: int, index: int) -> tuple[int, int]:
    """Where one of DTensor's shards starts, and its length. The last may be short or empty."""
    step = -(-size // parts)
    start = min(index * step, size)
    return start, min(step, size - start)


class Shards:
    """One call on one rank. Making it checks every placement, and sends nothing.

    Args:
        layouts: By path, for the tensors that must be DTensors. Masks may also be plain or
            replicated, and are then cut here. Any other tensor is plain or replicated.
        summed: The tensors that may be partial sums, and are then added up.
    """

    def __init__(self, call: Call, layouts: dict[str, str], summed: Iterable[str] = ()) -> None:
        self.call, self._layouts, self._summed = call, layouts, frozenset(summed)
        self._leader = next(iter(layouts))
        leader, full = self._dtensor(self._leader), layouts[self._leader]
        self.mesh = leader.device_mesh
        self._batched = leader.dim() == len(full)
        if leader.dim() != len(self._layout(full)):
            ranks = f"{len(full) - 1} or {len(full)}" if "b" in full else len(full)
            raise call.error(
                f"{self._leader} must have {ranks} dimensions, got {list(leader.shape)}"
            )
        if (coordinate := self.mesh.get_coordinate()) is None:
            raise call.error(f"{self._leader} must be on a mesh with this rank, got {self.mesh}")
        self.coordinate = tuple(coordinate)
        self.sizes = dict(zip(self._layout(full), leader.shape, strict=True))
        self.axes = [self._axis(i, p) for i, p in enumerate(self._after_exchange(self._leader))]
        self._check_leader()
        for path in call.tensors:
            self._check(path)

    def mesh_dims(self, axis: str) -> list[int]:
        return [i for i, cut in enumerate(self.axes) if cut == axis]

    def parts(self, axis: str) -> int:
        return math.prod(self.mesh.size(i) for i in self.mesh_dims(axis))

    def index(self, axis: str) -> int:
        """Which of an axis's parts this rank holds."""
        index = 0
        for i in self.mesh_dims(axis):
            index = index * self.mesh.size(i) + self.coordinate[i]
        return index

    def span(self, axis: str) -> tuple[int, int]:
        """Where this rank's part of an axis starts, and its length."""
        return self._span(axis, self.coordinate)

    def share(self, axis: str) -> float:
        """The fraction of an axis that this rank holds."""
        return self.span(axis)[1] / self.sizes[axis] if axis in self.axes else 1.0

    def rehearse(self) -> None:
        """Checks the arguments of the call's first operator, without a message or a launch."""
        stand_ins = {path: self._stand_in(path) for path in self._moves}
        call = self._localized(self.call.with_tensors(stand_ins))
        explain(call.function, **call.arguments)

    @cached_property
    def exchanged(self) -> Call:
        """The call after its gathers and sums, which are the only messages sent here."""
        if self._moves:
            self.rehearse()
        moves = self._moves.items()
        return self.call.with_tensors(
            {path: self._dtensor(path).redistribute(placements=to) for path, to in moves}
        )

    @cached_property
    def local(self) -> Call:
        """The call on this rank's plain tensors."""
        return self._localized(self.exchanged)

    def run(self, *layouts: str, whole: str = "") -> Any:
        """Runs the local call, and places its results."""
        return self.place(self.local.run(), *layouts, whole=whole)

    def place(self, results: Any, *layouts: str, whole: str = "") -> Any:
        """Makes DTensors of a local tensor, or of a tuple of them.

        Args:
            layouts: One for each result. ``"=x"`` stands for the shape and layout of argument x.
            whole: The axes over which a result that lacks them is complete, not a partial sum.
        """
        if isinstance(results, Tensor):
            return self._place(results, layouts[0], whole)
        pairs = zip(results, layouts[: len(results)], strict=True)
        placed = [None if x is None else self._place(x, layout, whole) for x, layout in pairs]
        return type(results)(*placed) if hasattr(results, "_fields") else tuple(placed)

    def _dtensor(self, path: str) -> DTensor:
        value = self.call.tensors.get(path, self.call.arguments.get(path))
        if not isinstance(value, DTensor):
            others = [name for name, x in self.call.tensors.items() if isinstance(x, DTensor)]
            like = f", as {others[0]} is" if others else " of torch.distributed.tensor"
            raise TypeError(
                f"{self.call.function.__name__}: {path} must be a DTensor{like}, "
                f"got {type(value).__name__}"
            )
        return value

    def _layout(self, layout: str) -> str:
        return layout if self._batched else layout.replace("b", "")

    def _layout_of(self, path: str) -> str:
        tensor = self.call.tensors[path]
        if path.endswith(_MASKS):
            return "bt" if tensor.dim() == 2 and self._batched else "t"
        letters = zip(self._layout(self._layouts.get(path, "")), tensor.shape, strict=False)
        return "".join(
            "_" if letter.isupper() and size == 1 != self.sizes[letter.lower()] else letter
            for letter, size in letters
        )

    def _axis(self, mesh_dim: int, placement: Placement) -> str | None:
        """The axis that the leader's placement cuts."""
        layout = self._layout_of(self._leader)
        allowed = {Shard(dim): letter for dim, letter in enumerate(layout) if letter in _AXES}
        if placement == Replicate():
            return None
        if type(placement) is Shard and placement in allowed:
            return allowed[placement]
        options = "".join(f" or {shard!r} ({_AXES[axis]})" for shard, axis in allowed.items())
        raise self.call.error(
            f"{self._leader} must be Replicate(){options} on mesh dimension {mesh_dim}, "
            f"got {placement!r}"
        )

    def _shard(self, layout: str, mesh_dim: int) -> Placement | None:
        """How a mesh dimension that cuts an axis shards a tensor; None if it lacks the axis."""
        dim = layout.lower().find(str(self.axes[mesh_dim]))
        return None if dim < 0 else Shard(dim)

    def _placements(self, layout: str, whole: Container[str] = _AXES) -> Placements:
        return tuple(
            Replicate()
            if axis is None
            else self._shard(layout, i) or (Replicate() if axis in whole else Partial())
            for i, axis in enumerate(self.axes)
        )

    def _span(self, axis: str, coordinate: Iterable[int]) -> tuple[int, int]:
        start, length = 0, self.sizes.get(axis, 1)
        for cut, parts, index in zip(self.axes, self.mesh.shape, coordinate, strict=True):
            if cut == axis:
                offset, length = chunk(length, parts, index)
                start += offset
        return start, length

    def _after_exchange(self, path: str) -> Placements:
        layout = self._layout_of(path)
        vanishing: list[Placement] = [Shard(layout.index("g"))] if "g" in layout else []
        if path in self._summed:
            vanishing.append(Partial())
        return tuple(
            Replicate() if type(p) in (Shard, Partial) and p in vanishing else p
            for p in self._dtensor(path).placements
        )

    @cached_property
    def _moves(self) -> dict[str, Placements]:
        return {
            path: placements
            for path, tensor in self.call.tensors.items()
            if isinstance(tensor, DTensor)
            and (placements := self._after_exchange(path)) != tensor.placements
        }

    def _stand_in(self, path: str) -> DTensor:
        """An uninitialised tensor, placed as this one is after the exchange."""
        x = self._dtensor(path)
        return empty(x.shape, dtype=x.dtype, device_mesh=self.mesh, placements=self._moves[path])

    def _accepted(self, path: str, mesh_dim: int) -> list[Placement]:
        needed = self._placements(self._layout_of(path))[mesh_dim]
        return list(dict.fromkeys([needed, Replicate()])) if path.endswith(_MASKS) else [needed]

    def _check_leader(self) -> None:
        if "h" in self.axes and not self._span("h", [n - 1 for n in self.mesh.shape])[1]:
            raise self.call.error(
                f"{self._leader} must leave none of its {self.parts('h')} shards without heads, "
                f"got {self.sizes['h']} heads"
            )

    def _check(self, path: str) -> None:
        tensor = self.call.tensors[path]
        if path in self._layouts or isinstance(tensor, DTensor):
            if (mesh := self._dtensor(path).device_mesh) != self.mesh:
                raise self.call.error(
                    f"{path} must be on the mesh of {self._leader}, {self.mesh}, got {mesh}"
                )
            leading = self._dtensor(self._leader).placements
            for i, placement in enumerate(self._after_exchange(path)):
                accepted = self._accepted(path, i)
                if not any(type(placement) is type(p) and placement == p for p in accepted):
                    raise self.call.error(
                        f"{path} must be {' or '.join(map(repr, accepted))} on mesh dimension {i}, "
                        f"where {self._leader} is {leading[i]!r}, "
                        f"got {self._dtensor(path).placements[i]!r}"
                    )
        self._check_sizes(path)

    def _check_sizes(self, path: str) -> None:
        """Shards of unequal tensors could pass on some ranks, with the wrong rows side by side."""
        shape = self.call.tensors[path].shape
        for dim, (letter, size) in enumerate(zip(self._layout_of(path), shape, strict=False)):
            axis = letter.lower()
            if axis not in self.axes or size == self.sizes[axis]:
                continue
            leading = f"the {self.sizes[axis]} {_AXES[axis]} of {self._leader}"
            if letter == axis:
                raise self.call.error(
                    f"dimension {dim} of {path} must match {leading}, got {list(shape)}"
                )
            if size % self.parts(axis) or self.sizes[axis] % self.parts(axis):
                raise self.call.error(
                    f"dimension {dim} of {path} and {leading} must both divide into "
                    f"{self.parts(axis)} equal shards, got {list(shape)}"
                )

    def _localized(self, call: Call) -> Call:
        return call.with_tensors({path: self._local(path, x) for path, x in call.tensors.items()})

    def _local(self, path: str, tensor: Tensor) -> Tensor:
        layout = self._layout_of(path)
        if isinstance(tensor, DTensor):
            if path.endswith(_MASKS):
                tensor = tensor.redistribute(placements=self._placements(layout))
            return tensor.to_local(grad_placements=self._placements(layout, whole=""))
        for dim, axis in enumerate(layout):
            if axis in self.axes:
                tensor = tensor.narrow(dim, *self.span(axis))
        return tensor

    def _place(self, local: Tensor, layout: str, whole: str) -> DTensor:
        source = None
        if layout.startswith("="):
            source = self.call.tensors.get(layout[1:])
            absent = source is None
            layout = "" if absent else self._layout_of(layout[1:])
        else:
            layout = self._layout(layout)
            absent = local.dim() < len(layout)  # such a result has the shape [0]
        if absent:
            return DTensor.from_local(local, self.mesh)
        placements, shape = self._placements(layout, whole), list(local.shape)
        for dim, letter in enumerate(layout):
            if any(getattr(placement, "dim", None) == dim for placement in placements):
                shape[dim] = self.sizes[letter] if source is None else source.shape[dim]
        # DTensor takes a view of a shard for granted if the whole claims to be contiguous.
        stride = (torch.empty(shape, device="meta") if local.is_contiguous() else local).stride()
        return DTensor.from_local(
            local, self.mesh, placements, shape=torch.Size(shape), stride=stride
        )
