"""The indexer's dense warm-up."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor

from tercet import KeyRanges, Teacher, reference
from tercet.cli.bench import contenders as by
from tercet.cli.bench import eager
from tercet.cli.bench.case import Case
from tercet.cli.bench.indexer import TopK, _IndexerProblem
from tercet.cli.bench.inputs import normal, size_bytes
from tercet.cli.bench.problem import Check, Passes, Problem, over, relative_error
from tercet.ops.indexer_loss import Reduction, indexer_loss
from tercet.ops.statistics import attention_statistics

GROUPS = {"dense": "Dense KL loss with gradients"}


@dataclass(frozen=True)
class DenseLoss:
    """A causal sequence. Each of the teacher's heads has its own keys."""

    tokens: int
    heads: int
    index_heads: int
    _: KW_ONLY
    width: int = 128
    rope: int = 64
    per_row: bool = False

    def __str__(self) -> str:
        return (
            f"{self.tokens} causal tokens, {self.index_heads} heads of 128, teacher of "
            f"{self.heads}x({self.width}+{self.rope}), {'per row' if self.per_row else 'summed'}"
        )

    def build(self, device: torch.device) -> Problem:
        return (RowsProblem if self.per_row else SumProblem)(self, device)


class RowsProblem(_IndexerProblem):
    def __init__(self, shape: DenseLoss, device: torch.device) -> None:
        super().__init__(TopK(shape.tokens, shape.index_heads, shape.tokens, 0), device)
        q, k, q_rope, k_rope = (
            normal(device, 1, shape.tokens, shape.heads, width)
            for width in (shape.width, shape.width, shape.rope, shape.rope)
        )
        self.operands = q, k, q_rope, k_rope
        lse = attention_statistics(q, k, self.ranges, q_rope=q_rope, k_rope=k_rope).lse
        self.teacher = Teacher(q, k, lse, q_rope=q_rope, k_rope=k_rope)
        self.backend: str | None = None

    def loss(self, ranges: KeyRanges, reduction: Reduction) -> Tensor:
        inputs = self.q, self.k, self.weights, self.teacher, None, ranges
        return indexer_loss(*inputs, reduction=reduction, backend=self.backend)

    def run(self, backend: str | None) -> Tensor:
        self.backend = backend
        return self.loss(self.ranges, "none")

    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        q, k, q_rope, k_rope = self.operands
        q, q_rope, lse = (x[:, self.sample].double() for x in (q, q_rope, self.teacher.lse))
        teacher = Teacher(q, k.double(), lse, q_rope=q_rope, k_rope=k_rope.double())
        indexer = inputs["q"], inputs["k"], inputs["weights"]
        ranges = self.sampled(self.ranges)
        return reference.indexer_loss(*indexer, teacher, None, ranges, reduction="none")

    def flops(self, passes: Passes) -> int:
        q, _, q_rope, _ = self.operands
        scores, teacher = self.q.shape[2:].numel(), q.shape[2:].numel() + q_rope.shape[2:].numel()
        return 2 * int(self.ranges.end.sum()) * over(passes, teacher + scores, 2 * scores)

    def traffic_bytes(self, passes: Passes) -> int:
        indexer = size_bytes(*self.leaves)
        return over(passes, indexer + size_bytes(*self.operands, self.teacher.lse), 2 * indexer)


class SumProblem(RowsProblem):
    """A sum hides its rows, so it is checked by its parts."""

    def run(self, backend: str | None) -> Tensor:
        self.backend = backend
        return self.loss(self.ranges, "sum")

    def check_output(self, out: Tensor) -> Check:
        rows = self.loss(self.ranges, "none").detach()
        error, limit = super().check_output(rows)
        return Check(error + relative_error(out, rows.double().sum()), limit)

    def check_gradients(self, out: Tensor) -> dict[str, Check]:
        """The sampled queries' own gradients, and the keys' with every other query as padding."""
        inputs = {name: x.requires_grad_() for name, x in self._float64_inputs().items()}
        expected = torch.autograd.grad(self.reference(inputs).sum(), list(inputs.values()))
        own = torch.autograd.grad(out, list(self.per_query.values()), retain_graph=True)
        start, end = self.ranges.start, self.ranges.end
        sampled = KeyRanges(start, start.index_copy(0, self.sample, end[self.sample]))
        actual = *map(self._sampled, own), *torch.autograd.grad(self.loss(sampled, "sum"), self.k)
        limit = 1e-4 if self.is_fp32 else self.limits[1]
        return {
            f"d_{name}": Check(relative_error(found, truth), limit)
            for name, found, truth in zip(inputs, actual, expected, strict=True)
        }


def _eager(problem: SumProblem) -> eager.Call:
    inputs = problem.q, problem.k, problem.weights, problem.teacher, problem.ranges
    return eager.dense_divergence(*inputs)


EAGER = by.Contender("eager", _eager, rounds=True)


def cases() -> Iterator[Case]:
    deepseek = DenseLoss(16384, 128, 64)
    yield Case("dense-kl-16k", deepseek, "both")
    yield Case("dense-kl-16k-forward", deepseek, "forward")
    yield Case("dense-kl-16k-rows", replace(deepseek, per_row=True), "both")
    yield Case("dense-kl-16k-glm", DenseLoss(16384, 64, 32, width=192), "both")
    yield Case("cuda-dense-kl", DenseLoss(4096, 32, 32), "both", (by.TERCET_CUDA,))
    yield Case("cpu-dense-kl", DenseLoss(1024, 16, 16), "both", (by.TERCET, EAGER), "cpu")
