"""Kimi Delta Attention against its definition, over shapes, gates, types and layouts."""

import pytest
import torch

from support.backends import host_threads
from support.checks import for_reference
from support.compare import assert_close, assert_identical, assert_zero
from support.inputs import named
from support.kda import (
    GATES,
    PER_TOKEN,
    assert_kda_accurate,
    check_kda,
    expected_kda,
    kda_inputs,
    run_kda,
    without,
)
from tercet import reference
from tercet.reference.kda_chunked import chunked_kda


def test_the_reference_on_values_worked_by_hand():
    q, k = torch.tensor([[[1.0, 1.0]], [[2.0, 1.0]]]), torch.tensor([[[1.0, 0.0]], [[0.6, 0.8]]])
    v, beta = torch.tensor([[[4.0]], [[2.6]]]), torch.tensor([[0.5], [1.0]])
    g = torch.tensor([0.5, 0.25]).log().expand(2, 1, 2)
    out, state = reference.kda(q, k, v, g, beta, scale=1.0, output_final_state=True)
    # (2, 0) decays to (1, 0), which recalls 0.6, so the second key writes 2.
    assert_close(state.flatten(), [2.2, 1.6], 1e-6)
    assert_close(out.flatten(), [2.0, 6.0], 1e-6)


@pytest.mark.parametrize("gate", GATES)
def test_the_chunked_form_equals_the_recurrence(gate):
    sizes = {"group": 2, "widths": (12, 7), "offsets": [0, 5, 5, 140], "states": True}
    inputs = for_reference(kda_inputs("cpu", 150, gate=gate, **sizes))
    actual, expected = run_kda(chunked_kda, inputs), run_kda(reference.kda, inputs)
    assert_kda_accurate(actual, expected, limits=(1e-10, 1e-10))


@pytest.mark.sanitize
def test_every_option_at_once(backend):
    sizes = {"heads": 1, "group": 2, "offsets": [0, 3, 3, 270], "states": True}
    check_kda(backend, kda_inputs(backend.device, 275, **sizes))


@pytest.mark.sanitize
def test_a_long_document_among_short_ones(backend):
    sizes = {"heads": 2, "offsets": [0, 1, 2, 2, 20, 190], "states": True}
    check_kda(backend, kda_inputs(backend.device, 190, **sizes))


@pytest.mark.sanitize
def test_a_document_in_segments(backend):
    """Long enough for sm90 to cut it in both passes, on a card and in the emulator."""
    inputs = kda_inputs(backend.device, 2240, heads=1, gate="given", offsets=[0, 30, 2231])
    check_kda(backend, inputs | {"g": inputs["g"].float() / 50, "beta": inputs["beta"] / 20})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_enough_heads_to_fill_a_card(gpu_backend, dtype):
    sizes = {"batch": 2, "heads": 17, "group": 2, "dtype": dtype, "states": True}
    check_kda(gpu_backend, kda_inputs(gpu_backend.device, 170, **sizes))


