"""KDA's summaries: their definition, and how they join the shards of a sequence."""

import pytest
import torch

from support.checks import for_reference
from support.compare import assert_identical
from support.inputs import named
from support.kda import (
    assert_kda_accurate,
    expected_kda,
    kda_inputs,
    tokens_of,
    without,
)
from tercet import reference


def long_memory(device, tokens, **sizes):
    """Inputs under which the transition matrix stays far from both zero and the identity."""
    inputs = kda_inputs(device, tokens, gate="slow", **sizes)
    return inputs | {"beta": inputs["beta"] - 1}


def summarise(ops, inputs):
    results = ops.kda_summary(**inputs)._asdict()
    return {name: result for name, result in results.items() if result is not None}


def check_summary(ops, inputs):
    actual = summarise(ops, inputs)
    assert {result.dtype for result in actual.values()} == {torch.float32}
    assert_kda_accurate(actual, summarise(reference, for_reference(inputs)), inputs["k"].dtype)
    return actual


@pytest.mark.sanitize
def test_packed_documents(backend):
    inputs = long_memory(backend.device, 100, heads=1, group=2, offsets=[0, 5, 5, 90])
    actual = check_summary(backend, inputs)
    empty = {"state": 0, "transition": torch.eye(128).expand(2, -1, -1), "gradient": 0}
    assert_identical({name: result[1] for name, result in actual.items()}, empty)


@pytest.mark.parametrize("gate", ["given", "mixed", "softplus"])
def test_gates_in_a_batch(backend, gate):
    check_summary(backend, kda_inputs(backend.device, 66, batch=2, heads=1, gate=gate))


def test_unequal_widths(general_backend):
    inputs = long_memory(general_backend.device, 50, widths=(40, 9), dtype=torch.float32)
    check_summary(general_backend, inputs)


ALONE = {
    "state": {"q": None, "d_out": None, "transition": False},
    "transition": {"q": None, "v": None, "d_out": None},
    "gradient": {"v": None, "transition": False},
}


@pytest.mark.parametrize("name", ALONE)
def test_each_result_needs_only_its_own_inputs(backend, name):
    inputs = long_memory(backend.device, 70, heads=1)
    assert list(check_summary(backend, inputs | ALONE[name])) == [name]


def test_the_gradient_alone_of_a_long_document(gpu_backend):
    """sm90 joins its segments by their transitions, which nobody has asked for."""
    inputs = long_memory(gpu_backend.device, 2200, heads=1)
    inputs |= {"dt_bias": inputs["dt_bias"] - 3, "beta": inputs["beta"] - 3}
    check_summary(gpu_backend, inputs | ALONE["gradient"])


@named({"short": (100, 37), "long": (4200, 1000)})
def test_two_shards_compose(backend, case):
    tokens, cut = case
    inputs = long_memory(backend.device, tokens, states=True)
    if tokens > 1000:
        inputs |= {"dt_bias": inputs["dt_bias"] - 3, "beta": inputs["beta"] - 3}
    shards = (tokens_of(inputs, shard) for shard in (slice(cut), slice(cut, None)))
    first, second = (
        for_reference(summarise(backend, without(shard, "initial_state", "d_final_state")))
        for shard in shards
    )
    middle = first["transition"] @ inputs["initial_state"].double() + first["state"]
    d_middle = second["transition"].mT @ inputs["d_final_state"].double() + second["gradient"]
    actual = {
        "final_state": second["transition"] @ middle + second["state"],
        "d_initial_state": first["transition"].mT @ d_middle + first["gradient"],
    }
    expected = expected_kda(inputs)
    assert_kda_accurate(actual, {name: expected[name] for name in actual})


def test_summaries_are_constants(backend):
    inputs = long_memory(backend.device, 5, heads=1)
    inputs["k"].requires_grad_()
    assert not any(result.requires_grad for result in backend.kda_summary(**inputs))
