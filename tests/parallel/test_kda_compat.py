"""Context-parallel KDA through hyper-parallel's and FLA's signatures."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from support.backends import Backend, why_unavailable
from support.checks import for_reference
from support.inputs import moved, named
from support.kda import assert_kda_accurate
from support.kda_parallel import (
    EXECUTORS,
    NARROW,
    assert_shards_accurate,
    executor,
    form_blocks,
    long_memory,
    run_shard,
)
from tercet import reference
from tercet.compat import fla, hyper_parallel


def through_p2p(group, inputs, name, device="cpu", cuts=None, descending=False):
    """With ``descending``, token order is the reverse of the group's."""
    members = dist.get_process_group_ranks(group)[:: -1 if descending else 1]
    rank, size, length = members.index(dist.get_rank()), len(members), inputs["q"].shape[1]
    cuts = cuts or [length * i // size for i in range(size + 1)]
    neighbours = [-1, *members, None]

    def call(q, k, v, g, beta, a_log, dt_bias, **_):
        return hyper_parallel.fused_chunk_kda_p2p(
            *(q, k, v, g, beta),
            a_log=a_log.view(1, 1, -1, 1),
            dt_bias=dt_bias.view(g.shape[2:]),
            cp_group=group,
            prev_rank=neighbours[rank],
            next_rank=neighbours[rank + 2],
            cp_rank=rank,
            cp_size=size,
            state_cp=executor(name, group),
            cu_seqlens=inputs.get("offsets"),
        )

    return run_shard(call, inputs, torch.arange(cuts[rank], cuts[rank + 1]), device)


def through_fla(group, inputs, device="cpu", foreign=False):
    """With ``foreign``, the context is another class with FLA's fields."""
    context = fla.build_cp_context(inputs["offsets"].long().to(device), group)
    tokens = context.sequence.tokens()
    if foreign:
        fields = ("group", "cu_seqlens", "is_first_rank", "is_last_rank")
        context = SimpleNamespace(**{name: getattr(context, name) for name in fields})

    def call(q, k, v, g, beta, gate=None, a_log=None, dt_bias=None, **_):
        fused = ("qk_l2norm", "gate", "beta_sigmoid")
        out, state = fla.chunk_kda(
            *(q, k, v, g, beta),
            **{f"use_{name}_in_kernel": gate is not None for name in fused},
            lower_bound=-5.0 if gate == "bounded" else None,
            A_log=a_log,
            dt_bias=dt_bias,
            cp_context=context,
        )
        assert state is None
        return out

    return run_shard(call, inputs, tokens, device)


@pytest.mark.parametrize("on", [4, (1, 3)], ids=str)
@pytest.mark.parametrize("name", EXECUTORS)
@named({"batch": {"batch": 2}, "packed": {"batch": 1, "offsets": [0, 3, 3, 24, 30, 45]}})
def test_hyper_parallel(ranks, case, name, on):
    inputs = long_memory(48, group=2, **case, **NARROW)
    form_blocks(ranks)
    assert_shards_accurate(ranks.run(through_p2p, inputs, name, on=on), inputs)


@pytest.mark.parametrize("name", EXECUTORS)
def test_hyper_parallel_with_uneven_shards(ranks, name):
    inputs = long_memory(30, batch=1, **NARROW)
    form_blocks(ranks)
    shards = ranks.run(through_p2p, inputs, name, cuts=[0, 17, 17, 18, 30], on=4)
    assert_shards_accurate(shards, inputs)


def test_token_order_need_not_be_the_groups(ranks):
    inputs = long_memory(30, batch=1, **NARROW)
    shards = ranks.run(through_p2p, inputs, "relay", descending=True, on=(0, 2, 3))
    assert_shards_accurate(shards, inputs)


def without_group(q, k, v, g, beta, a_log, dt_bias, cp_rank=0, cp_size=1, state_cp=None, **_):
    return hyper_parallel.fused_chunk_kda_p2p(
        *(q, k, v, g, beta),
        a_log=a_log,
        dt_bias=dt_bias,
        cp_group=None,
        prev_rank=0,
        next_rank=0,
        cp_rank=cp_rank,
        cp_size=cp_size,
        state_cp=state_cp,
    )


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_one_shard_needs_no_process_group(compiled):
    inputs = long_memory(30, batch=1, **NARROW)
    call = torch.compile(without_group, backend="aot_eager") if compiled else without_group
    assert_shards_accurate([run_shard(call, inputs, torch.arange(30))], inputs)


def test_an_executor_of_ones_own_is_given_the_summaries(device):
    inputs = moved(long_memory(30, batch=2, group=2, **NARROW), device)
    given = {}

    def note(names, added, matrix):
        assert not torch.is_grad_enabled()
        assert not given.keys() & names
        given.update(zip(names, (added, matrix), strict=True))
        return torch.ones_like(added)

    state_cp = SimpleNamespace(
        forward=partial(note, ("state", "transition")), backward=partial(note, ("gradient", "same"))
    )
    call = partial(without_group, cp_rank=1, cp_size=3, state_cp=state_cp)
    run_shard(call, inputs, torch.arange(30, device=device), device)
    expected = reference.kda_summary(**for_reference(inputs))._asdict()
    assert_kda_accurate(given, expected | {"same": expected["transition"]}, torch.float32)


@pytest.mark.parametrize("on", [4, (1, 3)], ids=str)
@named(
    {
        "one document": ("given", [0, 48], False),
        "edges that documents share": ("slow", [0, 0, 12, 12, 24, 25, 48, 48], False),
        "FLA's own context": ("softplus", [0, 5, 40, 48], True),
    }
)
def test_fla(ranks, case, on):
    gate, offsets, foreign = case
    inputs = long_memory(48, batch=1, gate=gate, offsets=offsets, **NARROW)
    assert_shards_accurate(ranks.run(through_fla, inputs, foreign=foreign, on=on), inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*EXECUTORS, "fla"])
def test_on_hopper(ranks, name):
    if reason := why_unavailable("sm90"):
        pytest.skip(reason)
    inputs = long_memory(256, batch=1, offsets=[0, 30, 200, 256])
    form_blocks(ranks)
    call = (through_fla, inputs) if name == "fla" else (through_p2p, inputs, name)
    assert_shards_accurate(ranks.run(*call, device="cuda", on=4), inputs, Backend("sm90"))


def context_fields(group):
    offsets = torch.tensor([0, 3, 3, 33, 36, 40])
    context = fla.build_cp_context(offsets * 0, group, 4, cu_seqlens_cpu=offsets)
    context = context.copy_for_backward()
    assert (context.group, context.conv1d_kernel_size, context.is_cp_enabled) == (group, 4, True)
    assert context.cu_seqlens.tolist() == context.cu_seqlens_cpu.tolist()
    assert context.num_seqs == len(context.cu_seqlens) - 1
    ends = context.is_first_rank, context.is_last_rank
    others = context.pre_num_ranks, context.post_num_ranks
    return context.cu_seqlens.tolist(), ends, others, context.pre_num_conv_tokens


def test_fla_context(ranks):
    assert ranks.run(context_fields, on=4) == [
        ([0, 3, 10], (True, False), (0, 3), 0),
        ([0, 10], (False, False), (1, 2), 7),
        ([0, 10], (False, False), (2, 1), 17),
        ([0, 3, 6, 10], (False, True), (3, 0), 27),
    ]
