"""Sharded sequences, their gathers and their halos, on real processes."""

from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

from tercet import KeyRanges, parallel, reference
from tercet.parallel import ShardedSequence, _transport

GROUPS = [(0,), (1, 3), (0, 2, 3), (0, 1, 2, 3)]
LAYOUTS = ["contiguous", "zigzag"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Lengths and offsets: one document; uneven and empty ones, then whole shards of padding; shards
# shorter than any halo; fewer tokens than ranks; none.
SEQUENCES = [(64, None), (75, [0, 0, 5, 5, 18, 19, 40, 40]), (9, [0, 7, 9]), (2, None), (0, None)]


def sequences(group, layout):
    for length, offsets in SEQUENCES:
        torch.manual_seed(length)
        yield ShardedSequence(length, group, layout=layout, offsets=offsets)


def whole_numbers(*shape, device):
    """Their sums are exact in any order."""
    return torch.randint(-8, 9, shape).to(device, torch.float32)


def transport(group, device):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    every = torch.arange(size * size * 3.0, device=device).view(size, 3, size).mT
    mine, following = every[rank], (rank + 1) % size
    pairs = [
        (_transport.all_gather(mine, group), every),
        (_transport.reduce_scatter(mine, group), every.sum(0)[rank]),
        (_transport.all_reduce(mine, group), every.sum(0)),
        (_transport.all_to_all(mine, [1] * size, [1] * size, group), every[:, rank]),
        (_transport.broadcast(mine, size - 1, group), every[-1]),
    ]
    if size > 1:
        pairs.append((_transport.receive(mine, (rank - 1) % size, group), every[rank - 1]))
        pairs.append((_transport.send(mine, following, group), mine))
    for transfer, expected in pairs:
        torch.testing.assert_close(transfer.wait(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("on", GROUPS[1:])
def test_transport(ranks, on, device):
    ranks.run(transport, device, on=on)


def describe(group, layout):
    sequence = ShardedSequence(16, group, layout=layout, offsets=[0, 3, 3, 13])
    return sequence.tokens().tolist(), sequence.positions().tolist(), sequence.pieces()


def test_layouts(ranks):
    first, second = ranks.run(describe, "zigzag", on=(1, 3))
    assert first == (
        [0, 1, 2, 3, 12, 13, 14, 15],
        [0, 1, 2, 0, 9, 0, 1, 2],
        ((0, 3, 0, 0, 0), (3, 4, 0, 0, 9), (12, 13, 1, 9, 0)),
    )
    assert second == ([*range(4, 12)], [*range(1, 9)], ((4, 8, 0, 1, 5), (8, 12, 1, 5, 1)))
    first, second = ranks.run(describe, "contiguous", on=(1, 3))
    assert (first[0], second[0]) == ([*range(8)], [*range(8, 16)])


def gathers(group, layout, device):
    for sequence in sequences(group, layout):
        whole = whole_numbers(2, sequence.length, 3, device=device)
        upstream = whole_numbers(sequence.size, *whole.shape, device=device)
        shard = sequence.shard(whole, 1).requires_grad_()
        assert torch.equal(shard, whole[:, sequence.tokens(device)])
        gathered = sequence.unshard(shard, -2)
        assert torch.equal(gathered, whole)
        gathered.backward(upstream[sequence.rank])
        assert torch.equal(shard.grad, sequence.shard(upstream.sum(0), 1))

        rows = sequence.compressed(4)
        ends = KeyRanges.from_offsets(sequence.offsets, sequence.length, ratio=4).end
        assert torch.equal(sequence.ranges(ratio=4).end, sequence.shard(ends, 0))
        tokens = sequence.tokens()
        closes = (sequence.positions() % 4 == 3) & (tokens < sequence.offsets[-1])
        assert torch.equal(rows.tokens(), ends[tokens[closes]] - 1)


def halos(group, layout, device):
    for sequence in sequences(group, layout):
        for width in (0, 3, 20):
            whole = whole_numbers(2, sequence.length, 3, device=device).requires_grad_()
            padded = torch.nn.functional.pad(whole, (0, 0, width, 0))
            expected = torch.stack(
                [
                    torch.stack(
                        [padded.narrow(1, f.start, width) for f in sequence.fragments_of(r)]
                    )
                    for r in range(sequence.size)
                ]
            )
            upstream = whole_numbers(*expected.shape, device=device)
            expected.backward(upstream)
            shard = sequence.shard(whole.detach(), 1).requires_grad_()
            result = parallel.halo(shard, width, sequence)
            result.backward(upstream[sequence.rank])
            assert torch.equal(result, expected[sequence.rank])
            assert torch.equal(shard.grad, sequence.shard(whole.grad, 1))


def groups(group, layout, device):
    """DeepSeek-V4 pools 8 tokens into each of its rows of 4."""
    for sequence in sequences(group, layout):
        whole = whole_numbers(2, sequence.length, 3, device=device).requires_grad_()
        rows = [whole[:, :0, None].expand(2, 0, 8, 3)]
        for begin, end in pairwise(sequence.offsets):
            padded = torch.nn.functional.pad(whole[:, begin:end], (0, 0, 4, 0))
            rows += [padded[:, None, i : i + 8] for i in range(0, end - begin - 3, 4)]
        expected = torch.cat(rows, 1)
        upstream = whole_numbers(*expected.shape, device=device)
        expected.backward(upstream)
        shard, compressed = sequence.shard(whole.detach(), 1), sequence.compressed(4)
        result = parallel.token_groups(shard.requires_grad_(), 4, sequence, span=8)
        result.backward(compressed.shard(upstream, 1))
        assert torch.equal(result, compressed.shard(expected, 1))
        assert torch.equal(shard.grad, sequence.shard(whole.grad, 1))
        assert torch.equal(parallel.token_groups(shard, 1, sequence), shard[:, :, None])


def convolutions(group, layout, device):
    for sequence in sequences(group, layout):
        batch, offsets = ((), sequence.offsets) if sequence.packed else ((2,), None)
        x, upstream = (whole_numbers(*batch, sequence.length, 8, device=device) for _ in range(2))
        x[..., sequence.offsets[-1] :, :] = torch.nan
        parameters = whole_numbers(8, 4, device=device), whole_numbers(8, device=device)
        exact = [t.double().requires_grad_() for t in (x, *parameters)]
        expected, _ = reference.causal_conv(*exact, offsets=offsets)
        expected.backward(upstream.double())
        local = [t.requires_grad_() for t in (sequence.shard(x, -2), *parameters)]
        out = parallel.causal_conv(*local, sequence=sequence)
        out.backward(sequence.shard(upstream, -2))
        assert torch.equal(out, sequence.shard(expected, -2))
        assert torch.equal(local[0].grad, sequence.shard(exact[0].grad, -2))
        for ours, theirs in zip(local[1:], exact[1:], strict=True):
            assert torch.equal(_transport.all_reduce(ours.grad, group).wait(), theirs.grad)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("on", GROUPS)
@pytest.mark.parametrize("check", [gathers, halos, groups, convolutions])
def test_ranks_match_one(ranks, check, on, layout, device):
    ranks.run(check, layout, device, on=on)


def over_nccl(world):
    group = dist.new_group([0], backend="nccl")
    if dist.get_rank(world) == 0:
        transport(group, "cuda")
        for layout in LAYOUTS:
            halos(group, layout, "cuda")


@pytest.mark.gpu
def test_one_rank_over_nccl(ranks):
    """NCCL refuses two ranks on one card."""
    ranks.run(over_nccl, on=4)
