"""The cases that train a transformers model, stock and patched."""

import functools
import importlib
from collections.abc import Callable, Iterator

from torch import Tensor

from tercet.cli.bench.case import Case
from tercet.cli.bench.contenders import TERCET, Contender
from tercet.cli.bench.model_problem import Model, ModelProblem, Training

GROUPS = {"model": "A training step of two layers of a transformers model, patched against stock"}

K = 1024

# Every other size is the default of transformers' config, which is the released model's. The
# vocabulary shrinks with the depth, so that the logits keep their share of the step.
V32 = Model(
    "deepseek_v32",
    {"vocab_size": 4224, "mlp_layer_types": ["sparse"] * 2, "n_group": 1, "topk_group": 1},
)
V4 = Model(
    "deepseek_v4",
    {
        "vocab_size": 6016,
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["hash_moe"] * 2,
    },
)
KIMI = Model(
    "kimi_linear",
    {
        "vocab_size": 12160,
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_layer_types": ["sparse"] * 2,
    },
)


def _stock(problem: ModelProblem, experts: str, fla: bool) -> Callable[[], Tensor]:
    if fla:
        importlib.import_module("fla.ops.kda")  # transformers then uses it unasked
    return functools.partial(problem.losses, problem.weights.stock(experts, fla=fla))


def _peer(name: str, experts: str, *, fla: bool = False) -> Contender:
    return Contender(
        name, functools.partial(_stock, experts=experts, fla=fla), f"{experts} experts"
    )


def cases() -> Iterator[Case]:
    stock = _peer("stock", "grouped_mm"), _peer("stock", "eager")
    kimi = stock[0], _peer("stock with FLA", "grouped_mm", fla=True)
    for name, model, lengths, peers in (
        ("v32", V32, (8, 9, 10, 12, 16, 64), stock),
        ("v4", V4, (8, 10, 12, 16, 64), stock),
        ("kimi", KIMI, (8, 12, 16, 64), kimi),
    ):
        for length in lengths:
            shape = Training(model, length * K)
            yield Case(f"model-{name}-{length}k", shape, "both", (TERCET, *peers), whole_model=True)
