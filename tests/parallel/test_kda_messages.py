"""What context-parallel KDA sends and when, and how it fails."""

import os
import re
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from support.compare import assert_close
from support.inputs import named
from support.kda import TOKENS, without
from support.kda_parallel import NARROW, executor, form_blocks, long_memory, run_shard
from tercet import parallel
from tercet.compat import fla, hyper_parallel
from tercet.compat.hyper_parallel import AllGatherBoundary, GroupedAllGatherBoundary
from tercet.parallel import _kda_shard, _transport

MESSAGES = ("send", "receive", "all_gather", "broadcast")


@contextmanager
def journal():
    """Notes, in order, every message posted, every wait for one, and the tokens of every launch."""
    events = []

    def post(name, original, x, *args):
        transfer = original(x, *args)
        wait = transfer.wait
        events.append(f"{name} {args[0]}" if name in ("send", "receive") else name)
        transfer.wait = lambda: (events.append(f"await {name}"), wait())[1]
        return transfer

    def launch(original, operator, backend, device, q, *fields, run=True):
        original(operator, backend, device, q, *fields, run=run)
        if run:
            events.append(f"{operator} {q.shape[1]}")

    with ExitStack() as patches:
        for name in MESSAGES:
            spy = partial(post, name, getattr(_transport, name))
            patches.enter_context(mock.patch.object(_transport, name, spy))
        spy = partial(launch, _kda_shard.launch)
        patches.enter_context(mock.patch.object(_kda_shard, "launch", spy))
        yield events


def schedule(group, name="relay", **options):
    sequence = parallel.ShardedSequence(40, group, **options)
    call = partial(parallel.kda, sequence=sequence, boundary=executor(name, group))
    with journal() as events:
        run_shard(call, long_memory(40, **NARROW), sequence.tokens())
    return ", ".join(events)


def test_one_document_is_swept_before_its_state_arrives(ranks):
    first, middle, _, last = ranks.run(schedule, on=4)
    assert first == "kda 10, send 1, await send, receive 1, await receive, kda_backward 10"
    assert middle == (
        "receive 0, kda_response 10, await receive, send 2, await send, "
        "receive 2, await receive, send 0, kda_backward 10, await send"
    )
    assert last == (
        "receive 2, kda_response 10, await receive, send 2, kda_backward 10, await send"
    )


def test_other_documents_overlap_the_messages(ranks):
    assert ranks.run(schedule, offsets=[0, 11, 14, 17, 40], on=4)[1] == (
        "receive 0, kda 3, send 2, kda_response 1, kda 6, await receive, await send, "
        "receive 2, send 0, kda_backward 1, kda_backward 6, await receive, kda_backward 3, "
        "await send"
    )


def test_nothing_is_sent_where_no_document_crosses(ranks):
    found = ranks.run(schedule, offsets=[0, 4, 10, 20, 30], on=4)
    assert found == ["kda 10, kda_backward 10"] * 4


@named({"one document": [0, 40], "many": [0, 2, 7, 12, 18, 27, 32, 38, 40]})
def test_zigzag_would_finish_with_one_queue_on_each_rank(ranks, case):
    """As under NCCL, a message moves only when it is first in the queues of both its ranks."""
    schedules = ranks.run(schedule, layout="zigzag", offsets=case, on=4)
    queues = [re.findall(r"(send|receive) (\d)", events) for events in schedules]
    assert sum(map(len, queues)) == 2 * 2 * 6  # both ends, both passes, six cuts between ranks
    while any(queues):
        sends = [(i, int(q[0][1])) for i, q in enumerate(queues) if q and q[0][0] == "send"]
        ready = [(i, peer) for i, peer in sends if queues[peer][:1] == [("receive", str(i))]]
        assert ready, queues
        for rank in ready[0]:
            del queues[rank][0]


@pytest.mark.parametrize("name", ["all-gather", "grouped"])
def test_executors_gather_after_the_forward_sweeps_and_before_the_backward(ranks, name):
    form_blocks(ranks)
    for events in ranks.run(schedule, name, offsets=[0, 10, 35], on=4):
        steps = re.findall(r"(?:^|, )(kda_backward|kda|all_gather)", events)
        assert re.fullmatch("(kda )+all_gather all_gather( kda_backward)+", " ".join(steps))


