"""The dense warm-up at a length whose score matrix would not fit."""

import pytest
import torch

import tercet
from ops.test_large import MIB, _free_memory, normal  # noqa: F401
from support.checks import for_reference
from support.compare import assert_accurate
from support.dense import check_warm_up, dense_inputs, warm_up
from tercet import KeyRanges, reference

pytestmark = pytest.mark.large

TOKENS = 131072


def test_131072_tokens_take_bounded_scratch(gpu_backend):
    """Only some queries have an upstream gradient, so the reference knows the keys' too."""
    rows = torch.cat([torch.randperm(TOKENS - 1)[:47], torch.tensor([TOKENS - 1])]).cuda()
    x = {
        "q": normal(TOKENS, 2, 128),
        "k": normal(TOKENS, 128),
        "weights": normal(TOKENS, 2, dtype=torch.float32) / 11,
        "ranges": KeyRanges.causal(TOKENS, device="cuda"),
        "teacher_q": normal(TOKENS, 2, 128),
        "teacher_k": normal(TOKENS, 2, 128),
        "q_rope": None,
        "k_rope": None,
        "excess": torch.rand(TOKENS, 2, device="cuda"),
        "d_loss": torch.zeros(TOKENS, device="cuda").index_fill(0, rows, 1),
    }
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with tercet.record_backends() as plans:
        results = warm_up(gpu_backend, x)
    gradient_elements = sum(x[name].numel() for name in ("q", "k", "weights"))
    assert max(plan.workspace_bytes for plan in plans) < 1024 * MIB
    assert torch.cuda.max_memory_allocated() - before < 1024 * MIB + 4 * gradient_elements

    own = {name: x[name][rows] for name in ("q", "weights", "teacher_q", "excess", "d_loss")}
    own["ranges"] = KeyRanges(x["ranges"].start[rows], x["ranges"].end[rows])
    sampled = {name: result if name == "d_k" else result[rows] for name, result in results.items()}
    assert_accurate(sampled, warm_up(reference, for_reference(x | own)))


def test_rows_too_long_for_a_whole_strip_take_bounded_scratch(gpu_backend):
    sizes = {"batch": 2, "queries": 65, "keys": 1600000, "heads": 1, "mask": "random"}
    inputs = dense_inputs("cuda", teacher=(1, 1), widths=(8, 8), **sizes)
    with tercet.record_backends() as plans:
        check_warm_up(gpu_backend, inputs)
    assert max(plan.workspace_bytes for plan in plans) < 1024 * MIB
