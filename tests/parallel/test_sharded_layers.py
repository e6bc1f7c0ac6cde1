"""``SparseMLA`` on a sharded sequence against the whole sequence in float64."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support.compare import assert_accurate, assert_identical
from tercet import KeyRanges
from tercet.nn import SparseMLA
from tercet.parallel import ShardedSequence, _transport

DIM, LENGTH, OFFSETS = 24, 45, [0, 0, 4, 30, 30, 41]
WIDTHS = {"kv_rank": 16, "head_dim": 10, "rope_dim": 8, "value_dim": 12, "index_head_dim": 14}


def train(layer, call, x, d_out, ranges, **options):
    x = x.detach().requires_grad_()
    output, kl, indices = call(x, ranges, **options)
    ((output * d_out).sum() + 3 * kl).backward()
    summed = {"kl": kl.detach()} | {f"d_{name}": p.grad for name, p in layer.named_parameters()}
    return {"output": output.detach(), "d_x": x.grad}, summed, indices


def check_layer(group, layout, dense, checkpointed):
    torch.manual_seed(0)
    layer = SparseMLA(DIM, 3, 6, q_rank=20, index_heads=5, **WIDTHS)
    x, d_out = torch.randn(2, 2, LENGTH, DIM)
    exact = copy.deepcopy(layer).double()
    exact.backend = exact.indexer.backend = "reference"
    mask = KeyRanges.from_offsets(OFFSETS, LENGTH)
    per_token, summed, picks = train(exact, exact, x.double(), d_out, mask, dense=dense)

    sequence = ShardedSequence(LENGTH, group, layout=layout, offsets=OFFSETS)
    x[:, OFFSETS[-1] :] = torch.nan
    shards = sequence.shard(x, 1), sequence.shard(d_out, 1)
    call = partial(checkpoint, layer, use_reentrant=False) if checkpointed else layer
    ours, terms, indices = train(layer, call, *shards, sequence, dense=dense)
    if not dense:
        assert_identical({"indices": indices}, {"indices": sequence.shard(picks, 1)})
        per_token["mass"] = exact.caught_mass(x.double(), mask, picks).nan_to_num(-1)
        ours["mass"] = layer.caught_mass(shards[0], sequence, indices).nan_to_num(-1)
    ours |= {name: _transport.all_reduce(term, group).wait() for name, term in terms.items()}
    expected = {name: sequence.shard(whole, 1) for name, whole in per_token.items()}
    assert_accurate(ours, expected | summed, torch.float32)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
@pytest.mark.parametrize("on", [(1, 3), 4], ids=str)
def test_ranks_match_the_definition(ranks, on, layout, dense):
    ranks.run(check_layer, layout, dense, False, on=on)


def test_activation_checkpointing(ranks):
    ranks.run(check_layer, "zigzag", False, True, on=(1, 3))
