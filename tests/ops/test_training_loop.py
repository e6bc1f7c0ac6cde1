"""The operators under checkpointing, compilation, autocast, CUDA graphs and streams."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support.backends import deterministic
from support.checks import check_loss, distill
from support.compare import assert_accurate, assert_identical
from support.inputs import int32, is_float, loss_inputs, moved
from support.step import assert_same_step, forward, parameters_of, step, step_inputs
from tercet import KeyRanges


@contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def forward_from_offsets(ops, inputs, topk, indices):
    ranges = KeyRanges.from_offsets(inputs["offsets"], inputs["q"].shape[0])
    return forward(ops, inputs | {"ranges": ranges}, topk, indices)


@pytest.mark.parametrize("reentrant", [False, True], ids=["hooks", "reentrant"])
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


def test_one_full_graph_serves_ten_lengths(backend):
    graphs = []

    def counting(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    torch.compiler.reset()
    compiled = torch.compile(forward_from_offsets, backend=counting, fullgraph=True, dynamic=True)
    for length in (21, 5, 16, 33, 40, 63, 64, 65, 112, 128):
        inputs = step_inputs(backend.device, length)
        inputs["offsets"] = int32([0, 2, length - 1], backend.device)
        expected = step(backend, inputs, forward=forward_from_offsets)
        assert_same_step(step(backend, inputs, forward=compiled), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_autocast_rounds_queries_and_keys_but_not_weights_or_sinks(backend, dtype):
    inputs = step_inputs(backend.device, 50, dtype=torch.float32)
    inputs["d_out"] = inputs["d_out"].to(dtype)
    rounded = {name: inputs[name].to(dtype) for name in ("q", "kv", "index_q", "index_k")}
    with deterministic():
        expected = step(backend, inputs | rounded)
        with torch.autocast(backend.device.type, dtype):
            actual = step(backend, inputs)
    assert_identical(actual, expected)
    types = [actual[name].dtype for name in ("out", "lse", "losses", "d_q")]
    assert types == [dtype, torch.float32, torch.float32, torch.float32]


def test_backward_twice_gives_the_same_gradients(backend):
    inputs = step_inputs(backend.device, 21)
    leaves = parameters_of(inputs)
    results = forward(backend, inputs | leaves)
    loss = results["out"].sum() + results["losses"].sum()
    with deterministic():
        first, second = (
            torch.autograd.grad(loss, [*leaves.values()], retain_graph=True) for _ in "12"
        )
    assert_identical(dict(zip(leaves, first, strict=True)), dict(zip(leaves, second, strict=True)))


@pytest.mark.parametrize("repeatable", [False, True], ids=["default", "deterministic"])
def test_a_captured_graph_replays_with_other_offsets(gpu_backend, repeatable):
    inputs = step_inputs(gpu_backend.device, 256)
    inputs["offsets"] = int32([0, 100, 256, 256], gpu_backend.device)

    def run():
        with deterministic(repeatable):
            return step(gpu_backend, inputs, forward=forward_from_offsets)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run()
    for offsets in ([0, 7, 130, 256], [0, 0, 50, 200]):
        inputs["offsets"].copy_(int32(offsets))
        graph.replay()
        (assert_identical if repeatable else assert_same_step)(captured, run())


@pytest.mark.parametrize("repeatable", [False, True], ids=["default", "deterministic"])
def test_inputs_that_arrive_late_on_a_side_stream(gpu_backend, repeatable):
    inputs = step_inputs(gpu_backend.device, 112)
    inputs["offsets"] = int32([0, 37, 100], gpu_backend.device)
    late = {name: torch.full_like(x, torch.nan) for name, x in inputs.items() if is_float(x)}
    late["offsets"] = torch.zeros_like(inputs["offsets"])
    with deterministic(repeatable):
        expected = step(gpu_backend, inputs, forward=forward_from_offsets)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()), no_host_sync():
            torch.cuda._sleep(100_000_000)  # cycles: work on any other stream would run first
            for name, tensor in late.items():
                tensor.copy_(inputs[name])
            actual = step(gpu_backend, late, forward=forward_from_offsets)
    torch.cuda.synchronize()
    assert_same_step(actual, expected)


def test_a_mean_and_a_loss_scale_on_the_gpu_need_no_sync(gpu_backend):
    inputs = loss_inputs(gpu_backend.device, mask="documents") | {"reduction": "mean"}
    inputs["d_loss"] = torch.tensor(0.25, device=gpu_backend.device)
    expected = check_loss(gpu_backend, inputs)
    with no_host_sync():
        actual = distill(gpu_backend, inputs)
    assert_accurate(actual, expected)


def test_tensors_on_a_gpu_that_is_not_the_current_one(gpu_backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")
    inputs = step_inputs("cuda:0", 112)
    actual = step(gpu_backend, moved(inputs, "cuda:1"))
    assert torch.cuda.current_device() == 0
    assert {result.device.index for result in actual.values()} == {1}
    assert_same_step(actual, step(gpu_backend, inputs))
