"""FLA's own ``chunk_kda``, with contexts from its own ``build_cp_context``, on Tercet's kernels."""

import importlib.util

import pytest
import torch
import torch.distributed as dist

from support.backends import Backend, why_unavailable
from support.inputs import named
from support.kda import fla_arguments
from support.kda_parallel import NARROW, assert_shards_accurate, long_memory, run_shard
from tercet.integrations import fla as integration

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="needs fla-core")


@pytest.fixture(params=["contiguous", "zigzag"])
def layout(request):
    version = importlib.import_module("fla").__version__
    if request.param == "zigzag" and version.startswith("0.5."):
        pytest.skip("needs FLA 0.6")
    return request.param


def through_fla(group, inputs, layout, device="cpu"):
    from fla.ops.cp import build_cp_context
    from fla.ops.kda import chunk_kda

    rank, size = dist.get_rank(group), dist.get_world_size(group)
    offsets, everything = inputs["offsets"].long().to(device), torch.arange(inputs["q"].shape[1])
    if layout == "zigzag":
        context = build_cp_context(offsets, group, layout=layout)
        tokens = everything.view(2 * size, -1)[[rank, -1 - rank]].flatten()
    else:
        context, tokens = build_cp_context(offsets, group), everything.view(size, -1)[rank]

    def call(**x):
        return chunk_kda(**fla_arguments(x), cp_context=context)[0]

    integration.enable()
    try:
        return run_shard(call, inputs, tokens, device)
    finally:
        integration.disable()


# Three ranks, since each must import FLA, and one of them then has two neighbours.
@pytest.mark.parametrize("on", [3, (0, 2), (1,)], ids=str)
@named(
    {
        "one document": ("given", [0, 48]),
        "documents that cross": ("softplus", [0, 5, 19, 43, 48]),
        "edges that documents share": ("slow", [0, 0, 8, 16, 16, 24, 25, 36, 48, 48]),
    }
)
def test_context(ranks, layout, case, on):
    gate, offsets = case
    inputs = long_memory(48, batch=1, group=2, gate=gate, offsets=offsets, **NARROW)
    assert_shards_accurate(ranks.run(through_fla, inputs, layout, on=on), inputs)


@pytest.mark.gpu
def test_on_hopper(ranks, layout):
    if reason := why_unavailable("sm90"):
        pytest.skip(reason)
    inputs = long_memory(256, batch=1, offsets=[0, 30, 200, 256])
    shards = ranks.run(through_fla, inputs, layout, device="cuda", on=2)
    assert_shards_accurate(shards, inputs, Backend("sm90"))
