"""Shards of the Ascend entry points, whose TND tensors hold batch rows and tokens in one dimension.

Layouts have two more letters:

    q   queries, which data parallelism cuts first and context parallelism then
    k   keys, which data parallelism cuts. Whether they are sharded tells the two apart

Lengths are the rank's own under data parallelism, and precede any context-parallel cut.
"""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.distributed.tensor import Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from tercet.compat.hyper_parallel._layout import QueryShard
from tercet.ops.key_ranges import Counts
from tercet.parallel._dtensor.call import Call
from tercet.parallel._dtensor.shards import Placements, Shards, chunk

_QUERY_BOUNDS = "cu_seq_lens_q", "actual_seq_qlen"


@dataclass(frozen=True)
class _Cut:
    """Takes one of ``parts`` shards from each of ``runs`` equal runs of a last dimension."""

    runs: int
    parts: int
    index: int

    def __call__(self, x: Tensor) -> Tensor:
        length = x.shape[-1] // self.runs
        rows: Tensor = x.unflatten(-1, (self.runs, length))
        return rows.narrow(-1, *chunk(length, self.parts, self.index)).flatten(-2)


class AscendShards(Shards):
    """:class:`Shards` whose local call masks each query by its place in the whole call.

    Args:
        flattens: Whether the entry point turns BSND arguments into TND.
    """

    def __init__(self, call: Call, layouts: dict[str, str], flattens: bool = False) -> None:
        self._flattens = flattens
        self._keys = [path for path in layouts if "k" in layouts[path] and path in call.tensors]
        super().__init__(call, layouts)

    def _check_leader(self) -> None:
        leader = self._dtensor(self._leader)
        if self._flattens:
            self.sizes["q"] = math.prod(leader.shape[:2])
        if "q" not in self.sizes:
            return
        cuts = [axis for i, axis in enumerate(self.axes) if axis and self.mesh.size(i) > 1]
        if cuts != sorted(cuts):
            raise self.call.error(
                f"{self._leader} must have its data-parallel mesh dimensions before its "
                f"context-parallel ones, got {leader.placements}"
            )
        if "b" in self.sizes and self.sizes["b"] % self.parts("b"):
            raise self.call.error(
                f"{self._leader} must have a batch that divides into {self.parts('b')} equal "
                f"shards, got {list(leader.shape)}"
            )

    def _axis(self, mesh_dim: int, placement: Placement) -> str | None:
        if "q" not in self.sizes or placement == Replicate():
            return super()._axis(mesh_dim, placement)
        if not isinstance(placement, Shard | _StridedShard) or placement.dim != 0:
            raise self.call.error(
                f"{self._leader} must be Replicate() or Shard(dim=0) (tokens) on mesh dimension "
                f"{mesh_dim}, got {placement!r}"
            )
        keys = self._dtensor(self._keys[0]).placements if self._keys else ()
        return "b" if type(placement) is Shard and Shard(0) in keys[mesh_dim:][:1] else "t"

    def _runs(self, mesh_dim: int) -> int:
        """How many batch rows lie in the flattened queries that a mesh dimension cuts."""
        if "b" in self.sizes:
            return self.span("b")[1] if self._flattens and self.axes[mesh_dim] == "t" else 1
        return int(getattr(self._dtensor(self._leader).placements[mesh_dim], "split_factor", 1))

    def _shard(self, layout: str, mesh_dim: int) -> Placement | None:
        if "q" not in layout:
            return super()._shard(layout.replace("k", "b"), mesh_dim)
        dim, runs = layout.index("q"), self._runs(mesh_dim)
        return _StridedShard(dim, split_factor=runs) if runs > 1 else Shard(dim)

    def _after_exchange(self, path: str) -> Placements:
        """Flattening one batch row can give a strided shard of one run, which is a plain one."""
        return tuple(
            Shard(p.dim) if isinstance(p, _StridedShard) and p.split_factor == 1 else p
            for p in super()._after_exchange(path)
        )

    def _accepted(self, path: str, mesh_dim: int) -> list[Placement]:
        if path not in self._layouts and self.axes[mesh_dim] == "b":
            return [Shard(0), Replicate()]
        return super()._accepted(path, mesh_dim)

    def _check_sizes(self, path: str) -> None:
        super()._check_sizes(path)
        layout, shape = self._layout_of(path), self.call.tensors[path].shape
        if "q" in layout and shape[layout.index("q")] != (queries := self.sizes["q"]):
            raise self.call.error(
                f"dimension {layout.index('q')} of {path} must match the {queries} queries of "
                f"{self._leader}, got {list(shape)}"
            )

    def _localized(self, call: Call) -> Call:
        local = super()._localized(call)
        name = next(name for name in _QUERY_BOUNDS if name in call.arguments)
        return local.given(**{name: self._query_shard(local[name])})

    def _query_shard(self, bounds: Counts | None) -> QueryShard:
        row = self.sizes.get("t", 0)
        if "t" in self.sizes:
            count = row * (self.span("b")[1] if self._flattens else 1)
        else:
            count = self.sizes["q"]
            for i in self.mesh_dims("b"):
                count = chunk(count, self.mesh.size(i), self.coordinate[i])[1]
        cuts = [
            _Cut(self._runs(i), self.mesh.size(i), self.coordinate[i]) for i in self.mesh_dims("t")
        ]
        origin = self.span("b")[0] * row + self.span("t")[0], row, 0
        return QueryShard(bounds, count, tuple(cuts), origin)
