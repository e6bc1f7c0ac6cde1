"""Parameter sinks among PyTorch's features, which must all replay dropout, and their errors."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tercet
from support.backends import deterministic
from support.compare import assert_accurate, assert_close, assert_identical
from support.inputs import int32, named
from support.sinks import attend_with_sinks, sink_inputs
from tercet import reference
from tercet.ops.sink_attention import draw_seed

SIZES = {"queries": 6, "heads": 4, "keep_prob": 0.5}
LEAVES = ("q", "kv", "sink_keys", "sink_values")


def layer(q, kv, sink_keys, sink_values, indices):
    sinks = {"sink_keys": sink_keys, "sink_values": sink_values}
    return tercet.sink_attention(q, kv, indices, **sinks, value_dim=512, keep_prob=0.5).out


def step(function, inputs):
    leaves = [inputs[name].detach().requires_grad_() for name in LEAVES]
    out = function(*leaves, inputs["indices"])
    gradients = torch.autograd.grad(out, leaves, inputs["d_out"])
    return {"out": out.detach()} | {f"d_{n}": x for n, x in zip(LEAVES, gradients, strict=True)}


def assert_one_mask(inputs, results):
    """The output is linear in the values, so both passes had one mask if these agree."""
    values = torch.nn.functional.pad(inputs["sink_values"][..., 512:], (512, 0)).double()
    forward = (results["out"][..., 512:].double() * inputs["d_out"][..., 512:]).sum(dim=(0, 1))
    backward = (results["d_sink_values"] * values)[..., 512:].sum(dim=(0, 1))
    assert_close(backward, forward, 2e-2)


def test_the_seed_comes_from_the_generator(device):
    inputs = sink_inputs(device, mask=None, **SIZES)
    torch.manual_seed(5)
    first, second = step(layer, inputs), step(layer, inputs)
    assert not torch.equal(first["out"], second["out"])
    torch.manual_seed(5)
    for actual in (first, second):
        expected = attend_with_sinks(reference, inputs | {"seed": draw_seed(device)})
        assert_accurate(actual, {name: expected[name] for name in actual})


def test_no_dropout_leaves_the_generator_alone():
    inputs = sink_inputs("cpu", queries=2) | {"seed": None}
    before = torch.get_rng_state()
    attend_with_sinks(tercet, inputs)
    assert torch.equal(torch.get_rng_state(), before)


def test_checkpointing(device):
    inputs = sink_inputs(device, **SIZES)
    results = []
    for function in (layer, lambda *args: checkpoint(layer, *args, use_reentrant=False)):
        torch.manual_seed(5)
        with deterministic():
            results.append(step(function, inputs))
    assert_identical(*results)


def test_compiles_once_for_all_lengths(device):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for queries in (7, 9, 13):
        inputs = sink_inputs(device, **SIZES | {"queries": queries})
        with torch.compiler.set_stance("default" if queries == 7 else "fail_on_recompile"):
            torch.manual_seed(5)
            actual = step(compiled, inputs)
        torch.manual_seed(5)
        assert_accurate(actual, step(layer, inputs))
        assert_one_mask(inputs, actual)


@pytest.mark.gpu
def test_a_cuda_graph_draws_a_mask_for_each_replay():
    inputs = sink_inputs("cuda", **SIZES)
    step(layer, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(layer, inputs)
    outputs = []
    for _ in range(2):
        graph.replay()
        assert_one_mask(inputs, results)
        outputs.append(results["out"].clone())
    assert not torch.equal(*outputs)


def test_autocast(device):
    inputs = sink_inputs(device, dtype=torch.float32, **SIZES)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        actual = attend_with_sinks(tercet, inputs)
    assert (actual["out"].dtype, actual["d_sink_keys"].dtype) == (torch.bfloat16, torch.float32)
    rounded = {name: inputs[name].bfloat16().double() for name in (*LEAVES, "d_out")}
    assert_accurate(actual, attend_with_sinks(reference, inputs | rounded))


@pytest.mark.parametrize("batch", [None, 2])
def test_opcheck(device, batch):
    inputs = sink_inputs(device, batch=batch, **SIZES)
    q, kv, keys, values = (inputs[name].requires_grad_() for name in LEAVES)
    attention = q, None, kv, None, inputs["indices"], *(None,) * 8, 0.05
    arguments = *attention, keys, values, None, inputs["seed"], 0.5, 512, True, True, None
    with deterministic():
        torch.library.opcheck(torch.ops.tercet.sink_attention.default, arguments)


def test_the_residual_is_kept_for_sinks_that_train_alone():
    inputs = sink_inputs("cpu", **SIZES)
    inputs["sink_keys"].requires_grad_()
    out = layer(*(inputs[name] for name in LEAVES), inputs["indices"])
    assert out.grad_fn.saved_tensors[-1].shape == out.shape


def bf16(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


ERRORS = {
    "rank": ({"sink_keys": bf16(20, 576)}, r"sink_keys must have 3 dimensions .* got \[20, 576\]"),
    "key width": ({"sink_keys": bf16(20, 1, 512)}, r"sink_keys must be bfloat16 \[20, 1, 576\]"),
    "type": ({"sink_values": torch.zeros(20, 1, 576)}, "sink_values must be bfloat16 .* float32"),
    "count": ({"sink_values": bf16(19, 1, 576)}, r"sink_values must be \[20, 1, at least 512\]"),
    "value width": ({"sink_values": bf16(20, 1, 64)}, r"at least 512\], got \[20, 1, 64\]"),
    "heads": (
        {"sink_keys": bf16(2, 3, 576), "sink_values": bf16(2, 3, 576)},
        "the heads of sink_keys must divide the 4 of q, got 3",
    ),
    "runs": (
        {"sink_keys": bf16(4, 2, 1, 576), "sink_values": bf16(4, 2, 1, 576)},
        "must divide the 6 packed queries, got 4",
    ),
    "keep nothing": ({"keep_prob": 0.0}, "keep_prob must be above 0 and at most 1, got 0.0"),
    "keep more": ({"keep_prob": 1.5}, "keep_prob must be above 0 and at most 1, got 1.5"),
    "seed": ({"seed": int32([1])}, r"seed must be int32 \[2\], got int32 \[1\]"),
    "live": ({"live": torch.ones(5).bool()}, r"live must be bool \[6\], got bool \[5\]"),
}


@named(ERRORS)
def test_errors(case):
    change, message = case
    with pytest.raises(ValueError, match=message):
        attend_with_sinks(tercet, sink_inputs("cpu", **SIZES) | change)
