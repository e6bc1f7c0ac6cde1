"""The convolution and the gated norm around Kimi Delta Attention."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tercet import reference
from tercet.cli.bench import contenders as by
from tercet.cli.bench.case import Case
from tercet.cli.bench.inputs import normal
from tercet.cli.bench.problem import Passes, Problem, over
from tercet.ops.causal_conv import causal_conv
from tercet.ops.gated_rms_norm import gated_rms_norm

GROUPS = {
    "conv": "Causal convolution of width 4, with SiLU",
    "norm": "Gated RMSNorm",
}

_WIDTH = 4


@dataclass(frozen=True)
class Convolution:
    tokens: int
    heads: int
    head_dim: int = 128

    def __str__(self) -> str:
        return f"{self.tokens} tokens, {self.heads} heads of {self.head_dim}"

    def build(self, device: torch.device) -> Problem:
        return ConvolutionProblem(normal(device, 1, self.tokens, self.heads * self.head_dim))


class Norm(Convolution):
    def build(self, device: torch.device) -> Problem:
        return NormProblem(normal(device, 1, self.tokens, self.heads, self.head_dim))


class ConvolutionProblem(Problem):
    """Convolves a layer's queries."""

    def __init__(self, q: Tensor) -> None:
        self.q, self.weight = q, torch.randn(q.shape[-1], _WIDTH, device=q.device) / 2
        super().__init__({"q": q}, {"weight": self.weight})
        # A sampled token reads its neighbours too, so the reference needs them all.
        self.per_query, self.shared = {}, self.per_query | self.shared

    def run(self, backend: str | None) -> Tensor:
        return causal_conv(self.q, self.weight, activation="silu", backend=backend)[0]

    def eager(self) -> Tensor:
        weight, (_, tokens, channels) = self.weight[:, None].to(self.q.dtype), self.q.shape
        out = functional.conv1d(self.q.mT, weight, padding=_WIDTH - 1, groups=channels)
        return functional.silu(out[..., :tokens]).mT

    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        rows = self.sample[:, None] + torch.arange(1 - _WIDTH, 1, device=self.q.device)
        windows = inputs["q"][0, rows.clamp(min=0)] * (rows >= 0)[..., None]
        return reference.causal_conv(windows, inputs["weight"], activation="silu")[0][None, :, -1]

    def flops(self, passes: Passes) -> int:
        return self.q.numel() * _WIDTH * over(passes, 2, 4)

    def traffic_bytes(self, passes: Passes) -> int:
        return self.q.nbytes * over(passes, 2, 3)


class NormProblem(Problem):
    """Normalises what each query has read."""

    def __init__(self, q: Tensor) -> None:
        self.q, self.gate = q, torch.randn_like(q)
        self.weight = torch.rand(q.shape[-1], device=q.device) + 0.5
        super().__init__({"q": q, "gate": self.gate}, {"weight": self.weight})

    def run(self, backend: str | None) -> Tensor:
        return gated_rms_norm(self.q, self.gate, self.weight, backend=backend)

    def eager(self) -> Tensor:
        weight = self.weight.to(self.q.dtype)
        return functional.rms_norm(self.q, list(weight.shape), weight, 1e-5) * self.gate.sigmoid()

    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        return reference.gated_rms_norm(inputs["q"], inputs["gate"], inputs["weight"])

    def flops(self, passes: Passes) -> int:
        return self.q.numel() * over(passes, 5, 12)

    def traffic_bytes(self, passes: Passes) -> int:
        return self.q.nbytes * over(passes, 3, 5)


def _eager(problem: ConvolutionProblem | NormProblem) -> Callable[[], Tensor]:
    return problem.eager


def cases() -> Iterator[Case]:
    eager = by.Contender("eager", _eager, rounds=True)
    for name, shape in (("conv", Convolution), ("norm", Norm)):
        yield Case(f"{name}-forward", shape(8192, 96), "forward")
        yield Case(f"{name}-backward", shape(8192, 96), "backward")
        yield Case(f"cuda-{name}", shape(8192, 32), "both", (by.TERCET_CUDA, eager))
        yield Case(f"cpu-{name}", shape(1024, 16), "both", (by.TERCET, eager), "cpu")
