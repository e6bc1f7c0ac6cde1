"""The Kimi Delta Attention layer on a sharded sequence."""

import copy

import pytest
import torch

from support.checks import gradients
from support.compare import assert_accurate, assert_close
from support.inputs import moved, named
from tercet.nn import KimiDeltaAttention
from tercet.parallel import ShardedSequence

DIM, TOKENS = 24, 50


def results(layer, x, d_output, *args, **kwargs):
    leaves = {"x": x.detach().requires_grad_(), **dict(layer.named_parameters())}
    output = layer(leaves["x"], *args, **kwargs).output
    return moved({"output": output.detach(), **gradients(output, leaves, d_output)}, "cpu")


def sharded(group, layer, x, d_output, device, **options):
    sequence = ShardedSequence(x.shape[-2], group, **options)
    shards = (sequence.shard(tensor, -2).to(device) for tensor in (x, d_output))
    return sequence.tokens(), results(layer.to(device), *shards, sequence=sequence)


def joined(shards, like):
    whole = {name: torch.zeros_like(x) for name, x in like.items()}
    for tokens, found in shards:
        for name, x in found.items():
            if name in ("output", "d_x"):
                whole[name][..., tokens, :] = x.double()
            else:
                whole[name] += x
    return whole


def sharded_and_expected(ranks, layer, x, device, **options):
    d_output = torch.randn_like(x)
    definition = copy.deepcopy(layer).double()
    definition.backend = "reference"
    expected = results(definition, x.double(), d_output.double(), options.get("offsets"))
    shards = ranks.run(sharded, layer, x, d_output, device, **options, on=4)
    return joined(shards, expected), expected


@named(
    {
        "one document": ((), {}),
        "a batch in zigzag": ((2,), {"layout": "zigzag"}),
        "documents shorter than the halo": ((1,), {"offsets": [0, 11, 13, 13, 14, 26, 50]}),
        "padding": ((), {"layout": "zigzag", "offsets": [0, 20, 33]}),
    }
)
@pytest.mark.parametrize("backend_name", [None, "reference"])
def test_shards_equal_the_whole(ranks, case, backend_name, device):
    batch, options = case
    torch.manual_seed(0)
    sizes = {"head_dim": 16, "value_heads": 4, "value_dim": 8, "conv_bias": True}
    layer = KimiDeltaAttention(DIM, 2, **sizes, backend=backend_name)
    x = torch.randn(*batch, TOKENS, DIM)
    x[..., options.get("offsets", [TOKENS])[-1] :, :] = torch.nan
    assert_accurate(*sharded_and_expected(ranks, layer, x, device, **options), torch.float32)


def test_bf16_is_as_accurate_as_on_one_rank(ranks, backend):
    """``a_log`` has one number for each head, so comparing two errors of it takes many heads."""
    torch.manual_seed(0)
    layer = KimiDeltaAttention(DIM, 16, backend=backend.name, dtype=torch.bfloat16)
    x, offsets = torch.randn(200, DIM).bfloat16(), [0, 70, 200]
    torch.manual_seed(1)
    actual, expected = sharded_and_expected(
        ranks, layer, x, backend.device, layout="zigzag", offsets=offsets
    )
    torch.manual_seed(1)
    tensors = (tensor.to(backend.device) for tensor in (x, torch.randn_like(x)))
    for name, alone in results(layer.to(backend.device), *tensors, offsets).items():
        error = (alone - expected[name]).norm() / expected[name].norm()
        assert_close(actual[name], expected[name], max(2 * float(error), 1e-2), name)


def refusals(group):
    sequence, layer = ShardedSequence(8, group), KimiDeltaAttention(DIM, 1, head_dim=8)
    with pytest.raises(ValueError, match="x must have the 4 rows of the shard of rank"):
        layer(torch.zeros(8, DIM), sequence=sequence)
    with pytest.raises(ValueError, match="offsets, cache and output_cache must be left out"):
        layer(torch.zeros(4, DIM), [0, 4], sequence=sequence)
    with pytest.raises(TypeError, match="sequence must be a ShardedSequence"):
        layer(torch.zeros(4, DIM), sequence=group)


def test_bad_arguments(ranks):
    ranks.run(refusals, on=2)