@pytest.mark.parametrize("tokens", [1, 21, 63, 64, 65, 112, 129, 257, 1500])
def test_lengths(backend, tokens):
    check_kda(backend, kda_inputs(backend.device, tokens, states=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("gate", GATES)
def test_gates_and_their_parameters(backend, gate, dtype):
    check_kda(backend, kda_inputs(backend.device, 150, heads=4, gate=gate, dtype=dtype))


@pytest.mark.parametrize("gate", GATES)
def test_fp32(general_backend, gate):
    sizes = {"batch": 2, "widths": (32, 32), "dtype": torch.float32, "states": True}
    check_kda(general_backend, kda_inputs(general_backend.device, 600, gate=gate, **sizes))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "widths", [(1, 1), (20, 37), (64, 64), (100, 16), (256, 40), (8, 300)], ids=str
)
def test_widths(general_backend, widths):
    sizes = {"widths": widths, "dtype": torch.float32, "states": True}
    inputs = kda_inputs(
        general_backend.device, 37, gate="given" if widths[0] == 1 else "mixed", **sizes
    )
    check_kda(general_backend, inputs)


@pytest.mark.parametrize(("heads", "group"), [(1, 4), (2, 3)])
def test_grouped_heads_in_a_batch(backend, heads, group):
    check_kda(backend, kda_inputs(backend.device, 70, batch=2, heads=heads, group=group))


def test_more_rows_than_one_round_of_scratch_holds(general_backend):
    sizes = {"batch": 4100, "heads": 1, "widths": (5, 3), "dtype": torch.float32, "states": True}
    check_kda(general_backend, kda_inputs(general_backend.device, 2, **sizes))


OPTIONS = {
    "scale": ("mixed", {"scale": -0.7}),
    "negative_eigenvalues": ("mixed", {"beta_limit": 2.0}),
    "shallow_bound": ("mixed", {"lower_bound": -0.5}),
    "deep_bound": ("mixed", {"lower_bound": -30.0}),
    "no_rate": ("mixed", {"a_log": None}),
    "no_bias": ("softplus", {"dt_bias": None}),
    "no_parameters": ("softplus", {"a_log": None, "dt_bias": None}),
    "norm_alone": ("given", {"normalize": True}),
    "sigmoid_alone": ("given", {"beta_limit": 1.0}),
    "gate_alone": ("given", {"gate": "bounded"}),
}


@named(OPTIONS)
def test_options(backend, case):
    gate, options = case
    check_kda(backend, kda_inputs(backend.device, 70, heads=3, gate=gate) | options)


@pytest.mark.parametrize("wide", [("g",), ("beta",), ("g", "beta")], ids="+".join)
def test_fp32_gates_beside_16_bit_queries(backend, wide):
    inputs = kda_inputs(backend.device, 70, gate="given")
    check_kda(backend, inputs | {name: 0.999 * inputs[name].float() for name in wide})


@pytest.mark.parametrize("absent", ["initial_state", "d_final_state"])
def test_one_state_without_the_other(backend, absent):
    check_kda(backend, without(kda_inputs(backend.device, 70, gate="slow", states=True), absent))


def test_a_loss_on_the_final_state_alone(backend):
    inputs = kda_inputs(backend.device, 70, gate="slow", states=True)
    k = inputs["k"].clone().requires_grad_()
    arguments = without(inputs, "d_out", "d_final_state") | {"k": k}
    backend.kda(**arguments, output_final_state=True)[1].backward(inputs["d_final_state"])
    expected = expected_kda(inputs | {"d_out": torch.zeros_like(inputs["d_out"])})
    assert_kda_accurate({"d_k": k.grad}, {"d_k": expected["d_k"]})


LONG = {
    "plain": {"heads": 2},
    "states": {"heads": 1, "group": 2, "states": True},
    "packed": {"heads": 2, "offsets": [0, 70, 70, 3300, 3333, 4100], "states": True},
}


@named(LONG)
def test_a_long_memory_on_few_heads(backend, case):
    """The first tokens still matter at the end, however a backend splits the sequence."""
    inputs = kda_inputs(backend.device, 4133, gate="slow", **case)
    check_kda(backend, inputs | {"dt_bias": inputs["dt_bias"] - 3, "beta": inputs["beta"] - 4})


@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"tokens": 0, "batch": 2}, {"batch": 0}], ids=str)
def test_no_tokens(backend, sizes):
    inputs = kda_inputs(backend.device, states=True, **sizes)
    actual = run_kda(backend.kda, inputs)
    assert actual["out"].shape == inputs["v"].shape
    assert_zero(d_a_log=actual["d_a_log"], d_dt_bias=actual["d_dt_bias"])
    passed = {"final_state": inputs["initial_state"], "d_initial_state": inputs["d_final_state"]}
    assert_identical({name: actual[name] for name in passed}, passed)


def fused_projection(x):
    parts = torch.cat([x[name] for name in "qkvg"], dim=-1).chunk(4, dim=-1)
    return dict(zip("qkvg", parts, strict=True))


def one_element_in(x):
    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    return {name: shifted(x[name]) for name in (*PER_TOKEN, "initial_state", "a_log", "dt_bias")}


def stored_as(*order, names=PER_TOKEN):
    return lambda x: {
        name: x[name].transpose(*order).contiguous().transpose(*order) for name in names
    }


VIEWS = {
    "fused_projection": fused_projection,
    "one_element_in": one_element_in,
    "sequence_first": stored_as(0, 1),
    "heads_first": stored_as(1, 2),
    "values_first": stored_as(2, 3, names=("initial_state", "d_final_state")),
    "broadcast": lambda x: {
        name: x[name][:1, :1, :1, :1].expand(x[name].shape) for name in ("d_out", "d_final_state")
    },
    "shared_by_rows": lambda x: {name: x[name][:1].expand(x[name].shape) for name in "kg"},
}


@named(VIEWS)
def test_views_give_the_results_of_copies(backend, case):
    if case is one_element_in and backend.name == "sm90" and backend.device.type == "cpu":
        pytest.skip("only tensors on a GPU are copied to align them")
    inputs = kda_inputs(backend.device, 70, batch=2, states=True)
    views = case(inputs)
    copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in views.items()}
    assert_identical(run_kda(backend.kda, inputs | views), run_kda(backend.kda, inputs | copies))


def test_results_repeat_on_any_number_of_threads(backend):
    inputs = kda_inputs(backend.device, 300, group=2, offsets=[0, 20, 90, 300], states=True)
    first = run_kda(backend.kda, inputs)
    with host_threads(torch.get_num_threads() + 2):
        assert_identical(run_kda(backend.kda, inputs), first)
