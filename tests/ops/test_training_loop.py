"""Every operator under checkpointing, compilation, autocast, CUDA graphs and streams."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support.backends import deterministic, no_host_sync
from support.checks import check_loss, distill
from support.compare import assert_accurate, assert_identical
from support.inputs import int32, is_float, loss_inputs, moved
from support.operators import differentiable_operators, every_operator, leaves_in, packed
from support.step import forward, parameters_of, step_inputs
from support.views import each_tensor

pytestmark = pytest.mark.own_workspace

both_kinds = pytest.mark.parametrize("reentrant", [False, True], ids=["hooks", "reentrant"])
both_modes = pytest.mark.parametrize("repeatable", [False, True], ids=["default", "deterministic"])


def assert_same_run(operator, actual, expected):
    """The same bits, except in the gradients that promise them only in deterministic mode."""
    __tracebackhide__ = True
    assert actual.keys() == expected.keys()
    loose = set() if torch.are_deterministic_algorithms_enabled() else set(operator.unordered)
    for same, names in (
        (assert_identical, actual.keys() - loose),
        (assert_accurate, actual.keys() & loose),
    ):
        same(*({name: results[name] for name in names} for results in (actual, expected)))


def checkpointed(operator, ops, inputs, reentrant=False):
    """The reentrant kind follows only the tensors among positional arguments and results."""
    leaves, names = {name: x for name, x in inputs.items() if is_float(x) and x.requires_grad}, []

    def layer(*tensors):
        results = operator.forward(ops, inputs | dict(zip(leaves, tensors, strict=True)))
        names[:] = results
        return tuple(results.values())

    results = checkpoint(layer, *leaves.values(), use_reentrant=reentrant)
    return dict(zip(names, results, strict=True))


@differentiable_operators
@both_kinds
def test_checkpointing_interleaved_micro_batches(backend, operator, reentrant):
    batches = [operator.make(backend.device, tokens) for tokens in (21, 10)]
    leaves = [leaves_in(inputs) for inputs in batches]
    for inputs in batches:
        results = operator.forward(backend, inputs)
        inputs |= {f"d_{name}": torch.randn_like(results[name]) for name in operator.outputs}
    with deterministic():
        passes = [
            checkpointed(operator, backend, inputs | own, reentrant)
            for inputs, own in zip(batches, leaves, strict=True)
        ]
        for inputs, results in zip(batches, passes, strict=True):
            torch.autograd.backward(*operator.upstream(results, inputs))
        for inputs, own, results in zip(batches, leaves, passes, strict=True):
            expected = operator.run(backend, inputs)
            if reentrant:  # whose first pass records nothing
                expected |= operator.forward(backend, inputs)
            results |= {f"d_{name}": x.grad for name, x in own.items() if x.grad is not None}
            assert_identical(results, expected)


@every_operator
def test_one_full_graph_serves_ten_lengths(backend, operator):
    def layer(ops, inputs, offsets):
        return operator.forward(ops, packed(inputs, offsets))

    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (21, 5, 16, 33, 40, 63, 64, 65, 112, 128):
        inputs = operator.make(backend.device, length)
        offsets = int32([0, 2, 2, length - 1], backend.device)
        with deterministic():
            expected = operator.run(backend, inputs, partial(layer, offsets=offsets))
            with torch.compiler.set_stance("default" if length == 21 else "fail_on_recompile"):
                actual = operator.run(backend, inputs, partial(compiled, offsets=offsets))
        assert_identical(actual, expected)


@every_operator
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_autocast_rounds_the_operands_alone(backend, operator, dtype):
    usual, wide = (operator.make(backend.device, 21, dtype=each) for each in (dtype, torch.float32))
    narrow = {name for name, x in usual.items() if is_float(x) and x.dtype == dtype}
    rounded = wide | {name: wide[name].to(dtype) for name in narrow - set(operator.uncast)}
    wide |= {name: x for name, x in rounded.items() if name.startswith("d_")}
    autocast = torch.autocast(backend.device.type, dtype)
    with deterministic():
        expected = operator.run(backend, rounded)
        recomputed = operator.run(backend, wide, autocast(partial(checkpointed, operator)))
        with autocast:  # around the backward pass too
            actual = operator.run(backend, wide)
    assert_identical(actual, expected)
    assert_identical(recomputed, expected)
    for name, result in actual.items():
        trained = operator.outputs and name.startswith("d_")
        assert result.dtype == (torch.float32 if trained else expected[name].dtype), name


@differentiable_operators
def test_backward_twice_gives_the_same_gradients(backend, operator):
    inputs = operator.make(backend.device, 70)
    leaves = leaves_in(inputs)
    with deterministic():
        outputs, upstream = operator.upstream(operator.forward(backend, inputs | leaves), inputs)
        options = {"retain_graph": True, "materialize_grads": True}
        runs = [torch.autograd.grad(outputs, leaves.values(), upstream, **options) for _ in "12"]
    assert_identical(*(dict(zip(leaves, gradients, strict=True)) for gradients in runs))


def overwrite(inputs, others):
    for name, x in inputs.items():
        if isinstance(x, torch.Tensor):
            x.copy_(others[name])


@every_operator
@both_modes
def test_a_captured_graph_replays_with_other_offsets_and_values(gpu_backend, operator, repeatable):
    inputs, offsets = operator.make("cuda", 256), int32([0, 100, 256, 256], "cuda")

    def run():
        return operator.run(gpu_backend, packed(inputs, offsets))

    with deterministic(repeatable):
        run()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = run()
        for others in ([0, 7, 130, 256], [0, 0, 50, 200]):
            offsets.copy_(int32(others))
            overwrite(inputs, operator.make("cuda", 256))
            graph.replay()
            assert_same_run(operator, captured, run())


@every_operator
@both_modes
def test_inputs_that_arrive_late_on_a_side_stream(gpu_backend, operator, repeatable):
    inputs, offsets = operator.make("cuda", 112), int32([0, 37, 37, 100], "cuda")
    late, late_offsets = each_tensor(torch.zeros_like, inputs), torch.zeros_like(offsets)
    with deterministic(repeatable):
        expected = operator.run(gpu_backend, packed(inputs, offsets))
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()), no_host_sync():
            torch.cuda._sleep(30_000_000)  # cycles: work on any other stream would run first
            overwrite(late, inputs)
            actual = operator.run(gpu_backend, packed(late, late_offsets.copy_(offsets)))
        torch.cuda.synchronize()
        assert_same_run(operator, actual, expected)


@every_operator
def test_tensors_on_a_gpu_that_is_not_the_current_one(gpu_backend, operator):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")
    inputs = operator.make("cuda:0", 112)
    actual = operator.run(gpu_backend, moved(inputs, "cuda:1"))
    assert torch.cuda.current_device() == 0
    assert {result.device.index for result in actual.values()} == {1}
    assert_same_run(operator, actual, operator.run(gpu_backend, inputs))


@both_kinds
def test_checkpointing_interleaved_micro_batches_that_share_indices(backend, reentrant):
    batches = {"a": step_inputs(backend.device, 65), "b": step_inputs(backend.device, 50)}

    def train(call):
        leaves, losses = {}, {}
        for batch, inputs in batches.items():
            leaves[batch] = parameters_of(inputs)
            losses[batch] = two_layers(call, inputs | leaves[batch])
        for loss in losses.values():
            loss.backward()
        return {f"{b}.{name}": x.grad for b in batches for name, x in leaves[b].items()}

    def two_layers(call, inputs):
        def layer(q, indices):
            results = forward(backend, inputs | {"q": q}, indices=indices)
            return results["out"], results["losses"], results["indices"]

        out, first_losses, indices = call(layer, inputs["q"], None)
        out, second_losses, _ = call(layer, torch.nn.functional.pad(out, (0, 64)), indices)
        return (out * inputs["d_out"]).sum() + first_losses.sum() + second_losses.sum()

    with deterministic():
        plain = train(lambda layer, *args: layer(*args))
        recomputed = train(lambda *args: checkpoint(*args, use_reentrant=reentrant))
    assert_identical(recomputed, plain)


def test_a_mean_and_a_loss_scale_on_the_gpu_need_no_sync(gpu_backend):
    inputs = loss_inputs(gpu_backend.device, mask="documents") | {"reduction": "mean"}
    inputs["d_loss"] = torch.tensor(0.25, device=gpu_backend.device)
    expected = check_loss(gpu_backend, inputs)
    with no_host_sync():
        actual = distill(gpu_backend, inputs)
    assert_accurate(actual, expected)
