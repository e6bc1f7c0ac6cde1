"""``tercet.dsa`` as a benchmark: picks, attention and the indexer's training, in one call."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor

import tercet
from tercet import KeyRanges, KeySet, reference
from tercet.cli.bench.case import Case
from tercet.cli.bench.inputs import normal, size_bytes
from tercet.cli.bench.problem import Passes, Problem, over

GROUPS = {"dsa": "The whole DSA step: picks, attention and KL, forward and backward"}

_PICKED = ("q", "kv", "index_q", "index_k", "index_weights")


@dataclass(frozen=True)
class Step:
    """A causal sequence. With a ``ratio``, the picks are compressed keys, beside a window."""

    tokens: int
    heads: int
    topk: int
    _: KW_ONLY
    width: int = 576
    value_dim: int = 512
    index_heads: int = 64
    ratio: int | None = None
    window: int = 128
    return_kl: bool = False

    def __str__(self) -> str:
        keys = f"ratio-{self.ratio} keys, sinks, window {self.window}" if self.ratio else "keys"
        return (
            f"{self.tokens} tokens, {self.heads} heads of {self.width}/{self.value_dim}, "
            f"{self.index_heads} indexer heads, {self.topk} {keys}"
            f"{', with the value of the KL' * self.return_kl}"
        )

    def build(self, device: torch.device) -> "StepProblem":
        return StepProblem(self, device)


class _Joined(torch.autograd.Function):
    """``out`` with each query's KL term, which is zero, added to its first element: no copy."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, terms: Tensor) -> Tensor:
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
        return d_out, d_out[..., 0, 0].float()


class StepProblem(Problem):
    """The reference takes Tercet's picks, which the ``topk`` group checks."""

    def __init__(self, shape: Step, device: torch.device) -> None:
        self.shape, tokens, ratio = shape, shape.tokens, shape.ratio or 1
        weights = torch.randn(1, tokens, shape.index_heads, device=device)
        per_query = {
            "q": normal(device, 1, tokens, shape.heads, shape.width),
            "index_q": normal(device, 1, tokens, shape.index_heads, 128),
            "index_weights": weights * (shape.index_heads * 128) ** -0.5,
        }
        shared = {
            "kv": normal(device, 1, tokens // ratio, shape.width),
            "index_k": normal(device, 1, tokens // ratio, 128),
        }
        self.ranges = KeyRanges.causal(tokens, ratio=ratio, device=device)
        self.window = None
        if shape.ratio:
            self.window = KeyRanges.causal(tokens, window=shape.window, device=device)
            shared["extra_kv"] = normal(device, 1, tokens, shape.width)
            shared["sinks"] = torch.randn(shape.heads, device=device)
        super().__init__(per_query, shared)

    def run(self, backend: str | None) -> Tensor:
        step = tercet.dsa(
            **self._arguments(self.per_query | self.shared, self.window),
            topk=self.shape.topk,
            ranges=self.ranges,
            return_kl=self.shape.return_kl,
            backend=backend,
        )
        self.indices = step.indices
        joined: Tensor = _Joined.apply(step.out, step.kl_term)
        return joined

    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        step = reference.dsa(
            **self._arguments(inputs, self.sampled(self.window)),
            indices=self.indices[:, self.sample],
            ranges=self.sampled(self.ranges),
        )
        out = step.out.clone()
        out[..., 0, 0] += step.kl_term
        return out

    def flops(self, passes: Passes) -> int:
        shape, visible = self.shape, self.ranges.end - self.ranges.start
        picked = int(visible.clamp(max=shape.topk).sum())
        window = 0 if self.window is None else int((self.window.end - self.window.start).sum())
        channels = over(
            passes, shape.width + shape.value_dim, 3 * shape.width + 2 * shape.value_dim
        )
        scores = over(passes, int(visible.sum()), 3 * picked)
        return 2 * (shape.heads * channels * (picked + window) + shape.index_heads * 128 * scores)

    def traffic_bytes(self, passes: Passes) -> int:
        shape, q = self.shape, self.per_query["q"]
        tensors = size_bytes(*self.leaves) + q.nbytes // shape.width * shape.value_dim
        lists = shape.tokens * shape.topk * torch.int32.itemsize
        return over(passes, tensors + lists, 2 * tensors + lists)

    def _arguments(self, inputs: dict[str, Tensor], window: KeyRanges | None) -> dict[str, Any]:
        return {
            **{name: inputs[name] for name in _PICKED},
            "extra_keys": None if window is None else KeySet(inputs["extra_kv"], None, window),
            "sinks": inputs.get("sinks"),
            "value_dim": self.shape.value_dim,
            "normalize": window is not None,
            "reduction": "none",
        }


def cases() -> Iterator[Case]:
    v32 = Step(32768, 128, 2048)
    yield Case("dsa-v32", v32, "both")
    yield Case("dsa-kl-v32", replace(v32, return_kl=True), "both")
    yield Case("dsa-v4", Step(32768, 64, 512, width=512, ratio=4), "both")
