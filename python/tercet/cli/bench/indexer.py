"""The indexer as a benchmark: its scores with top-k, and its KL loss."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

import tercet
from tercet import KeyRanges, Teacher, reference
from tercet.cli.bench.inputs import normal, random_picks, size_bytes
from tercet.cli.bench.problem import Check, Passes, Problem, over

_GRID = 128
_FP8_LIMIT = 2e-3


@dataclass(frozen=True)
class _Indexer:
    """The last ``queries`` queries of a causal sequence, each listing ``topk`` of its keys."""

    queries: int
    heads: int
    keys: int
    topk: int
    _: KW_ONLY
    width: int = 128
    batch: int = 1

    def __str__(self) -> str:
        return (
            f"{self.batch}x{self.queries} queries, {self.heads} heads of {self.width}, "
            f"{self.topk} of {self.keys} causal keys"
        )


@dataclass(frozen=True)
class TopK(_Indexer):
    def build(self, device: torch.device) -> "TopKProblem":
        return TopKProblem(self, device)


@dataclass(frozen=True)
class Fp8TopK(TopK):
    def __str__(self) -> str:
        return f"{super().__str__()}, FP8"

    def build(self, device: torch.device) -> "Fp8Problem":
        return Fp8Problem(self, device)


@dataclass(frozen=True, kw_only=True)
class Divergence(_Indexer):
    """The target is given, or comes from a teacher of ``(heads, width)``."""

    teacher: tuple[int, int] | None = None

    def __str__(self) -> str:
        source = "teacher of {}x{}".format(*self.teacher) if self.teacher else "given target"
        return f"{super().__str__()}, {source}"

    def build(self, device: torch.device) -> "DivergenceProblem":
        return DivergenceProblem(self, device)


class _IndexerProblem(Problem):
    def __init__(self, shape: _Indexer, device: torch.device) -> None:
        self.q = _operand(device, shape.batch, shape.queries, shape.heads, shape.width)
        self.k = _operand(device, shape.batch, shape.keys, shape.width)
        scale = (shape.heads * shape.width) ** -0.5
        self.weights = scale * torch.randn(self.q.shape[:-1], device=device)
        self.ranges = KeyRanges.causal(shape.queries, shape.keys, device=device)
        self.topk = shape.topk
        super().__init__({"q": self.q, "weights": self.weights}, {"k": self.k})


class TopKProblem(_IndexerProblem):
    def run(self, backend: str | None) -> Tensor:
        inputs = self.q, self.k, self.weights
        return tercet.index_topk(*inputs, self.topk, self.ranges, backend=backend)

    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        return reference.index_scores(inputs["q"], inputs["k"], inputs["weights"])

    def check_output(self, out: Tensor) -> Check:
        """The most by which a key left out beats a pick, as a share of the row's largest score."""
        scores, picks = self._expected_output, out[:, self.sample].long()
        key = torch.arange(scores.shape[-1], device=out.device)
        visible = key < self.ranges.end[self.sample, None]
        picked = scores.new_zeros(*picks.shape[:-1], len(key) + 1, dtype=torch.bool)
        picked = picked.scatter_(-1, picks.where(picks >= 0, len(key)).clamp(max=len(key)), True)
        picked = picked[..., :-1] & visible
        needed = visible.sum(-1).clamp(max=self.topk)
        if ((picked.sum(-1) != needed) | ((picks >= 0).sum(-1) != needed)).any():
            raise ValueError("a list holds a repeated or hidden key, or too few keys")
        worst_pick = scores.where(picked, torch.inf).amin(-1)
        best_left = scores.where(visible & ~picked, -torch.inf).amax(-1)
        largest = scores.where(visible, 0).abs().amax(-1).clamp(min=torch.finfo().tiny)
        return Check(float(((best_left - worst_pick).clamp(min=0) / largest).max()), 1e-5)

    def flops(self, passes: Passes) -> int:
        batch, _, heads, width = self.q.shape
        return 2 * heads * width * batch * int(self.ranges.end.sum())

    def traffic_bytes(self, passes: Passes) -> int:
        lists = self.q.shape[:2].numel() * self.topk * torch.int32.itemsize
        return size_bytes(*self.leaves) + lists


