"""KDA's decoding step."""

import pytest
import torch

import tercet
from support.checks import for_reference
from support.compare import assert_identical
from support.kda import (
    GATES,
    assert_kda_accurate,
    expected_kda,
    kda_inputs,
    run_kda,
    step_arguments,
    tokens_of,
    without,
)
from tercet import reference


def step_inputs(device, sequences=3, **options):
    return step_arguments(kda_inputs(device, 1, batch=sequences, states=True, **options))


def take_step(ops, inputs, **options):
    return dict(zip(("out", "state"), ops.kda_step(**inputs, **options), strict=True))


def check_step(ops, inputs):
    actual, expected = take_step(ops, inputs), take_step(reference, for_reference(inputs))
    assert_kda_accurate(actual, expected, inputs["q"].dtype)
    assert_kda_accurate({"state": actual["state"]}, {"state": expected["state"]}, torch.float32)
    return actual


@pytest.mark.parametrize("gate", GATES)
def test_gates(backend, gate):
    check_step(backend, step_inputs(backend.device, gate=gate, group=2))


@pytest.mark.sanitize
@pytest.mark.parametrize("values_first", [False, True])
@pytest.mark.parametrize("widths", [(20, 37), (128, 128), (250, 5)], ids=str)
def test_widths_and_layouts_in_place_or_not(backend, widths, values_first):
    inputs = step_inputs(backend.device, widths=widths, dtype=torch.float32)
    if values_first:
        inputs["state"] = inputs["state"].mT.contiguous().mT
    before = inputs["state"].clone()
    expected = check_step(backend, inputs)
    assert expected["state"].stride() == before.stride()
    assert torch.equal(inputs["state"], before)
    actual = take_step(backend, inputs, inplace=True)
    assert actual["state"] is inputs["state"]
    assert_identical(actual, expected)


def test_no_sequences(backend):
    assert check_step(backend, step_inputs(backend.device, 0))["state"].shape == (0, 2, 128, 128)


def test_steps_continue_a_prefix(backend):
    inputs = kda_inputs(backend.device, 75, batch=2, states=True)
    prefix = tokens_of(without(inputs, "d_out", "d_final_state"), (slice(None), slice(70)))
    _, state = backend.kda(**prefix, output_final_state=True)
    outputs = [
        backend.kda_step(**step_arguments(inputs, token) | {"state": state}, inplace=True)[0]
        for token in range(70, 75)
    ]
    expected = expected_kda(inputs)
    assert_kda_accurate(
        {"out": torch.stack(outputs, dim=1), "state": state},
        {"out": expected["out"][:, 70:], "state": expected["final_state"]},
    )


def test_a_step_has_the_gradients_of_a_sequence_of_one(backend):
    def as_sequence(output_final_state, **inputs):
        out, state = backend.kda_step(**step_arguments(inputs))
        return out[:, None], state

    inputs = kda_inputs(backend.device, 1, batch=3, heads=4, states=True)
    assert_kda_accurate(run_kda(as_sequence, inputs), expected_kda(inputs))


def test_autograd_notices_a_state_that_changed():
    inputs = step_inputs("cpu")
    product = torch.ones(1, requires_grad=True) * inputs["state"]
    tercet.kda_step(**inputs, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize("inplace", [False, True])
def test_a_compiled_step(device, inplace):
    inputs = step_inputs(device)
    before, expected = inputs["state"].clone(), take_step(tercet, inputs)
    torch.compiler.reset()
    compiled = torch.compile(take_step, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_identical(compiled(tercet, inputs, inplace=inplace), expected)
    assert torch.equal(inputs["state"], expected["state"] if inplace else before)


@pytest.mark.gpu
def test_a_captured_step_advances_the_state_on_each_replay():
    inputs = step_inputs("cuda")
    once = take_step(tercet, inputs)
    expected = take_step(tercet, inputs | {"state": once["state"]})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = take_step(tercet, inputs, inplace=True)
    graph.replay()
    graph.replay()
    assert_identical(captured, expected)
