"""Forward passes always repeat bit for bit; backward passes do on request, and stay accurate."""

import pytest
import torch

import tercet
from support.backends import deterministic
from support.checks import attend, check_attention, check_loss, distill
from support.compare import assert_accurate, assert_identical
from support.inputs import attention_inputs, in_float64, loss_inputs, named
from support.step import step, step_inputs
from tercet import reference

OPERATORS = {
    "attention": (attention_inputs, attend, "d_out", "d_kv"),
    "loss": (loss_inputs, distill, "d_loss", "d_k"),
}


@pytest.mark.parametrize("repeatable", [False, True], ids=["default", "deterministic"])
def test_ten_runs_over_64_shared_keys(backend, repeatable):
    queries = 200 if backend.name == "cpu" else 4096
    inputs = step_inputs(backend.device, queries, 64, mask=None)
    with deterministic(repeatable):
        first = step(backend, inputs, 64)
        first = {name: x for name, x in first.items() if repeatable or not name.startswith("d_")}
        for _ in range(9):
            again = step(backend, inputs, 64)
            assert_identical({name: again[name] for name in first}, first)


@named(
    {
        "lists": {"heads": 128},
        "separate_rope": {"separate_rope": True, "heads": 24, "dtype": torch.float16},
        "two_sets": {"rope": 0, "slots": None, "extra": (90, 70, "causal"), "sinks": True},
        "batched": {"batch": 3, "mask": "random"},
        "no_queries": {"queries": 0, "sinks": True},
    }
)
def test_deterministic_attention_is_accurate(backend, case):
    check_attention(backend, attention_inputs(backend.device, **case), repeatable=True)


@named(
    {
        "packed": {"heads": 64},
        "fp16": {"heads": 80, "dtype": torch.float16},
        "batched": {"batch": 3, "mask": "random"},
        "no_queries": {"queries": 0},
    }
)
def test_deterministic_loss_is_accurate(backend, case):
    check_loss(backend, loss_inputs(backend.device, **case), repeatable=True)


def test_deterministic_fp32_is_accurate(general_backend):
    device, options = general_backend.device, {"dtype": torch.float32, "slots": 70}
    check_attention(general_backend, attention_inputs(device, **options), repeatable=True)
    check_loss(general_backend, loss_inputs(device, **options), repeatable=True)


@named(OPERATORS)
@pytest.mark.parametrize("factor", [2.0**-50, 2.0**50, 0.0], ids=["tiny", "huge", "zero"])
@pytest.mark.parametrize("repeatable", [False, True], ids=["default", "deterministic"])
def test_upstream_gradients_of_any_size(backend, case, factor, repeatable):
    make_inputs, run, upstream, _ = case
    inputs = make_inputs(backend.device, queries=7)
    inputs[upstream] *= factor

    def unscaled(results):
        return {n: x.double() / (factor or 1) for n, x in results.items() if n.startswith("d_")}

    with deterministic(repeatable):
        actual = run(backend, inputs)
    assert_accurate(unscaled(actual), unscaled(run(reference, in_float64(inputs))))


@named(OPERATORS)
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("repeatable", [False, True], ids=["default", "deterministic"])
def test_an_overflow_upstream_stays_visible_to_a_loss_scaler(backend, case, value, repeatable):
    make_inputs, run, upstream, key_gradient = case
    inputs = make_inputs(backend.device)
    inputs[upstream].view(-1)[-3] = value
    with deterministic(repeatable):
        results = run(backend, inputs)
    assert not results[key_gradient].isfinite().all()
    assert not results["d_q"].isfinite().all()


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_any_number_of_host_threads(threads):
    inputs = step_inputs("cpu", 70, mask="documents")
    expected = step(tercet, inputs)
    previous = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with deterministic():
            first, second = step(tercet, inputs), step(tercet, inputs)
    finally:
        torch.set_num_threads(previous)
    assert_identical(first, second)
    assert_accurate(first, expected)
