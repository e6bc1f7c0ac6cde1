"""mHC as a benchmark: the work around one branch, which here returns its input."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from tercet import reference
from tercet.cli.bench import contenders as by
from tercet.cli.bench.case import Case
from tercet.cli.bench.inputs import normal, size_bytes
from tercet.cli.bench.peers.mhc import COMPILED, LIGER, TILE_KERNELS
from tercet.cli.bench.problem import Check, Passes, Problem, over
from tercet.ops.mhc import mhc_post, mhc_post_pre, mhc_pre

GROUPS = {"mhc": "mHC's pre and post; bytes count each operator's inputs and results once"}

Form = Literal["separate", "through", "fused"]

_STREAMS = 4
_ROWS = _STREAMS * (_STREAMS + 2)
_TITLES = {
    "separate": "pre and post",
    "through": "pre and post, streams handed through",
    "fused": "mhc_post_pre",
}

# Vectors of a stream's width that a token moves, forward and backward. In the separate form,
# autograd adds the two gradients of the streams.
_VECTORS = {"separate": (14, 35), "through": (14, 27), "fused": (10, 15)}


@dataclass(frozen=True)
class Connection:
    tokens: int
    width: int
    form: Form

    def __str__(self) -> str:
        return f"{self.tokens} tokens, {_STREAMS} streams of {self.width}, {_TITLES[self.form]}"

    def build(self, device: torch.device) -> "PreAndPost":
        return (PostPre if self.form == "fused" else PreAndPost)(self, device)


class PreAndPost(Problem):
    """The streams go by the name ``q``, as every problem's first input does."""

    def __init__(self, shape: Connection, device: torch.device, **previous: Tensor) -> None:
        self.form, columns = shape.form, _STREAMS * shape.width
        self.x = normal(device, 1, shape.tokens, _STREAMS, shape.width)
        parameters = {
            "phi": torch.randn(_ROWS, columns, device=device) * columns**-0.5,
            "alpha": torch.tensor([0.7, 0.8, 0.9], device=device),
            "bias": torch.randn(_ROWS, device=device) * 0.5,
        }
        super().__init__({"q": self.x, **previous}, parameters)

    def run(self, backend: str | None) -> Tensor:
        pre = mhc_pre(*self.leaves, backend=backend)
        streams = pre.streams if self.form == "through" else self.x
        return mhc_post(streams, pre.h_in, pre.h_post, pre.h_res, backend=backend)

    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        return _by_products(*inputs.values())

    def flops(self, passes: Passes) -> int:
        forward = 2 * self.x.numel() * (_ROWS + _STREAMS + 2)
        return over(passes, forward, 2 * forward)

    def traffic_bytes(self, passes: Passes) -> int:
        return over(passes, *_VECTORS[self.form]) * size_bytes(self.x) // _STREAMS


class PostPre(PreAndPost):
    """Its result is ``h_in``. The other results get fixed gradients, as if a post came next."""

    def __init__(self, shape: Connection, device: torch.device) -> None:
        tokens, n = (1, shape.tokens), _STREAMS
        super().__init__(
            shape,
            device,
            h_out=normal(device, *tokens, shape.width),
            h_post=2 * torch.rand(*tokens, n, device=device),
            h_res=torch.randn(*tokens, n, n, device=device).softmax(dim=-2),
        )
        others = (self.per_query[name] for name in ("q", "h_post", "h_res"))
        self.upstream = [torch.randn_like(tensor) for tensor in others]

    def run(self, backend: str | None) -> Tensor:
        return _h_in(mhc_post_pre(*self.leaves, backend=backend), self.upstream)

    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        upstream = [gradient[:, self.sample].double() for gradient in self.upstream]
        return _h_in(reference.mhc_post_pre(*inputs.values()), upstream)

    def check_gradients(self, out: Tensor) -> dict[str, Check]:
        """For the length of the check, only the sampled tokens keep their fixed gradients."""
        whole = self.upstream.copy()
        self.upstream[:] = (
            torch.zeros_like(gradient).index_copy_(1, self.sample, gradient[:, self.sample])
            for gradient in whole
        )
        try:
            return super().check_gradients(out)
        finally:
            self.upstream[:] = whole


class _WithFixedGradients(torch.autograd.Function):
    """Returns its first tensor, and gives the others the gradients in a list. Runs no kernel."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], first: Tensor, *_others: Tensor) -> Tensor:
        ctx.gradients = gradients
        return first.view_as(first)

    @staticmethod
    def backward(ctx: Any, d_first: Tensor) -> tuple[Tensor | None, ...]:
        return None, d_first, *ctx.gradients


def _h_in(pre: Any, upstream: list[Tensor]) -> Tensor:
    h_in: Tensor = pre.h_in
    if h_in.requires_grad:
        h_in = _WithFixedGradients.apply(upstream, h_in, pre.streams, pre.h_post, pre.h_res)
    return h_in


def _by_products(x: Tensor, *parameters: Tensor) -> Tensor:
    pre = reference.mhc_pre(x, *parameters)
    return reference.mhc_post(x, pre.h_in, pre.h_post, pre.h_res)


def _eager(problem: PreAndPost) -> Callable[[], Tensor]:
    return functools.partial(_by_products, *problem.leaves)


EAGER = by.Contender("eager", _eager, rounds=True)


def cases() -> Iterator[Case]:
    def case(name: str, shape: Connection, passes: Passes, *peers: by.Contender) -> Case:
        return Case(f"mhc-{name}-{shape.form}-c{shape.width}", shape, passes, (by.TERCET, *peers))

    for width in (4096, 7168):
        separate = Connection(8192, width, "separate")
        through, fused = replace(separate, form="through"), replace(separate, form="fused")
        yield case("forward", separate, "forward", TILE_KERNELS)
        yield case("forward", fused, "forward")
        others = (LIGER, COMPILED) if width == 4096 else ()
        yield case("train", separate, "both", TILE_KERNELS, *others)
        yield case("train", through, "both", TILE_KERNELS)
        yield case("train", fused, "both")

    yield Case("cuda-mhc", Connection(2048, 4096, "through"), "both", (by.TERCET_CUDA, EAGER))
    small = Connection(64, 256, "fused")
    yield Case("host-mhc-forward", small, "forward", host_time=True)
    yield Case("host-mhc-backward", small, "backward", host_time=True)
    for name, tokens, width in (("wide", 256, 4096), ("small", 2048, 128)):
        shape = Connection(tokens, width, "through")
        yield Case(f"cpu-mhc-{name}", shape, "both", (by.TERCET, EAGER), "cpu")
