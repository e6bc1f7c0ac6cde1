"""Bad arguments fail before any message, and a rank that dies takes the others with it."""

import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tercet import parallel
from tercet.nn import SparseMLA
from tercet.parallel import ShardedSequence, Window, _transport


def step(sequence, **changes):
    def leaf(*shape):
        return torch.randn(sequence.local_length, *shape, requires_grad=True)

    arguments = {"q": leaf(2, 8), "kv": leaf(8), "index_q": leaf(3, 4), "index_k": leaf(4)}
    arguments |= {"index_weights": leaf(3), "topk": 4, "window": Window(leaf(8), 3)}
    return parallel.dsa(**arguments | {"sequence": sequence} | changes)


def refusals(group):
    sequence = ShardedSequence(16, group, offsets=[0, 5, 16])
    x, lists = torch.randn(8, 8), torch.zeros(8, 4, dtype=torch.int32)
    layer = SparseMLA(8, 2, 4, kv_rank=8, rope_dim=2, index_heads=2)

    def conv(x=x, weight=x[:, :4], **options):
        return parallel.causal_conv(x, weight, sequence=sequence, **options)

    calls = {
        "length must be an int, at least 0, got -1": lambda: ShardedSequence(-1, group),
        "layout must be 'contiguous' or": lambda: ShardedSequence(4, group, layout="ring"),
        "group must be a ProcessGroup that holds": lambda: ShardedSequence(4, -100),
        "offsets[0] must be 0, got 1": lambda: ShardedSequence(4, group, offsets=[1, 4]),
        "offsets[2] must be from 3 to 4, got 2": lambda: ShardedSequence(4, offsets=[0, 3, 2]),
        "offsets[1] must be from 0 to 4, got 5": lambda: ShardedSequence(4, offsets=[0, 5]),
        "cuts must be 3 numbers that end with 4": lambda: ShardedSequence(4, group, cuts=[0, 4]),
        "shard: x must have the 16 rows of the whole": lambda: sequence.shard(x, 0),
        "unshard: x must have the 8 rows": lambda: sequence.unshard(x, 2),
        "halo: width must be an int": lambda: parallel.halo(x, -1, sequence),
        "span must be an int, at least 1": lambda: parallel.token_groups(x, 4, sequence, span=0),
        "causal_conv: weight": lambda: conv(weight=x[:3, :4]),
        "causal_conv: activation": lambda: conv(activation="relu"),
        "causal_conv: x must be one row": lambda: conv(x.expand(2, 8, 8)),
        "kv may be None only with a window": lambda: parallel.sparse_attention(
            x[:, None], None, sequence=sequence
        ),
        "sparse_attention: value_dim": lambda: parallel.sparse_attention(
            x[:, None], x, sequence=sequence, value_dim=9
        ),
        "dsa: sequence must be a ShardedSequence": lambda: parallel.dsa(*[x] * 5, sequence=None),
        "dsa: kv must have the 8 rows": lambda: step(sequence, kv=torch.randn(16, 8)),
        "dsa: index_k must have the": lambda: step(sequence, ratio=4),
        "dsa: ratio must be an int": lambda: step(sequence, ratio=0),
        "dsa: index_k must be torch.float32": lambda: step(sequence, index_k=x),
        "kv must be float32": lambda: step(sequence, kv=x.bfloat16()),
        "topk or indices must be given": lambda: step(sequence, topk=None),
        "topk must be from 0": lambda: step(sequence, topk=-1),
        "indices must be int32": lambda: step(sequence, indices=lists.long()),
        "divisor must be positive": lambda: step(sequence, divisor=0),
        "sinks must be": lambda: step(sequence, sinks=torch.zeros(5)),
        "sm90": lambda: step(sequence, backend="sm90"),
        "window must be a Window, got int": lambda: step(sequence, window=4),
        "window.size must be an int": lambda: step(sequence, window=Window(x, 0)),
        "window.kv must have the 8 rows": lambda: step(sequence, window=Window(x[:3], 2)),
        "extra_keys.kv must be": lambda: step(sequence, window=Window(x[:, :4], 2)),
        "SparseMLA: x must have the 8 rows": lambda: layer(x[:5], sequence),
        "SparseMLA: indices must be int32": lambda: layer(x, sequence, indices=lists[:5]),
        "divisor must be positive, got -1": lambda: layer(x, sequence, kl_divisor=-1),
    }
    with mock.patch.object(_transport, "_outgoing", side_effect=AssertionError("sent")):
        for message, call in calls.items():
            with pytest.raises((TypeError, ValueError), match=re.escape(message)):
                call()
        with pytest.raises(AssertionError, match="sent"):
            step(sequence)


def test_bad_arguments_fail_before_any_message(ranks):
    ranks.run(refusals, on=(1, 3))


def test_a_sequence_needs_torch_distributed():
    with pytest.raises(RuntimeError, match="init_process_group first"):
        ShardedSequence(8)


def dies_before(group, phase, folder):
    sequence, rank = ShardedSequence(32, group, layout="zigzag"), dist.get_rank(group)
    try:
        if (rank, phase) == (2, "forward"):
            os._exit(1)
        result = step(sequence)
        dist.barrier(group)
        if rank == 2:
            os._exit(1)
        (result.out.sum() + result.kl_term).backward()
    except RuntimeError:
        (folder / f"{rank} raised").touch()
        os._exit(1)  # as a script would, which is how ranks further along the ring find out


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_rank_that_dies_makes_the_others_fail(ranks, phase, tmp_path):
    ranks.attempt(dies_before, phase, tmp_path, on=4)
    assert {path.name for path in tmp_path.iterdir()} == {"0 raised", "1 raised", "3 raised"}
