"""Which backend a call takes, and how a caller finds out."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

import tercet
from support.backends import why_unavailable
from support.checks import attend, distill
from support.inputs import attention_inputs, indexer_inputs, loss_inputs, named
from support.step import step, step_inputs
from tercet import _backends


def best_backend(device):
    if device.type == "cpu":
        return "cpu"
    return "cuda" if why_unavailable("sm90") else "sm90"


def test_the_models_shapes_take_the_best_backend_without_a_warning(device):
    _backends._warn_once.cache_clear()
    with tercet.record_backends() as plans, warnings.catch_warnings():
        warnings.simplefilter("error", tercet.BackendWarning)
        step(tercet, step_inputs(device, 9))
    assert {plan.backend for plan in plans} == {best_backend(device)}
    assert sorted(plan.operator for plan in plans) == [
        "attention_target",
        "index_topk",
        "indexer_loss",
        "indexer_loss_backward",
        "sparse_attention",
        "sparse_attention_backward",
    ]


def test_explain_gives_the_plan_of_the_real_call_and_launches_nothing(backend):
    inputs = indexer_inputs(backend.device)
    with tercet.record_backends() as plans:
        plan = tercet.explain(backend.index_topk, **inputs, topk=5)
        assert plans == []
        backend.index_topk(**inputs, topk=5)
    assert plans == [plan]
    assert (plan.operator, plan.backend) == ("index_topk", backend.name)


def test_explain_needs_an_operator():
    with pytest.raises(ValueError, match="explain: function must call a Tercet operator"):
        tercet.explain(torch.zeros, 3)


def test_recordings_nest_and_end():
    with tercet.record_backends() as outer:
        tercet.KeyRanges.causal(3)
        with tercet.record_backends() as inner:
            tercet.KeyRanges.causal(3)
    tercet.KeyRanges.causal(3)
    assert (len(outer), len(inner)) == (2, 1)


def test_scratch_is_far_from_the_score_matrix_at_long_context(device):
    k = torch.empty(131072, 128, dtype=torch.bfloat16, device=device)
    weights = torch.empty(131072, 1, device=device)
    assert (
        tercet.explain(tercet.index_topk, k[:, None], k, weights, 8).workspace_bytes < 288 * 2**20
    )


@pytest.mark.gpu
@named(
    {
        "attention_fp32": (attend, attention_inputs, {"dtype": torch.float32}, "got float32"),
        "attention_width": (attend, attention_inputs, {"latent": 128}, "got 192/128"),
        "indexer_fp32": (distill, loss_inputs, {"dtype": torch.float32}, "got float32"),
        "indexer_width": (distill, loss_inputs, {"width": 64}, "width 128, got 64"),
    }
)
def test_missing_sm90_warns_once_with_the_reason_and_forcing_it_fails(case):
    if reason := why_unavailable("sm90"):
        pytest.skip(reason)
    run, make_inputs, sizes, reason = case
    inputs = make_inputs("cuda", **sizes)
    plan = tercet.explain(run, tercet, inputs)
    assert plan.backend == "cuda"
    assert reason in plan.reason

    _backends._warn_once.cache_clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", tercet.BackendWarning)
        run(tercet, inputs | {"backend": "cuda"})
    with pytest.warns(tercet.BackendWarning, match=reason):
        run(tercet, inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("error", tercet.BackendWarning)
        run(tercet, inputs)
    with pytest.raises(ValueError, match=f"backend sm90 needs .*{reason}"):
        run(tercet, inputs | {"backend": "sm90"})


@pytest.mark.gpu
def test_other_cards_take_the_general_backend_and_say_why():
    major, minor = torch.cuda.get_device_capability()
    if (major, minor) == (9, 0):
        pytest.skip("needs a GPU that is not a Hopper")
    plan = tercet.explain(attend, tercet, attention_inputs("cuda"))
    assert plan.backend == "cuda"
    assert plan.reason == f"sm90 needs a Hopper card, got sm_{major}{minor}"


def test_a_card_before_sm_80_is_refused_by_name():
    usable = torch.cuda.is_available() and "cuda" in tercet.built_backends()
    if not usable or torch.cuda.get_device_capability() >= (8, 0):
        pytest.skip("needs a GPU older than sm_80")
    with pytest.raises(ValueError, match="the GPU must be sm_80 or later") as error:
        tercet.KeyRanges.causal(3, device="cuda")
    assert torch.cuda.get_device_name() in str(error.value)


def test_a_process_that_sees_no_gpu_imports_and_runs():
    program = (
        "import torch, tercet\n"
        "out, _ = tercet.sparse_attention(torch.zeros(1, 1, 1), torch.tensor([[1.0], [3.0]]))\n"
        "print(torch.cuda.is_available(), out.item())"
    )
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert result.stdout == "False 2.0\n", result.stderr
