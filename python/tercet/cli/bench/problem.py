"""An operator's inputs on a device, and the truth about a sample of its queries."""

import functools
from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tercet import KeyRanges

Passes = Literal["forward", "backward", "both"]

_SAMPLED_QUERIES = 32


def over(passes: Passes, forward: int, backward: int) -> int:
    """The cost of the given passes, from the cost of each."""
    return {"forward": forward, "backward": backward, "both": forward + backward}[passes]


class Check(NamedTuple):
    """How far a result is from float64, and how far it may be."""

    error: float
    limit: float


class Problem(ABC):
    """Every tensor is batched. The reference runs in float64, on the sampled queries alone.

    Attributes:
        per_query, shared: The differentiable inputs with and without a row for each query.
        sample, sample_dim: The independent slices that are checked, and the dimension they index.
        limits: The errors allowed in the output and in gradients, with 16-bit inputs.
        excused: The gradients that a peer which rounds may get wrong.
        overlap: Where an indexer made the lists, the share of a query's picks that the next keeps.
    """

    sample_dim = 1
    limits = 5e-3, 1.5e-2
    excused: tuple[str, ...] = ()
    overlap: float | None = None

    def __init__(self, per_query: dict[str, Tensor], shared: dict[str, Tensor]) -> None:
        self.per_query, self.shared = per_query, shared
        self.leaves = [tensor.requires_grad_() for tensor in (per_query | shared).values()]
        q = per_query["q"]
        self.is_fp32 = q.dtype == torch.float32
        last = q.shape[1] - 1  # always sampled, as it ends a ragged tile
        others = torch.randperm(last)[: max(_SAMPLED_QUERIES // len(q) - 1, 1)]
        self.sample = torch.tensor([*others.tolist(), last], device=q.device)

    @abstractmethod
    def run(self, backend: str | None) -> Tensor:
        """Calls Tercet's operator."""

    @abstractmethod
    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        """The sampled queries' results, from float64 forms of the differentiable inputs."""

    @abstractmethod
    def flops(self, passes: Passes) -> int | None:
        """The operations that live keys need, if they are counted."""

    @abstractmethod
    def traffic_bytes(self, passes: Passes) -> int | None:
        """The bytes moved if every input and result moves once, if they are counted."""

    def check_output(self, out: Tensor) -> Check:
        error = relative_error(self._sampled(out), self._expected_output)
        return Check(error, 1e-4 if self.is_fp32 else self.limits[0])

    def check_gradients(self, out: Tensor) -> dict[str, Check]:
        """Differentiates the sampled queries alone, so that the keys' gradients are known too."""
        upstream, expected = self._expected_gradients
        upstream = upstream.to(out.dtype)
        d_out = torch.zeros_like(out).index_copy_(self.sample_dim, self.sample, upstream)
        gradients = torch.autograd.grad(out, self.leaves, d_out)
        checks = {}
        for (name, truth), gradient in zip(expected.items(), gradients, strict=True):
            actual = self._sampled(gradient) if name in self.per_query else gradient
            limit = 1e-4 if self.is_fp32 else self.limits[1]
            checks[f"d_{name}"] = Check(relative_error(actual, truth), limit)
        return checks

    def sampled(self, ranges: KeyRanges | None) -> KeyRanges | None:
        return ranges and KeyRanges(ranges.start[self.sample], ranges.end[self.sample])

    def _sampled(self, tensor: Tensor) -> Tensor:
        return tensor.detach().index_select(self.sample_dim, self.sample)

    def _float64_inputs(self) -> dict[str, Tensor]:
        inputs = {name: self._sampled(tensor) for name, tensor in self.per_query.items()}
        return {name: tensor.detach().double() for name, tensor in (inputs | self.shared).items()}

    @functools.cached_property
    def _expected_output(self) -> Tensor:
        return self.reference(self._float64_inputs())

    @functools.cached_property
    def _expected_gradients(self) -> tuple[Tensor, dict[str, Tensor]]:
        inputs = {name: tensor.requires_grad_() for name, tensor in self._float64_inputs().items()}
        out = self.reference(inputs)
        upstream = torch.randn_like(out).bfloat16().double()  # exact in the type of any result
        gradients = torch.autograd.grad(out, list(inputs.values()), upstream)
        return upstream, dict(zip(inputs, gradients, strict=True))


def relative_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        raise ValueError(f"a result must be {list(expected.shape)}, got {list(actual.shape)}")
    return float((actual.detach().double() - expected).norm() / expected.norm())
