"""What context parallelism adds to KDA: a middle rank's work, without its messages."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

import tercet
from tercet.cli.bench import contenders as by
from tercet.cli.bench import dsa_shard
from tercet.cli.bench.case import Case
from tercet.cli.bench.kda_problem import LOWER_BOUND, Kda, KdaProblem
from tercet.compat.hyper_parallel import fused_chunk_kda_p2p
from tercet.parallel._kda_boundary import advance

GROUPS = dsa_shard.GROUPS


@dataclass(frozen=True)
class KdaShard(Kda):
    def build(self, device: torch.device) -> "ShardProblem":
        return ShardProblem(self, device)


class _Neighbours:
    """Stands for the ranks on either side. It computes what a relay would send them."""

    def __init__(self, entering: Tensor) -> None:
        self.entering, self.d_leaving = entering, torch.zeros_like(entering)

    def forward(self, state: Tensor, matrix: Tensor) -> Tensor:
        advance(self.entering, state, matrix, backward=False)
        return self.entering

    def backward(self, gradient: Tensor, matrix: Tensor) -> Tensor:
        advance(self.d_leaving, gradient, matrix, backward=True)
        return self.d_leaving


class ShardProblem(KdaProblem):
    """One document crosses both of the shard's edges, which costs the most."""

    def __init__(self, shape: Kda, device: torch.device) -> None:
        super().__init__(shape, device)
        self.state = torch.randn(shape.batch, shape.heads, shape.width, shape.width, device=device)
        self.neighbours = _Neighbours(self.state)

    def run(self, backend: str | None) -> Tensor:
        q, k, v, g, beta = self.per_query.values()
        return fused_chunk_kda_p2p(
            *(q, k, v, g, beta),
            a_log=self.shared["a_log"],
            dt_bias=self.shared["dt_bias"],
            cp_group=None,
            prev_rank=None,
            next_rank=None,
            cp_rank=1,
            cp_size=3,
            lower_bound=LOWER_BOUND,
            state_cp=self.neighbours,
        )

    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        return super().reference(inputs | {"initial_state": self.state[:, self.sample]})


def _plain(problem: ShardProblem) -> Callable[[], Tensor]:
    return lambda: tercet.kda(**problem.arguments, initial_state=problem.state)[0]


def cases() -> Iterator[Case]:
    contenders = by.TERCET, by.Contender("plain", _plain)
    for heads in (96, 32):
        yield Case(f"shard-kda-h{heads}", KdaShard(1, 8192, heads, gate="slow"), "both", contenders)
