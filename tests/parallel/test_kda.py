"""KDA of a sharded sequence, on real processes."""

import random
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support.backends import deterministic
from support.compare import assert_identical, assert_zero
from support.inputs import int32, named
from support.kda import PER_TOKEN, kda_inputs
from support.kda_parallel import (
    EXECUTORS,
    NARROW,
    assert_shards_accurate,
    executor,
    form_blocks,
    long_memory,
    run_shard,
    token_dim,
)
from tercet import parallel

ROUTES = (*EXECUTORS, "zigzag")


def sharded(group, inputs, route, backend=None, device="cpu", cuts=None, wrap=None):
    sequence = parallel.ShardedSequence(
        inputs["q"].shape[token_dim(inputs)],
        group,
        layout="zigzag" if route == "zigzag" else "contiguous",
        offsets=inputs.get("offsets"),
        cuts=cuts,
    )
    boundary = None if route == "zigzag" else executor(route, group)
    function = partial(parallel.kda, sequence=sequence, boundary=boundary, backend=backend)
    with deterministic():  # which fills new tensors with NaN
        return run_shard(wrap(function) if wrap else function, inputs, sequence.tokens(), device)


def check(ranks, inputs, route, on=4, backend=None, **options):
    place = {"backend": backend.name, "device": backend.device} if backend else {}
    form_blocks(ranks)
    shards = ranks.run(sharded, inputs, route, **place, **options, on=on)
    assert_shards_accurate(shards, inputs, backend)
    return [results for _, results, _ in shards]


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("route", ROUTES)
def test_each_head_has_its_own_decay(ranks, backend, route, size):
    torch.manual_seed(0)
    inputs = kda_inputs("cpu", 512, heads=4, gate="given", offsets=[0, 100, 400, 512])
    decays = -0.002 * torch.arange(1, 5) ** 2
    inputs |= {"g": decays[:, None].expand(512, 4, 128).contiguous(), "scale": 1.0}
    check(ranks, inputs, route, size, backend)


@named(
    {
        "one document": ("relay", {}),
        "grouped heads in a batch": ("zigzag", {"batch": 2, "heads": 2, "group": 2}),
        "fp16 and softplus": ("grouped", {"dtype": torch.float16, "gate": "softplus"}),
        "documents and padding": ("zigzag", {"offsets": [0, 0, 7, 7, 30, 191, 200, 220]}),
        "a shard of padding": ("all-gather", {"offsets": [0, 170]}),
    }
)
def test_fused_activations(ranks, backend, case):
    route, sizes = case
    check(ranks, long_memory(303, **sizes), route, backend=backend)


def test_long_shards(ranks, gpu_backend):
    """Each is swept in segments."""
    inputs = long_memory(4200)
    inputs |= {"dt_bias": inputs["dt_bias"] - 3, "beta": inputs["beta"] - 2}
    check(ranks, inputs, "relay", (1, 2, 3), gpu_backend)


def test_more_heads_than_half_the_multiprocessors(ranks, gpu_backend):
    check(ranks, long_memory(200, heads=34, group=2), "relay", (1, 2, 3), gpu_backend)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("on", [2, 4, (1, 3)], ids=str)
def test_random_documents_and_cuts(ranks, route, on):
    """Multiples of 4 make empty documents and fragments, and edges that coincide."""
    draw = random.Random(f"{route} {on}")
    fragments = (on if isinstance(on, int) else len(on)) * (2 if route == "zigzag" else 1)

    def places(count):
        return sorted(draw.choice([*range(0, 25, 4), draw.randint(0, 24)]) for _ in range(count))

    for documents in (1, 1, 2, 3, 5, 9):
        offsets = (
            [0, *places(documents - 1), 24] if draw.random() < 0.7 else [0, *places(documents)]
        )
        inputs = long_memory(24, offsets=offsets, **NARROW)
        check(ranks, inputs, route, on, cuts=[0, *places(fragments - 1), 24])


@pytest.mark.parametrize("route", ROUTES)
def test_a_state_crosses_empty_shards(ranks, route):
    cuts = [0, 5, 5, 5, 9, 9, 9, 12, 20] if route == "zigzag" else [0, 9, 9, 9, 20]
    check(ranks, long_memory(20, batch=2, **NARROW), route, cuts=cuts)


@pytest.mark.parametrize("tokens", [0, 1, 3])
def test_fewer_tokens_than_ranks(ranks, backend, tokens):
    check(ranks, long_memory(tokens, heads=1, gate="given"), "zigzag", backend=backend)


def test_one_rank(ranks):
    inputs = long_memory(30, offsets=[0, 9, 28], **NARROW)
    for route in ("relay", "all-gather", "zigzag"):
        check(ranks, inputs, route, (2,))


def test_what_padding_and_other_documents_hold_is_not_read(ranks, backend):
    inputs = long_memory(128, offsets=[0, 37, 90])
    clean = ranks.run(sharded, inputs, "relay", backend.name, backend.device, on=4)
    for name in PER_TOKEN:
        inputs[name][90:] = torch.nan
    padded = check(ranks, inputs, "relay", backend=backend)
    assert_zero(**padded[3])
    for name in PER_TOKEN:
        inputs[name][:37] = torch.nan
    spoiled = ranks.run(sharded, inputs, "relay", backend.name, backend.device, on=4)
    assert_identical(spoiled[2][1], clean[2][1])


def checkpointed(function):
    return partial(checkpoint, function, use_reentrant=False)


def under_autocast(function):
    def call(**arguments):
        with torch.autocast("cpu", torch.bfloat16):
            return function(**arguments)

    return call


def from_a_fused_projection(function):
    def call(q, k, **arguments):
        joined = torch.cat([q[..., :1], q, k], dim=-1)
        return function(*joined[..., 1:].chunk(2, dim=-1), **arguments)

    return call


@named(
    {
        "checkpoint": checkpointed,
        "autocast": under_autocast,
        "views": from_a_fused_projection,
    }
)
def test_the_same_bits_inside_a_training_loop(ranks, case):
    inputs = long_memory(40, widths=(16, 8)) | {"offsets": int32([0, 7, 40])}
    plain, wrapped = (ranks.run(sharded, inputs, "zigzag", wrap=w, on=4) for w in (None, case))
    for (_, actual, _), (_, expected, _) in zip(wrapped, plain, strict=True):
        assert_identical(actual, expected)
