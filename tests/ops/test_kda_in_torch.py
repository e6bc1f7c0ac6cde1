"""KDA as PyTorch sees it: registration, compilation, autocast, checkpointing and CUDA graphs."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tercet
from support.compare import assert_identical
from support.inputs import int32, is_float
from support.kda import kda_inputs, run_kda, tokens_of, without

from .test_registration import Calls, flops
from .test_training_loop import no_host_sync


def every_operator(inputs):
    """Takes batched inputs with states."""
    results = run_kda(tercet.kda, inputs)
    arguments = without(inputs, "initial_state", "d_final_state")
    results |= tercet.kda_summary(**arguments)._asdict()
    token = tokens_of(without(arguments, "d_out"), (slice(None), 0))
    for inplace in (False, True):
        state = inputs["initial_state"].clone()
        results[f"step_{inplace}"], _ = tercet.kda_step(**token, state=state, inplace=inplace)
    return results


@pytest.mark.parametrize("name", ["kda", "kda_backward", "kda_summary", "kda_step", "kda_step_"])
def test_opcheck(device, name):
    with Calls() as calls:
        every_operator(kda_inputs(device, 7, batch=2, heads=1, group=2, states=True))
    args = tuple(
        x.detach().requires_grad_(name == "kda") if is_float(x) else x for x in calls.by_name[name]
    )
    assert set(torch.library.opcheck(getattr(torch.ops.tercet, name), args).values()) == {"SUCCESS"}


def test_meta_tensors_give_the_shapes_and_types_of_real_ones():
    sizes = {"batch": 2, "widths": (8, 5), "states": True}
    real, meta = (every_operator(kda_inputs(device, 7, **sizes)) for device in ("cpu", "meta"))
    for name, result in real.items():
        assert (meta[name].shape, meta[name].dtype) == (result.shape, result.dtype)


def test_flops():
    inputs = kda_inputs("cpu", 7, batch=2, heads=1, group=3, widths=(8, 5), states=True)
    per_column = 2 * (2 * 7) * 3 * 8
    assert flops(every_operator, inputs) == {
        "kda": 3 * per_column * 5,
        "kda_backward": 6 * per_column * 5,
        "kda_summary": per_column * (2 * 5 + 2 * 8 + 3 * 5),
        "kda_step": 3 * per_column * 5 // 7,
        "kda_step_": 3 * per_column * 5 // 7,
    }


def test_autograd_saves_nothing_but_the_inputs():
    inputs, saved = kda_inputs("cpu", 7, offsets=[0, 3, 7], states=True), set()

    def save(tensor):
        saved.add(tensor.data_ptr())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        run_kda(tercet.kda, inputs)
    given = without(inputs, "d_out", "d_final_state").values()
    assert saved == {x.data_ptr() for x in given if isinstance(x, torch.Tensor)}


def test_a_second_derivative_is_refused():
    inputs = without(kda_inputs("cpu", 3), "d_out")
    q = inputs["q"].requires_grad_()
    (d_q,) = torch.autograd.grad(tercet.kda(**inputs)[0].sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="kda has no second derivative"):
        (d_q.sum() + q.sum()).backward()


def test_one_full_graph_serves_ten_lengths(backend):
    graphs = []

    def counting(graph, example_inputs):
        # Counted afterwards: PyTorch abandons a first attempt when a float is an argument.
        graphs.append(torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs))
        return graphs[-1]

    def attend(**arguments):
        return tercet.kda(**arguments, backend=backend.name)

    torch.compiler.reset()
    compiled = torch.compile(attend, backend=counting, fullgraph=True, dynamic=True)
    for length in (21, 5, 16, 33, 40, 63, 64, 65, 112, 128):
        inputs = kda_inputs(backend.device, length, offsets=[0, 2, length - 1], states=True)
        assert_identical(run_kda(compiled, inputs), run_kda(backend.kda, inputs))
    assert len(graphs) == 1


def test_autocast_rounds_queries_keys_and_values_alone(backend):
    inputs = kda_inputs(backend.device, 21, dtype=torch.float32, states=True)
    inputs["d_out"] = inputs["d_out"].bfloat16()
    expected = run_kda(backend.kda, inputs | {name: inputs[name].bfloat16() for name in "qkv"})
    with torch.autocast(backend.device.type, torch.bfloat16):
        actual = run_kda(backend.kda, inputs)
    assert_identical(actual, expected)
    assert (actual["out"].dtype, actual["d_q"].dtype) == (torch.bfloat16, torch.float32)


def test_checkpointing(backend):
    inputs = kda_inputs(backend.device, 21, states=True)
    recomputed = run_kda(partial(checkpoint, backend.kda, use_reentrant=False), inputs)
    assert_identical(recomputed, run_kda(backend.kda, inputs))


def skip_if_emulated(backend):
    if backend.device.type != "cuda":
        pytest.skip("needs a real GPU")


def test_a_captured_graph_replays_with_other_offsets(gpu_backend):
    skip_if_emulated(gpu_backend)
    inputs = kda_inputs("cuda", 256, offsets=[0, 100, 256, 256], states=True)
    run_kda(gpu_backend.kda, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run_kda(gpu_backend.kda, inputs)
    for offsets in ([0, 7, 130, 256], [0, 0, 50, 200]):
        inputs["offsets"].copy_(int32(offsets))
        graph.replay()
        assert_identical(captured, run_kda(gpu_backend.kda, inputs))


def test_inputs_that_arrive_late_on_a_side_stream(gpu_backend):
    skip_if_emulated(gpu_backend)
    inputs = kda_inputs("cuda", 112, offsets=[0, 37, 100], states=True)
    expected = run_kda(gpu_backend.kda, inputs)
    late = {name: torch.zeros_like(x) for name, x in inputs.items() if isinstance(x, torch.Tensor)}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), no_host_sync():
        torch.cuda._sleep(100_000_000)
        for name, tensor in late.items():
            tensor.copy_(inputs[name])
        actual = run_kda(gpu_backend.kda, inputs | late)
    torch.cuda.synchronize()
    assert_identical(actual, expected)
