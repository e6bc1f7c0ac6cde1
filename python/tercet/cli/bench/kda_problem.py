"""Kimi Delta Attention as a benchmark, with all three activations fused."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

import tercet
from tercet.cli.bench.inputs import normal, size_bytes
from tercet.cli.bench.problem import Passes, Problem, over
from tercet.reference.kda_chunked import chunked_kda

_SAMPLED_HEADS = 4
LOWER_BOUND = -5.0

# The range of dt_bias. Under the bounded gate, a token keeps 99.5% of the state at -7, and 1% at 3.
_BIASES = {
    "random": (-2, 2),
    "slow": (-8, -6),
    "fast": (2, 4),
    "mixed": (-8, 4),
    "softplus": (-7, 0),
}


def gate_parameters(kind: str, heads: int, width: int) -> dict[str, Tensor]:
    """``a_log`` and ``dt_bias``, on the CPU. Softplus has the rates that models start from."""
    rates = torch.empty(heads).uniform_(*((1, 16) if kind == "softplus" else (0.8, 1.25)))
    return {"a_log": rates.log(), "dt_bias": torch.empty(heads * width).uniform_(*_BIASES[kind])}


@dataclass(frozen=True)
class Kda:
    """``gate`` is softplus, or bounded with random, slow, fast or mixed decay."""

    batch: int
    tokens: int
    heads: int
    _: KW_ONLY
    width: int = 128
    gate: str = "random"
    documents: int | None = None  # of random lengths, packed into one row
    recompute: bool = True

    def __str__(self) -> str:
        packed = f" in {self.documents} documents" if self.documents else ""
        gate = "softplus gate" if self.gate == "softplus" else f"bounded gate, {self.gate} decay"
        sizes = f"{self.batch}x{self.tokens} tokens{packed}, {self.heads} heads of {self.width}"
        return f"{sizes}, {gate}" + ("" if self.recompute else ", no recomputation")

    def build(self, device: torch.device) -> "KdaProblem":
        return KdaProblem(self, device)


@dataclass(frozen=True)
class KdaStep:
    sequences: int
    heads: int
    width: int = 128

    def __str__(self) -> str:
        return f"one token of {self.sequences} sequences, {self.heads} heads of {self.width}"

    def build(self, device: torch.device) -> "StepProblem":
        return StepProblem(Kda(self.sequences, 1, self.heads, width=self.width), device)


class KdaProblem(Problem):
    """A token depends on all before it, so the check samples whole heads."""

    sample_dim = 2
    limits = 1e-2, 2e-2
    excused = "d_g", "d_a_log", "d_dt_bias"  # sums that cancel under fast decay

    def __init__(self, shape: Kda, device: torch.device) -> None:
        self.shape = shape
        rows = shape.batch, shape.tokens, shape.heads
        tokens = {name: normal(device, *rows, shape.width) for name in "qkvg"}
        parameters = gate_parameters(shape.gate, shape.heads, shape.width)
        super().__init__(
            tokens | {"beta": normal(device, *rows)},
            {name: parameter.to(device) for name, parameter in parameters.items()},
        )
        self.sample = torch.randperm(shape.heads)[:_SAMPLED_HEADS].to(device)
        self.arguments: dict[str, Any] = {**self.per_query, **self.shared}
        self.arguments |= {"normalize": True, "lower_bound": LOWER_BOUND, "beta_limit": 1.0}
        self.arguments["gate"] = "softplus" if shape.gate == "softplus" else "bounded"
        if shape.documents:
            cuts = torch.randperm(shape.tokens - 1)[: shape.documents - 1] + 1
            offsets = [0, *sorted(cuts.tolist()), shape.tokens]
            self.arguments["offsets"] = torch.tensor(offsets, dtype=torch.int32, device=device)

    def run(self, backend: str | None) -> Tensor:
        return tercet.kda(**self.arguments, recompute=self.shape.recompute, backend=backend)[0]

    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        a_log, dt_bias = inputs["a_log"], inputs["dt_bias"].view(self.shape.heads, -1)
        parameters = {"a_log": a_log[self.sample], "dt_bias": dt_bias[self.sample].flatten()}
        arguments: dict[str, Any] = self.arguments | inputs | parameters
        return chunked_kda(**arguments)[0]

    def flops(self, passes: Passes) -> int:
        return over(passes, 6, 12) * self.per_query["k"].numel() * self.shape.width

    def traffic_bytes(self, passes: Passes) -> int:
        inputs, out = size_bytes(*self.leaves), size_bytes(self.per_query["v"])
        return over(passes, inputs + out, 2 * inputs + out)


class StepProblem(KdaProblem):
    def __init__(self, shape: Kda, device: torch.device) -> None:
        super().__init__(shape, device)
        self.state = torch.randn(shape.batch, shape.heads, shape.width, shape.width, device=device)
        token = {name: tensor.detach()[:, 0] for name, tensor in self.per_query.items()}
        self.step_arguments: dict[str, Any] = self.arguments | token | {"state": self.state}

    def run(self, backend: str | None) -> Tensor:
        out, _ = tercet.kda_step(**self.step_arguments, backend=backend)
        return out[:, None]

    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        return super().reference(inputs | {"initial_state": self.state[:, self.sample]})

    def traffic_bytes(self, passes: Passes) -> int:
        return super().traffic_bytes(passes) + 2 * self.state.nbytes
