"""The operators as PyTorch sees them: schemas, fakes, autograd and FLOP counts."""

import inspect

import pytest
import torch
from torch.autograd import forward_ad

import tercet
from support.backends import deterministic
from support.checks import attend
from support.compare import assert_accurate, assert_identical
from support.dispatch import Calls, flops
from support.inputs import FP8, attention_inputs, int32, is_float
from support.operators import OPERATORS, differentiable_operators, every_operator, leaves_in, packed
from support.step import step, step_inputs

NOT_OPERATORS = {"built_backends", "explain", "record_backends"}

# The tests of tercet.compat check the first two. The last is a composite of mhc_pre.
UNREACHED = {"indexer_gradients", "indexer_gradients_backward", "mhc_pre_through"}

NO_GRADIENT = ("_backward", "kda_step", "kda_step_")  # the endings of the ops that refuse one


def calls_of(operator, ops, device):
    with Calls() as calls:
        operator.run(ops, packed(operator.make(device, 7), int32([0, 2, 2, 7], device)))
    return calls.by_name


def test_the_table_has_every_public_operator():
    functions = {name for name in tercet.__all__ if inspect.isfunction(getattr(tercet, name))}
    assert {operator.function for operator in OPERATORS.values()} == functions - NOT_OPERATORS


def test_the_table_reaches_every_registered_op():
    reached = {name for each in OPERATORS.values() for name in calls_of(each, tercet, "meta")}
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    assert {name for space, _, name in names if space == "tercet"} - UNREACHED == reached


def opcheck(name, args):
    def fresh(x):
        trains = is_float(x) and x.dtype != FP8 and not name.endswith(NO_GRADIENT)
        return x.detach().requires_grad_(trains) if isinstance(x, torch.Tensor) else x

    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if not (is_float(args[0]) and args[0].dtype == FP8):  # which PyTorch cannot compare
        checks.append("test_schema")
    op = getattr(torch.ops.tercet, name)
    with deterministic():
        results = torch.library.opcheck(op, tuple(map(fresh, args)), test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@every_operator
def test_opcheck(backend, operator):
    for name, args in calls_of(operator, backend, backend.device).items():
        if name != "key_ranges":
            opcheck(name, args)


def test_opcheck_of_key_ranges(device):
    opcheck("key_ranges", calls_of(OPERATORS["index_topk"], tercet, device)["key_ranges"])


@every_operator
@pytest.mark.parametrize("batch", [None, 2])
def test_meta_tensors_give_the_shapes_and_types_of_real_ones(operator, batch):
    real, meta = (operator.run(tercet, operator.make(on, 7, batch=batch)) for on in ("cpu", "meta"))
    assert {name: (x.shape, x.dtype) for name, x in meta.items()} == {
        name: (x.shape, x.dtype) for name, x in real.items()
    }


@every_operator
def test_the_other_results_are_constants(operator):
    inputs = operator.make("cpu", 7)
    results = operator.forward(tercet, inputs | leaves_in(inputs))
    assert {name for name, x in results.items() if x.requires_grad} == set(operator.outputs)


@every_operator
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_gives_the_results_of_training(device, operator, mode):
    inputs = operator.make(device, 21)
    inputs |= leaves_in(inputs)
    with deterministic():
        expected = operator.forward(tercet, inputs)
        with mode():
            actual = operator.forward(tercet, inputs)
    same = assert_accurate if operator.inference_differs else assert_identical
    same(actual, expected)


@differentiable_operators
def test_each_input_may_train_alone(device, operator):
    inputs = operator.make(device, 21)
    with deterministic():
        expected = operator.run(tercet, inputs)
        for name, leaf in leaves_in(inputs).items():
            if f"d_{name}" in expected:
                results = operator.forward(tercet, inputs | {name: leaf})
                pairs = zip(*operator.upstream(results, inputs), strict=True)
                outputs, upstream = zip(
                    *(pair for pair in pairs if pair[0].requires_grad), strict=True
                )
                (actual,) = torch.autograd.grad(outputs, leaf, upstream)
                assert_identical({name: actual}, {name: expected[f"d_{name}"]})


@differentiable_operators
def test_second_derivatives_are_refused_rather_than_wrong(operator):
    inputs = operator.make("cpu", 7)
    leaves = leaves_in(inputs)
    outputs, upstream = operator.upstream(operator.forward(tercet, inputs | leaves), inputs)
    if operator is OPERATORS["rope_alone"]:  # it is linear, so only these reach its gradient
        upstream = [x.requires_grad_() for x in upstream]
    options = {"create_graph": True, "allow_unused": True}
    gradients = torch.autograd.grad(outputs, [*leaves.values()], upstream, **options)
    for leaf, gradient in zip(leaves.values(), gradients, strict=True):
        if gradient is not None:
            with pytest.raises(RuntimeError, match="has no second derivative"):
                (gradient.sum() + leaf.sum()).backward(retain_graph=True)


def with_dual_tensors(function, primals, tangents):
    with forward_ad.dual_level():
        return function(*map(forward_ad.make_dual, primals, tangents))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # which PyTorch's forward mode uses
@differentiable_operators
@pytest.mark.parametrize("push", [with_dual_tensors, torch.func.jvp], ids=["dual", "jvp"])
def test_forward_mode_is_refused_rather_than_zero(operator, push):
    inputs = operator.make("cpu", 7)
    name = "q" if "q" in inputs else "x"

    def function(x):
        return operator.forward(tercet, inputs | {name: x})[operator.outputs[0]]

    function(inputs[name])  # so that the layout is a known one
    with pytest.raises(RuntimeError, match="has no forward-mode derivative"):
        push(function, (inputs[name],), (torch.ones_like(inputs[name]),))


@every_operator
def test_inputs_without_tangents_pass_in_forward_mode(operator):
    inputs = operator.make("cpu", 7)
    with forward_ad.dual_level():
        actual = operator.forward(tercet, inputs)
    assert_identical(actual, operator.forward(tercet, inputs))


def test_a_step_exported_for_decoding_refuses_to_train():
    class Step(torch.nn.Module):
        def forward(self, x):
            return tercet.kda_step(x, x, x, -x, x[..., 0], torch.zeros(2, 1, 8, 8))[0]

    step = torch.export.export(Step(), (torch.rand(2, 1, 8),)).module()
    x = torch.rand(2, 1, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="kda_step has no gradient"):
        (step(x) + x).sum().backward()


def test_flops_of_a_step(device):
    queries, keys, topk, heads, index_heads = 2 * 7, 30, 5, 16, 8
    assert flops(step, tercet, step_inputs(device, 7, keys, batch=2), topk) == {
        "index_topk": 2 * queries * keys * index_heads * 128,
        "sparse_attention": 2 * queries * topk * heads * (576 + 512),
        "sparse_attention_backward": 2 * queries * topk * heads * (3 * 576 + 2 * 512),
        "attention_target": 2 * queries * topk * heads * 576,
        "indexer_loss": 2 * queries * topk * index_heads * 128,
        "indexer_loss_backward": 6 * queries * topk * index_heads * 128,
    }


def test_flops_count_both_key_sets_and_separate_rope():
    inputs = attention_inputs("cpu", queries=3, slots=5, extra=(9, None, None), separate_rope=True)
    assert flops(attend, tercet, inputs)["sparse_attention"] == 2 * 3 * (5 + 9) * 16 * (576 + 512)
