"""The cases of Kimi Delta Attention."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor

from tercet.cli.bench import contenders as by
from tercet.cli.bench.case import Case
from tercet.cli.bench.kda_problem import Kda, KdaProblem, KdaStep
from tercet.cli.bench.peers.kda import CUDNN_FORWARD, CUDNN_TRAINING, FLA, FLA_SAVING, FLASH_KDA
from tercet.reference.kda_chunked import chunked_kda

GROUPS = {
    "kda": "Kimi Delta Attention: forward, and forward with backward",
    "saving": "Kimi Delta Attention with recompute=False, forward with backward",
    "variant": "Kimi Delta Attention with the softplus gate, packed documents, or one token",
}


def _eager(problem: KdaProblem, chunk: int) -> Callable[[], Tensor]:
    return lambda: chunked_kda(**problem.arguments, chunk=chunk)[0]


EAGER = tuple(
    by.Contender("eager", functools.partial(_eager, chunk=chunk), f"chunks of {chunk}", rounds=True)
    for chunk in (16, 32, 64)
)


def _beside_peers(group: str, shapes: dict[str, Kda]) -> Iterator[Case]:
    """Only FLA takes the softplus gate."""
    peers: tuple[by.Contender, ...]
    for name, shape in shapes.items():
        peers = () if shape.gate == "softplus" else (FLASH_KDA, CUDNN_FORWARD)
        yield Case(f"{group}-forward-{name}", shape, "forward", (by.TERCET, FLA, *peers))
    for name, shape in shapes.items():
        peers = () if shape.gate == "softplus" else (CUDNN_TRAINING,)
        yield Case(f"{group}-train-{name}", shape, "both", (by.TERCET, FLA, FLA_SAVING, *peers))


def cases() -> Iterator[Case]:
    models = {
        "h96": Kda(1, 8192, 96),
        "h32": Kda(1, 8192, 32),
        "h8": Kda(1, 32768, 8),
        "h32-batch": Kda(4, 4096, 32),
    }
    gates = {f"h32-{gate}": Kda(1, 8192, 32, gate=gate) for gate in ("slow", "fast", "mixed")}
    yield from _beside_peers("kda", models | gates)
    for name, shape in models.items():
        beside = by.TERCET, FLA, FLA_SAVING, CUDNN_TRAINING
        yield Case(f"saving-{name}", replace(shape, recompute=False), "both", beside)
    variants = {
        "softplus": Kda(1, 8192, 32, gate="softplus"),
        "packed": Kda(1, 8192, 32, documents=12),
    }
    yield from _beside_peers("variant", variants)
    yield Case("variant-step", KdaStep(256, 32), "forward")

    portable, contenders = Kda(1, 2048, 16), (by.TERCET_CUDA, *EAGER)
    yield Case("cuda-kda-forward", portable, "forward", contenders)
    yield Case("cuda-kda-train", portable, "both", contenders)
    yield Case("host-kda-forward", Kda(1, 64, 2), "forward", host_time=True)
    yield Case("host-kda-backward", Kda(1, 64, 2), "backward", host_time=True)
    for name, shape in {"h8": Kda(1, 1024, 8), "small": Kda(8, 256, 4, width=32)}.items():
        yield Case(f"cpu-kda-forward-{name}", shape, "forward", (by.TERCET, *EAGER), "cpu")
        yield Case(f"cpu-kda-train-{name}", shape, "both", (by.TERCET, *EAGER), "cpu")
