"""The whole step under checkpointing, compilation, autocast and CUDA graphs."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tercet
from ops.test_registration import Calls
from support.backends import deterministic
from support.checks import attend
from support.compare import assert_accurate, assert_identical
from support.dsa import V4, call, dsa_inputs, train, trainable
from support.inputs import int32, is_float
from tercet import KeyRanges


@pytest.mark.parametrize("reentrant", [False, True], ids=["hooks", "reentrant"])
def test_checkpointing_interleaved_micro_batches_that_share_picks(backend, reentrant):
    batches = [dsa_inputs(backend.device, queries=queries, **V4) for queries in (7, 5)]

    def two_layers(wrap, inputs):
        def layer(q, indices):
            step = call(backend.dsa, inputs | {"q": q, "indices": indices})
            return step.out, step.kl_term, step.indices

        out, first, indices = wrap(layer, inputs["q"], None)
        out, second, _ = wrap(layer, out, indices)
        return (out * inputs["d_out"]).sum() + ((first + second) * inputs["d_term"]).sum()

    def gradients(wrap):
        leaves = [trainable(inputs) for inputs in batches]
        for loss in [two_layers(wrap, x | own) for x, own in zip(batches, leaves, strict=True)]:
            loss.backward()
        return {f"{i}.{name}": x.grad for i, own in enumerate(leaves) for name, x in own.items()}

    with deterministic():
        plain = gradients(lambda layer, *args: layer(*args))
        assert_identical(gradients(partial(checkpoint, use_reentrant=reentrant)), plain)


@pytest.mark.parametrize("return_kl", [False, True])
def test_one_full_graph_serves_many_lengths(device, return_kl):
    graphs = []

    def counting(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    torch.compiler.reset()
    compiled = torch.compile(tercet.dsa, backend=counting, fullgraph=True, dynamic=True)
    for queries in (21, 5, 63, 65):
        inputs = dsa_inputs(device, queries=queries, **V4) | {"return_kl": return_kl}
        inputs |= {"reduction": "mean", "d_term": torch.tensor(3.0, device=device)}
        assert_accurate(train(compiled, inputs), train(tercet.dsa, inputs))
    assert len(graphs) == 1


def test_opcheck(device):
    with Calls() as calls:
        train(tercet.dsa, dsa_inputs(device, batch=2, **V4))
    for name in ("dsa", "sparse_attention_backward"):
        args = [
            x.detach().requires_grad_(name == "dsa") if is_float(x) else x
            for x in calls.by_name[name]
        ]
        with deterministic():
            results = torch.library.opcheck(getattr(torch.ops.tercet, name), tuple(args))
        assert set(results.values()) == {"SUCCESS"}


def test_flops_leave_out_a_teacher():
    with FlopCounterMode(display=False) as counter:
        train(tercet.dsa, dsa_inputs("cpu"))
    attention = 9 * 20 * 8 * (4 * 576 + 3 * 512)
    assert counter.get_total_flops() == 2 * (attention + 9 * 4 * 128 * (50 + 4 * 20))


def test_autocast_rounds_queries_and_keys(backend):
    inputs = dsa_inputs(backend.device, dtype=torch.float32, **V4)
    inputs["d_out"] = inputs["d_out"].bfloat16()
    operands = ("q", "kv", "extra_kv", "index_q", "index_k")
    with deterministic():
        expected = train(backend.dsa, inputs | {x: inputs[x].bfloat16() for x in operands})
        with torch.autocast(backend.device.type, torch.bfloat16):
            assert_identical(train(backend.dsa, inputs), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("picks", [True, False], ids=["dsa", "ranges alone"])
def test_a_captured_graph_replays_with_other_offsets(picks):
    device = "cuda"
    inputs = dsa_inputs(device, **V4 | {"queries": 256, "keys": 64, "extra": (256, None, None)})
    offsets = int32([0, 100, 256, 256], device)

    def run():
        masks = {
            "ranges": KeyRanges.from_offsets(offsets, 256, ratio=4),
            "extra_ranges": KeyRanges.from_offsets(offsets, 256, window=128),
        }
        with deterministic():
            if picks:
                return train(tercet.dsa, inputs | masks)
            names = ("q", "kv", "extra_kv", "sinks", "d_out")
            return attend(tercet, {name: inputs[name] for name in names} | masks)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run()
    offsets.copy_(int32([0, 7, 130, 256]))
    graph.replay()
    assert_identical(captured, run())