def join(group, name, added, matrices):
    boundary, rank = executor(name, group), dist.get_rank(group)
    before = dict(vars(boundary))
    results = [call(added[rank], matrices[rank]) for call in (boundary.forward, boundary.backward)]
    assert vars(boundary) == before
    return results


@pytest.mark.parametrize("on", [4, (1, 3)], ids=str)
@pytest.mark.parametrize("name", ["all-gather", "grouped"])
def test_executors_compose_any_maps(ranks, name, on):
    torch.manual_seed(0)
    added, matrices = torch.randn(4, 2, 3, 5, 7), torch.randn(4, 2, 3, 5, 5)
    form_blocks(ranks)
    found = list(enumerate(ranks.run(join, name, added, matrices, on=on)))
    for backward, order, maps in ((0, found, matrices), (1, found[::-1], matrices.mT)):
        state = torch.zeros(added.shape[1:], dtype=torch.float64)
        for rank, results in order:
            assert_close(results[backward], state, 1e-6, f"rank {rank}")
            state = maps[rank].double() @ state + added[rank]


@named(
    {
        "size 0": (partial(AllGatherBoundary, None, 0, 0), "size must be an int, at least 1"),
        "size 2.0": (partial(AllGatherBoundary, None, 0, 2.0), "size must be an int"),
        "rank": (partial(AllGatherBoundary, None, 2, 2), "rank must be from 0 to 1, got 2"),
        "width 1": (partial(GroupedAllGatherBoundary, None, None, 0, [0, 1], 1), "width must"),
        "width 2": (partial(GroupedAllGatherBoundary, None, None, 0, [0, 1, 2], 2), "divides 3"),
        "order": (partial(GroupedAllGatherBoundary, None, None, 0, [1, 1], 2), "increasing"),
        "place": (partial(GroupedAllGatherBoundary, None, None, -1, [0, 1], 2), "rank must"),
    }
)
def test_bad_executors(case):
    build, message = case
    with pytest.raises(ValueError, match=message):
        build()


def refusals(group):
    """Rank 1 of 3 would both receive and send. The other ranks never answer it."""
    if dist.get_rank(group) != 1:
        return None
    inputs = without(long_memory(4, batch=1, **NARROW), "d_out")
    sequence = parallel.ShardedSequence(12, group)
    q, k, v, g, beta = tokens = [inputs[name] for name in TOKENS]
    state, matrix = torch.zeros(1, 2, 4, 3), torch.zeros(1, 2, 4, 4)
    gather, context = (
        AllGatherBoundary(group, 1, 3),
        fla.build_cp_context(torch.tensor([0, 12]), group),
    )
    zigzag = parallel.ShardedSequence(12, group, layout="zigzag")
    packed = parallel.ShardedSequence(12, group, offsets=[0, 12])
    twice = {name: torch.cat([inputs[name]] * 2) for name in TOKENS}

    def native(**changes):
        parallel.kda(**inputs | {"sequence": sequence} | changes)

    def p2p(tokens=tokens, **changes):
        place = {"cp_group": group, "prev_rank": 1, "next_rank": 3, "cp_rank": 1, "cp_size": 3}
        parameters = {name: inputs[name] for name in ("a_log", "dt_bias")}
        hyper_parallel.fused_chunk_kda_p2p(*tokens, **parameters | place | changes)

    def chunk(tokens=tokens, **changes):
        fla.chunk_kda(*tokens, **{"cp_context": context} | changes)

    value_errors = {
        "v must have the 4 rows of the shard of rank 1": partial(native, v=v[:, :3]),
        "beta must have 3 dimensions": partial(native, beta=beta[..., None]),
        "kda: g must be": partial(native, g=g[..., :5]),
        "kda: k must be": partial(native, k=k.half()),
        "kda: dt_bias must be": partial(native, dt_bias=torch.zeros(3)),
        "lower_bound must be negative": partial(native, lower_bound=1.0),
        "backend must be": partial(native, backend="tpu"),
        "q must be one row": partial(native, sequence=packed, **twice),
        "must come with contiguous shards": partial(native, sequence=zigzag, boundary=gather),
        "this rank is 0 of 3, got 1 of 3": partial(native, boundary=AllGatherBoundary(group, 0, 3)),
        "lower_bound must be in": partial(p2p, lower_bound=-6.0, cp_rank=3),
        "cp_rank must be in .* got 3 of 3": partial(p2p, cp_rank=3),
        r"prev_rank must be another of cp_group's global ranks, \[1, 2, 3\]": partial(
            p2p, prev_rank=0
        ),
        "next_rank must be another": partial(p2p, next_rank=2),
        "cu_seqlens must rise from 0 to at most 12": partial(p2p, cu_seqlens=[0, 13]),
        "cu_seqlens must come with a batch of 1": partial(p2p, twice.values(), cu_seqlens=[0, 9]),
        "scale must be": partial(p2p, scale=torch.nan),
        "must not come with initial_state": partial(chunk, output_final_state=True),
        "q must have the 4 tokens of cp_context's shard": partial(chunk, twice.values()),
        "positive multiple of the 3 ranks": partial(
            fla.build_cp_context, torch.tensor([0, 11]), group
        ),
        "state must be torch.float32": partial(gather.forward, state.half(), matrix),
        r"matrix must be torch.float32 \[1, 2, 4, 4\]": partial(gather.backward, state, state),
        "on cpu, got .* on meta": partial(gather.forward, state, matrix.to("meta")),
        "this rank is 1 of 2, got 1 of 3": partial(
            GroupedAllGatherBoundary(group, group, 1, [1, 2], 2).forward, state, matrix
        ),
        r"group must be the global ranks \[0, 1, 2\]": partial(
            GroupedAllGatherBoundary(group, group, 1, [0, 1, 2], 3).forward, state, matrix
        ),
    }
    type_errors = {
        "sequence must be a ShardedSequence": partial(native, sequence=group),
        "boundary must have forward and backward": partial(native, boundary=group),
        "state_cp must have forward and backward": partial(p2p, state_cp="allgather"),
        "value must be torch.float32": partial(p2p, (q, k, v.half(), g, beta)),
    }
    with journal() as events:
        for kind, calls in ((ValueError, value_errors), (TypeError, type_errors)):
            for message, call in calls.items():
                with pytest.raises(kind, match=message):
                    call()
    return [event for event in events if not event.startswith("kda")]


