"""The norm and partial RoPE around attention."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tercet import reference
from tercet.cli.bench import contenders as by
from tercet.cli.bench.case import Case
from tercet.cli.bench.inputs import normal
from tercet.cli.bench.problem import Passes, Problem, over
from tercet.ops.norm_rope import norm_rope

GROUPS = {"rope": "Per-head RMSNorm and RoPE of 64 channels"}

_ROTARY = 64
_EPS = 1e-6


@dataclass(frozen=True)
class Heads:
    """``sliced_from`` is the width of the heads whose last channels these are."""

    tokens: int
    heads: int
    width: int = 512
    norm: bool = False
    weighted: bool = False
    half_split: bool = False
    sliced_from: int = 0

    def __str__(self) -> str:
        notes = {
            "norm": self.norm,
            "weight": self.weighted,
            "half-split": self.half_split,
            f"sliced from {self.sliced_from}": self.sliced_from,
        }
        sizes = f"{self.tokens} tokens, {self.heads} heads of {self.width}"
        return ", ".join([sizes, *(note for note, holds in notes.items() if holds)])

    def build(self, device: torch.device) -> Problem:
        return RopeProblem(self, device)


class RopeProblem(Problem):
    """Turns a layer's queries."""

    def __init__(self, shape: Heads, device: torch.device) -> None:
        whole = normal(device, 1, shape.tokens, shape.heads, shape.sliced_from or shape.width)
        self.shape, self.q = shape, whole[..., -shape.width :].detach()
        angles = torch.rand(shape.tokens, _ROTARY // 2, device=device) * 2 * torch.pi
        self.cos, self.sin = angles.cos(), angles.sin()
        self.options: dict[str, Any] = {
            "eps": _EPS if shape.norm else None,
            "interleaved": not shape.half_split,
        }
        weight = {"weight": torch.rand(shape.width, device=device) + 0.5} if shape.weighted else {}
        super().__init__({"q": self.q}, weight)

    def run(self, backend: str | None) -> Tensor:
        weight = self.shared.get("weight")
        return norm_rope(self.q, self.cos, self.sin, weight, **self.options, backend=backend)

    def eager(self) -> Tensor:
        """For interleaved pairs without a weight, as a complex product."""
        q, width = self.q, self.shape.width
        if self.shape.norm:
            q = functional.rms_norm(q, [width], eps=_EPS)
        plain, rotary = q.split([width - _ROTARY, _ROTARY], -1)
        pairs = torch.view_as_complex(rotary.float().unflatten(-1, (-1, 2)))
        turned = torch.view_as_real(pairs * torch.complex(self.cos, self.sin)[:, None])
        return torch.cat([plain, turned.flatten(-2).to(q.dtype)], -1)

    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        tables = self.cos[self.sample], self.sin[self.sample]
        return reference.norm_rope(inputs["q"], *tables, inputs.get("weight"), **self.options)

    def flops(self, passes: Passes) -> int:
        turns = 3 * _ROTARY * self.shape.tokens * self.shape.heads * over(passes, 1, 1)
        return turns + self.shape.norm * self.q.numel() * over(passes, 3, 8)

    def traffic_bytes(self, passes: Passes) -> int:
        heads = self.q.nbytes * over(passes, 2, 3 if self.shape.norm else 2)
        return heads + 2 * self.cos.nbytes * over(passes, 1, 1)


def _eager(problem: RopeProblem) -> Callable[[], Tensor]:
    return problem.eager


def cases() -> Iterator[Case]:
    queries = Heads(8192, 64, norm=True)
    shapes = {
        "h64": queries,
        "h128": replace(queries, heads=128),
        "plain-h64": Heads(8192, 64),
        "weighted-h1": Heads(131072, 1, norm=True, weighted=True),
        "indexer": Heads(8192, 64, 128, half_split=True),
        "slice": Heads(8192, 128, 64, sliced_from=192),
    }
    for name, shape in shapes.items():
        yield Case(f"rope-forward-{name}", shape, "forward")
        yield Case(f"rope-backward-{name}", shape, "backward")
    eager = by.Contender("eager", _eager, rounds=True)
    yield Case("cuda-rope", replace(queries, tokens=2048), "both", (by.TERCET_CUDA, eager))
    yield Case("cpu-rope", Heads(512, 16, norm=True), "both", (by.TERCET, eager), "cpu")
