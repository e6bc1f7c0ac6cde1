"""The cases of Kimi Delta Attention, and its peers."""

import functools
import importlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tercet.cli.bench import contenders as by
from tercet.cli.bench.case import Case
from tercet.cli.bench.kda_problem import LOWER_BOUND, Kda, KdaProblem, KdaStep
from tercet.reference.kda_chunked import chunked_kda

GROUPS = {
    "kda": "Kimi Delta Attention: forward, and forward with backward",
    "variant": "Kimi Delta Attention with the softplus gate, packed documents, or one token",
}


def _long_offsets(problem: KdaProblem) -> Tensor | None:
    offsets: Tensor | None = problem.arguments.get("offsets")
    return None if offsets is None else offsets.long()


def _fla(problem: KdaProblem, disable_recompute: bool = False) -> Callable[[], Tensor]:
    bounded = problem.arguments["gate"] == "bounded"
    offsets = _long_offsets(problem)
    call = functools.partial(
        importlib.import_module("fla.ops.kda").chunk_kda,
        **problem.per_query,
        A_log=problem.shared["a_log"],
        dt_bias=problem.shared["dt_bias"],
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        safe_gate=bounded,
        lower_bound=LOWER_BOUND if bounded else None,
        disable_recompute=disable_recompute,
        cu_seqlens=offsets,
        cu_seqlens_cpu=None if offsets is None else offsets.cpu(),
    )
    return lambda: call()[0]


def _flash_kda(problem: KdaProblem) -> Callable[[], Tensor]:
    forward = functools.partial(
        importlib.import_module("flash_kda").fwd,
        *(tensor.detach() for tensor in problem.per_query.values()),
        problem.shape.width**-0.5,
        A_log=problem.shared["a_log"].detach(),
        dt_bias=problem.shared["dt_bias"].detach().view(problem.shape.heads, -1),
        lower_bound=LOWER_BOUND,
        cu_seqlens=_long_offsets(problem),
    )

    def call() -> Tensor:
        out = torch.empty_like(problem.per_query["v"])
        forward(out)
        return out

    return call


def _eager(problem: KdaProblem, chunk: int) -> Callable[[], Tensor]:
    return lambda: chunked_kda(**problem.arguments, chunk=chunk)[0]


FLA = by.Contender("FLA", _fla, rounds=True)
FLA_SAVING = by.Contender(
    "FLA", functools.partial(_fla, disable_recompute=True), "no recomputation", rounds=True
)
FLASH_KDA = by.Contender("FlashKDA", _flash_kda, rounds=True)
EAGER = tuple(
    by.Contender("eager", functools.partial(_eager, chunk=chunk), f"chunks of {chunk}", rounds=True)
    for chunk in (16, 32, 64)
)


def _beside_fla(group: str, shapes: dict[str, Kda]) -> Iterator[Case]:
    for name, shape in shapes.items():
        peers = (FLA,) if shape.gate == "softplus" else (FLA, FLASH_KDA)
        yield Case(f"{group}-forward-{name}", shape, "forward", (by.TERCET, *peers))
    for name, shape in shapes.items():
        yield Case(f"{group}-train-{name}", shape, "both", (by.TERCET, FLA, FLA_SAVING))


def cases() -> Iterator[Case]:
    models = {
        "h96": Kda(1, 8192, 96),
        "h32": Kda(1, 8192, 32),
        "h8": Kda(1, 32768, 8),
        "h32-batch": Kda(4, 4096, 32),
    }
    gates = {f"h32-{gate}": Kda(1, 8192, 32, gate=gate) for gate in ("slow", "fast", "mixed")}
    yield from _beside_fla("kda", models | gates)
    variants = {
        "softplus": Kda(1, 8192, 32, gate="softplus"),
        "packed": Kda(1, 8192, 32, documents=12),
    }
    yield from _beside_fla("variant", variants)
    yield Case("variant-step", KdaStep(256, 32), "forward")

    portable, contenders = Kda(1, 2048, 16), (by.TERCET_CUDA, *EAGER)
    yield Case("cuda-kda-forward", portable, "forward", contenders)
    yield Case("cuda-kda-train", portable, "both", contenders)
    yield Case("host-kda-forward", Kda(1, 64, 2), "forward", host_time=True)
    for name, shape in {"h8": Kda(1, 1024, 8), "small": Kda(8, 256, 4, width=32)}.items():
        yield Case(f"cpu-kda-forward-{name}", shape, "forward", (by.TERCET, *EAGER), "cpu")
        yield Case(f"cpu-kda-train-{name}", shape, "both", (by.TERCET, *EAGER), "cpu")
