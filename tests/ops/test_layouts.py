"""Every operator at awkward lengths, and on views that are not fresh contiguous tensors."""

from functools import partial

import pytest
import torch

import tercet
from support.backends import deterministic
from support.compare import assert_accurate, assert_identical
from support.inputs import int32
from support.operators import differentiable_operators, every_operator, operators, packed
from support.step import check_step, step, step_inputs
from support.views import VIEWS, contiguous, each_tensor

each_length = pytest.mark.parametrize("length", [1, 21, 63, 65, 112, 1500])


@every_operator
@each_length
def test_lengths(backend, operator, length):
    """At 1500, short documents and narrow states keep the reference quick."""
    lean = length > 1000 and backend.name == "cpu"
    sizes = {"widths": (16, 16)} if lean and operator.function.startswith("kda") else {}
    inputs = operator.make(backend.device, length, **sizes)
    if length > 1000 and inputs.get("extra_kv") is not None:
        inputs = packed(inputs, int32(range(0, length + 1, 30), backend.device))
    operator.check(backend, inputs)


@operators(lambda operator: operator.function != "kda")  # whose own test follows its states
def test_no_tokens(device, operator):
    operator.check(tercet, operator.make(device, 0))


@each_length
def test_lengths_of_a_step(backend, length):
    topk = 16 if length > 1000 and backend.name == "cpu" else 100
    check_step(backend, step_inputs(backend.device, length), topk)


def assert_same_as_on_copies(run, views):
    copies = each_tensor(contiguous, views)
    with deterministic():
        assert_identical(run(views), run(copies))
    assert_accurate(run(views), run(copies))


def shared_by_the_batch(x):
    return x[:1].expand(x.shape) if x.dim() > 1 else x


@every_operator
@pytest.mark.parametrize("view", [*VIEWS, shared_by_the_batch])
def test_views(backend, operator, view):
    for batch in (None, 2):
        inputs = operator.make(backend.device, 22, batch=batch)
        assert_same_as_on_copies(partial(operator.run, backend), each_tensor(view, inputs))


def test_slices_of_one_fused_projection(backend):
    inputs = step_inputs(backend.device, 70)
    names = ("q", "kv", "index_q", "index_k", "weights")
    parts = [inputs[name].bfloat16().flatten(1) for name in names]
    slices = torch.cat(parts, dim=1).split([part.shape[1] for part in parts], dim=1)
    views = {name: x.view(inputs[name].shape) for name, x in zip(names, slices, strict=True)}
    assert_same_as_on_copies(lambda inputs: step(backend, inputs), inputs | views)


@differentiable_operators
@pytest.mark.parametrize("varying", [0, 1, 2], ids=["all", "heads", "tokens"])
def test_the_stride_0_gradient_of_a_sum(backend, operator, varying):
    inputs = operator.make(backend.device, 21)
    results = operator.forward(backend, inputs)
    for name in operator.outputs:
        shape = results[name].shape
        values = torch.randn(shape[len(shape) - varying :])
        inputs[f"d_{name}"] = values.to(results[name]).expand(shape)
    assert_same_as_on_copies(partial(operator.run, backend), inputs)


@every_operator
def test_inputs_are_left_as_they_were(backend, operator):
    inputs = operator.make(backend.device, 22)
    tensors = {name: x for name, x in inputs.items() if isinstance(x, torch.Tensor)}
    memory = {name: x.reshape(-1).view(torch.uint8) for name, x in tensors.items()}
    before = each_tensor(torch.clone, memory)
    operator.run(backend, inputs)
    assert_identical(memory, before)