def test_bad_arguments_fail_before_any_message(ranks):
    assert ranks.run(refusals, on=(1, 2, 3))[1] == []


def test_an_executors_result_is_checked():
    inputs = long_memory(4, batch=1, **NARROW)
    with pytest.raises(ValueError, match=r"a boundary must return torch.float32 \[1, 2, 16, 8\]"):
        hyper_parallel.fused_chunk_kda_p2p(
            *(inputs[name] for name in TOKENS),
            **{name: inputs[name] for name in ("a_log", "dt_bias")},
            **dict.fromkeys(["cp_group", "prev_rank", "next_rank"]),
            cp_rank=1,
            cp_size=2,
            state_cp=mock.Mock(forward=lambda state, matrix: matrix, backward=print),
        )


def lose_a_rank(group, name, backward, folder):
    """The rank that all others depend on dies: the first in the forward pass, or else the last."""
    sequence, inputs = parallel.ShardedSequence(40, group), long_memory(10, **NARROW)
    d_out = inputs.pop("d_out")
    inputs["q"].requires_grad_()
    try:
        if sequence.rank == 0 and not backward:
            os._exit(1)
        out = parallel.kda(**inputs, sequence=sequence, boundary=executor(name, group))
        if sequence.rank == 3 and backward:
            os._exit(1)
        (out * d_out).sum().backward()
    except RuntimeError:
        (folder / str(sequence.rank)).touch()
        os._exit(1)  # as a script would, which is how the next rank finds out


@pytest.mark.parametrize(
    ("name", "backward"),
    [("relay", False), ("relay", True), ("all-gather", False), ("grouped", True)],
)
def test_a_dead_rank_makes_the_others_fail(ranks, name, backward, tmp_path):
    form_blocks(ranks)
    failures = ranks.attempt(lose_a_rank, name, backward, tmp_path, on=4, timeout=60)
    assert [failure.kind for failure in failures] == ["died"] * 4
    raised = sorted(int(path.name) for path in tmp_path.iterdir())
    assert raised == ([0, 1, 2] if backward else [1, 2, 3])
