"""The indexer's other forms as benchmarks: FP8, paged keys, and hyper-parallel's entry points."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

import tercet
from tercet import Teacher, reference
from tercet.cli.bench import contenders as by
from tercet.cli.bench.case import Case
from tercet.cli.bench.indexer import Divergence, DivergenceProblem, Fp8TopK, TopK, TopKProblem
from tercet.cli.bench.inputs import normal
from tercet.cli.bench.peers.indexer import CUDNN_TOPK, DEEP_GEMM, DEEP_GEMM_SCORES
from tercet.cli.bench.problem import Check, Passes, Problem
from tercet.compat import hyper_parallel

GROUPS = {
    "indexer": "The indexer over FP8 and paged keys, its quantiser, and hyper-parallel's forms",
}

K = 1024
_PAGE = 64


@dataclass(frozen=True)
class PagedTopK(TopK):
    def __str__(self) -> str:
        return f"{super().__str__()}, in shuffled pages of {_PAGE}"

    def build(self, device: torch.device) -> TopKProblem:
        return PagedProblem(self, device)


@dataclass(frozen=True, kw_only=True)
class Gradients(Divergence):
    def build(self, device: torch.device) -> DivergenceProblem:
        return GradientsProblem(self, device)


@dataclass(frozen=True)
class Quantize:
    tokens: int
    heads: int
    width: int = 128

    def __str__(self) -> str:
        return f"{self.tokens} tokens, {self.heads} heads of {self.width}"

    def build(self, device: torch.device) -> Problem:
        return QuantizeProblem(normal(device, 1, self.tokens, self.heads, self.width))


class PagedProblem(TopKProblem):
    def __init__(self, shape: TopK, device: torch.device) -> None:
        super().__init__(shape, device)
        pages = pad(self.k.detach(), (0, 0, 0, -shape.keys % _PAGE)).view(-1, _PAGE, shape.width)
        order = torch.randperm(len(pages), device=device)
        self.pool, self.table = pages[order], order.argsort().int().view(shape.batch, -1)

    def run(self, backend: str | None) -> Tensor:
        inputs = self.q, self.pool, self.weights, self.topk, self.ranges
        return tercet.index_topk(*inputs, block_table=self.table, backend=backend)


class GradientsProblem(DivergenceProblem):
    """The summed loss with all its gradients, of which the queries' is the result."""

    limits = 1.5e-2, 1.5e-2

    @torch.enable_grad()
    def run(self, backend: str | None) -> Tensor:
        return torch.autograd.grad(super().run(backend).sum(), self.leaves)[0]

    @torch.enable_grad()
    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        q = inputs["q"].requires_grad_()
        return torch.autograd.grad(super().reference(inputs).sum(), q)[0]

    def flops(self, passes: Passes) -> int:
        return super().flops("both")

    def traffic_bytes(self, passes: Passes) -> int:
        return super().traffic_bytes("both")


class QuantizeProblem(Problem):
    def __init__(self, q: Tensor) -> None:
        self.q = q
        super().__init__({"q": q}, {})

    def run(self, backend: str | None) -> Tensor:
        return tercet.quantize_fp8(self.q, backend=backend)[0]

    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        return reference.quantize_fp8(inputs["q"])[0].double()

    def check_output(self, out: Tensor) -> Check:
        return super().check_output(out.to(self.q.dtype))

    def flops(self, passes: Passes) -> int:
        return 2 * self.q.numel()

    def traffic_bytes(self, passes: Passes) -> int:
        return self.q.nbytes + self.q.numel() + self.q.shape[:-1].numel() * torch.float32.itemsize


def _offsets(tensor: Tensor) -> Tensor:
    """Each batch row as a document. TND is the layout that takes the most work."""
    batch, length = tensor.shape[:2]
    return length * torch.arange(batch + 1, dtype=torch.int32, device=tensor.device)


def _packed(tensor: Tensor) -> Tensor:
    """Keys or lists, with an axis for their one head."""
    return tensor.flatten(0, 1).unsqueeze(1)


def _by_score(problem: TopKProblem) -> Callable[[], Tensor]:
    inputs = problem.q, problem.k, problem.weights, problem.topk, problem.ranges
    return lambda: tercet.index_topk(*inputs, order="score")


def _lightning_indexer(problem: TopKProblem) -> Callable[[], Tensor]:
    q, k = problem.q, problem.k
    inputs = q.flatten(0, 1), _packed(k), problem.weights.flatten(0, 1), problem.topk
    bounds = _offsets(q), _offsets(k)

    def call() -> Tensor:
        picks, _ = hyper_parallel.npu_lightning_indexer(
            *inputs, *bounds, layout="TND", sparse_mode=3
        )
        return picks.view(*q.shape[:2], -1)

    return call


def _kl_gradients(problem: GradientsProblem) -> Callable[[], Tensor]:
    q, k, weights, target = problem.q, problem.k, problem.weights, problem.target
    indices, q_offsets, k_offsets = _packed(problem.indices), _offsets(q), _offsets(k)

    @torch.enable_grad()
    def call() -> Tensor:
        indexer = q.flatten(0, 1), _packed(k), weights.flatten(0, 1), indices
        if isinstance(target, Teacher):
            top = target.lse.flatten(0, 1)[None]
            *_, last = hyper_parallel.npu_sparse_lightning_indexer_grad_kl_loss(
                target.q.flatten(0, 1),
                _packed(target.kv),
                *indexer,
                top,
                torch.ones_like(top),
                target.q.shape[-1] ** -0.5,
                actual_seq_qlen=q_offsets[1:],
                actual_seq_klen=k_offsets[1:],
                layout="TND",
            )
        else:
            *_, last = hyper_parallel.npu_sparse_lightning_indexer_kl_loss_grad(
                *indexer, _packed(target), q_offsets, k_offsets, layout="TND"
            )
        return torch.autograd.grad(
            last, problem.leaves, last.detach().new_ones(()).expand_as(last)
        )[0]

    return call


def cases() -> Iterator[Case]:
    contenders = by.TERCET, DEEP_GEMM, DEEP_GEMM_SCORES, CUDNN_TOPK
    for keys in (8, 32, 128):
        shape = Fp8TopK(8 * K, 64, keys * K, 2 * K)
        yield Case(f"indexer-fp8-{keys}k", shape, "forward", contenders)
    yield Case("indexer-paged-32k", PagedTopK(8 * K, 64, 32 * K, 2 * K), "forward")
    yield Case("indexer-quantize", Quantize(32 * K, 64), "forward")

    sizes = 8 * K, 64, 32 * K, 2 * K
    forms = by.Contender("tercet", _lightning_indexer), by.Contender("native", _by_score)
    yield Case("indexer-npu-topk", TopK(*sizes), "forward", forms)
    forms = by.Contender("tercet", _kl_gradients), by.Contender("native", by.TERCET.prepare)
    yield Case("indexer-npu-kl-teacher", Gradients(*sizes, teacher=(128, 576)), "forward", forms)
    yield Case("indexer-npu-kl-target", Gradients(*sizes), "forward", forms)
