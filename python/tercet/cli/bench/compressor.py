"""The KV compressor."""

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
from tercet.ops.compress_kv import compress_kv

GROUPS = {"compress": "KV compressor"}


@dataclass(frozen=True)
class Groups:
    """Several ``documents`` are packed, and cut at random."""

    tokens: int
    ratio: int
    width: int = 512
    overlap: bool = False
    documents: int = 1

    def __str__(self) -> str:
        packed = f" in {self.documents} documents" if self.documents > 1 else ""
        overlap = ", overlapping" if self.overlap else ""
        return f"{self.tokens} tokens{packed}, ratio {self.ratio}, keys of {self.width}{overlap}"

    def build(self, device: torch.device) -> Problem:
        return CompressorProblem(self, device)


class CompressorProblem(Problem):
    """Pools ``q`` into keys. The sample is of keys, whose reference needs every token."""

    def __init__(self, shape: Groups, device: torch.device) -> None:
        channels = shape.width * (2 if shape.overlap else 1)
        self.q, self.logits = (normal(device, 1, shape.tokens, channels) for _ in range(2))
        self.shape, self.bias = shape, torch.randn(shape.ratio, channels, device=device)
        self.keys = shape.tokens // shape.ratio
        self.options: dict[str, Any] = {"ratio": shape.ratio, "overlap": shape.overlap}
        if shape.documents > 1:
            cuts = torch.randint(shape.tokens, (shape.documents - 1,)).sort().values.tolist()
            self.options["offsets"] = torch.tensor([0, *cuts, shape.tokens], device=device).int()
        super().__init__({"q": self.q, "logits": self.logits}, {"bias": self.bias})
        self.per_query, self.shared = {}, self.per_query | self.shared
        self.sample = (self.sample // shape.ratio).unique()

    def run(self, backend: str | None) -> Tensor:
        return compress_kv(self.q, self.logits, self.bias, **self.options, backend=backend)[0]

    def eager(self) -> Tensor:
        """For one document of whole groups."""
        x, logits = (t.view(1, self.keys, *self.bias.shape) for t in (self.q, self.logits))
        logits = logits + self.bias
        if self.shape.overlap:
            x, logits = _with_previous(x, 0), _with_previous(logits, -torch.inf)
        return (x * logits.softmax(2).to(x.dtype)).sum(2)

    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        tensors = inputs["q"], inputs["logits"], inputs["bias"]
        return reference.compress_kv(*tensors, **self.options)[0][:, self.sample]

    def flops(self, passes: Passes) -> int:
        return self.q.numel() * over(passes, 6, 10)

    def traffic_bytes(self, passes: Passes) -> int:
        keys = self.keys * self.shape.width * self.q.element_size() * over(passes, 1, 1)
        return keys + (2 * self.q.nbytes + self.bias.nbytes) * over(passes, 1, 2)


def _with_previous(groups: Tensor, fill: float) -> Tensor:
    for_next, own = groups.chunk(2, -1)
    return torch.cat([functional.pad(for_next, (0, 0, 0, 0, 1, -1), value=fill), own], 2)


def _eager(problem: CompressorProblem) -> Callable[[], Tensor]:
    return problem.eager


def cases() -> Iterator[Case]:
    short, long = Groups(32768, 4, overlap=True), Groups(32768, 128)
    shapes = {
        "ratio4": short,
        "ratio4-packed": replace(short, documents=16),
        "ratio4-indexer": replace(short, width=128),
        "ratio16": Groups(32768, 16, 128),
        "ratio128": long,
        "ratio4-128k": replace(short, tokens=131072),
        "ratio128-128k": replace(long, tokens=131072),
    }
    for name, shape in shapes.items():
        yield Case(f"compress-forward-{name}", shape, "forward")
        yield Case(f"compress-backward-{name}", shape, "backward")
    eager = by.Contender("eager", _eager, rounds=True)
    for name, shape in (("ratio4", short), ("ratio128", long)):
        on_gpu, on_cpu = replace(shape, tokens=8192), replace(shape, tokens=2048)
        yield Case(f"cuda-compress-{name}", on_gpu, "both", (by.TERCET_CUDA, eager))
        yield Case(f"cpu-compress-{name}", on_cpu, "both", (by.TERCET, eager), "cpu")