class Fp8Problem(TopKProblem):
    """Quantising is left out of the time, and the truth is that of the quantised inputs."""

    def __init__(self, shape: TopK, device: torch.device) -> None:
        super().__init__(shape, device)
        self.q8, self.q_scales = tercet.quantize_fp8(self.q)
        self.k8, self.k_scales = tercet.quantize_fp8(self.k)

    def run(self, backend: str | None) -> Tensor:
        inputs = self.q8, self.k8, self.weights, self.topk, self.ranges
        return tercet.index_topk(
            *inputs, q_scales=self.q_scales, k_scales=self.k_scales, backend=backend
        )

    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        q = self._sampled(self.q8.view(torch.uint8)).view(self.q8.dtype).double()
        k = self.k8.double() * self.k_scales[..., None]
        return reference.index_scores(q, k, inputs["weights"] * self._sampled(self.q_scales))

    def check_output(self, out: Tensor) -> Check:
        check = super().check_output(out)
        return check._replace(limit=_FP8_LIMIT) if out.is_cuda else check

    def traffic_bytes(self, passes: Passes) -> int:
        fp8 = size_bytes(self.q8, self.q_scales, self.k8, self.k_scales)
        return super().traffic_bytes(passes) - size_bytes(self.q, self.k) + fp8


class DivergenceProblem(_IndexerProblem):
    target: Teacher | Tensor

    def __init__(self, shape: Divergence, device: torch.device) -> None:
        super().__init__(shape, device)
        self.indices = random_picks(self.k, shape.queries, shape.topk, self.ranges)
        live = self.indices >= 0
        if shape.teacher is None:
            logits = torch.randn(live.shape, device=device)
            self.target = logits.where(live, -torch.inf).softmax(dim=-1)
            return
        heads, width = shape.teacher
        q = normal(device, shape.batch, shape.queries, heads, width)
        kv = normal(device, shape.batch, shape.keys, width)
        # The log-sum-exp of n standard normal logits is near log(n) + 1/2. The loss is defined for
        # any value, and with this estimate the case does not depend on the attention kernels.
        lse = live.sum(-1, keepdim=True).log() + torch.rand(q.shape[:-1], device=device)
        self.target = Teacher(q, kv, lse)

    def run(self, backend: str | None) -> Tensor:
        inputs = self.q, self.k, self.weights, self.target, self.indices, self.ranges
        return tercet.indexer_loss(*inputs, reduction="none", backend=backend)

    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        target, sample = self.target, self.sample
        if isinstance(target, Teacher):
            target = Teacher(
                target.q[:, sample].double(), target.kv.double(), target.lse[:, sample]
            )
        else:
            target = target[:, sample]
        return reference.indexer_loss(
            inputs["q"],
            inputs["k"],
            inputs["weights"],
            target,
            self.indices[:, sample],
            self.sampled(self.ranges),
            reduction="none",
        )

    def flops(self, passes: Passes) -> int:
        scores = self.q.shape[2:].numel()
        teacher = self.target.q.shape[2:].numel() if isinstance(self.target, Teacher) else 0
        return 2 * int((self.indices >= 0).sum()) * over(passes, teacher + scores, 2 * scores)

    def traffic_bytes(self, passes: Passes) -> int:
        target = self.target
        sources = (target.q, target.kv, target.lse) if isinstance(target, Teacher) else (target,)
        gradients = size_bytes(*self.leaves)
        inputs = gradients + self.indices.nbytes
        return over(passes, inputs + size_bytes(*sources), inputs + gradients)


def _operand(device: torch.device, *shape: int) -> Tensor:
    """fp32 values lie on a grid that makes their dot products exact.

    Otherwise rounding may take one across the ReLU's kink, and a correct gradient fails its check.
    """
    values = normal(device, *shape)
    return (values * _GRID).round() / _GRID if values.dtype == torch.float32 else values
