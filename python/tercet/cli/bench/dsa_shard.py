"""One rank's kernels in a context-parallel DSA step, without the messages."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from tercet import KeyRanges
from tercet.cli.bench.case import Case
from tercet.cli.bench.dsa_step import Step, StepProblem
from tercet.cli.bench.inputs import normal
from tercet.cli.bench.problem import Problem

GROUPS = {"shard": "One rank's kernels under context parallelism, forward and backward"}


@dataclass(frozen=True)
class Shard:
    """The last of ``ranks`` zigzag shards, which is the middle of the sequence.

    Every shard scores as many keys. The earliest queries, which this one lacks, pick from so few
    that they stay in cache.
    """

    whole: Step
    ranks: int

    def __str__(self) -> str:
        return f"the middle 1/{self.ranks} of the queries of {self.whole}"

    def build(self, device: torch.device) -> "ShardProblem":
        return ShardProblem(self, device)


class ShardProblem(StepProblem):
    """A short step whose keys are replaced by those of all ranks. A window gets no halo."""

    def __init__(self, shape: Shard, device: torch.device) -> None:
        whole, ratio = shape.whole, shape.whole.ratio or 1
        queries = whole.tokens // shape.ranks
        super().__init__(replace(whole, tokens=queries), device)
        middle = slice(first := (whole.tokens - queries) // 2, first + queries)
        causal = KeyRanges.causal(whole.tokens, ratio=ratio, device=device)
        self.ranges = KeyRanges(causal.start[middle], causal.end[middle])
        gathered = {
            name: normal(device, 1, whole.tokens // ratio, self.shared[name].shape[-1])
            for name in ("kv", "index_k")
        }
        Problem.__init__(self, self.per_query, self.shared | gathered)


def cases() -> Iterator[Case]:
    """Two sizes tell the cost of a query from the cost of a call."""
    models = {"v32": Step(2**20, 128, 2048), "v4": Step(2**20, 64, 512, width=512, ratio=4)}
    for name, whole in models.items():
        for ranks in (256, 64):
            yield Case(f"shard-{name}-of{ranks}", Shard(whole, ranks), "both")
