"""DSA on a sharded sequence against the float64 definition, rank by rank and head by head."""

from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tercet
from support.backends import Backend
from support.checks import gradients, leaves_of
from support.compare import assert_accurate, assert_close, assert_identical
from support.inputs import in_float64, moved, named
from tercet import KeyRanges, KeySet, Teacher, parallel, reference
from tercet.parallel import ShardedSequence, Window, _transport

TOPK = 12
KEYS = ("kv", "k_rope", "index_k")
BY_HEAD = ("out", "lse", "d_q", "d_q_rope")
SUMMED = ("kl", "d_sinks")
SPREADS = pytest.mark.parametrize(
    ("on", "layout"),
    [((1, 3), "contiguous"), ((0, 2), "zigzag"), (4, "contiguous"), (4, "zigzag")],
    ids=str,
)


@dataclass(frozen=True)
class Case:
    length: int
    offsets: tuple[int, ...] | None = None
    ratio: int = 1
    window: int | None = None
    rope: bool = False
    rows: int = 1
    keys: str | None = "picked"  # or "all"
    keep_residual: bool | None = None

    def inputs(self, backend):
        """Narrow and fp32 on a CPU. Padding holds NaN."""
        torch.manual_seed(self.length)
        narrow = backend.name == "cpu"
        width, rope, index_width = (24, 8, 16) if narrow else (512, 64, 128)
        offsets = torch.tensor(self.offsets or (0, self.length))
        keys = int((offsets.diff() // self.ratio).sum()) if self.ratio > 1 else self.length

        def normal(count, *shape):
            x = torch.randn(self.rows, count, *shape)
            x[:, offsets[-1] :] = torch.nan
            return x.to(torch.float32 if narrow else torch.bfloat16)

        inputs = {"q": normal(self.length, 3, width), "d_out": normal(self.length, 3, width)}
        if self.keys:
            inputs["kv"] = normal(keys, width)
        if self.keys == "picked":
            inputs["index_q"] = normal(self.length, 4, index_width)
            inputs["index_k"] = normal(keys, index_width)
            inputs["index_weights"] = normal(self.length, 4).float().abs() * index_width**-0.5
        if self.window:
            inputs |= {"window_kv": normal(self.length, width), "sinks": torch.randn(3)}
        if self.rope:
            inputs |= {"q_rope": normal(self.length, 3, rope), "k_rope": normal(keys, rope)}
        if self.rope and self.window:
            inputs["window_rope"] = normal(self.length, rope)
        return moved(inputs, backend.device)


CASES = {
    "v32-batch": Case(48, rows=2, rope=True),
    "v32-documents": Case(83, (0, 0, 5, 5, 18, 19, 70, 70), rope=True),
    "warm-up": Case(61, (0, 37, 61), keys="all"),
    "v4-picks": Case(90, (0, 3, 13, 20, 20, 85), ratio=4, window=16),
    "v4-all": Case(70, ratio=8, window=5, rope=True, rows=2, keys="all"),
    "v4-window-over-three-ranks": Case(45, (0, 2, 41), window=32, keys=None),
    "short-documents": Case(20, (0, 3, 13, 20), ratio=4, window=4),
    "ranks-of-padding": Case(40, (0, 9), window=4),
    # One head of one query is judged alone here. With so few keys that needs the output's residual,
    # on one rank too.
    "ranks-without-tokens": Case(3, window=2, keep_residual=True),
}


def train(case, call, inputs):
    """``call(window_kv, window_rope, **arguments)`` and its gradients."""
    leaves = leaves_of({name: x for name, x in inputs.items() if name != "d_out"})
    arguments = {"window_kv": None, "window_rope": None, "kv": None} | leaves
    if case.keys != "picked":
        out, lse = call(**arguments)
        return {"out": out.detach(), "lse": lse, **gradients(out, leaves, inputs["d_out"])}
    out, lse, indices, term, kl = call(**arguments, topk=TOPK, normalize=True, return_kl=True)
    found = gradients((out, 0.25 * term), leaves, (inputs["d_out"], None))
    return {"out": out.detach(), "lse": lse, "indices": indices, "kl": kl, **found}


def on_one_rank(ops, case, inputs, **options):
    def mask(**shape):
        offsets = case.offsets or (0, case.length)
        return reference.key_ranges(offsets, case.length, **shape).to(inputs["q"].device)

    def call(window_kv, window_rope, kv, **arguments):
        window = case.window and KeySet(window_kv, None, mask(window=case.window), window_rope)
        if kv is None:
            return ops.sparse_attention(**vars(window), **arguments)
        operator = ops.dsa if case.keys == "picked" else ops.sparse_attention
        keys = {"kv": kv, "ranges": mask(ratio=case.ratio), "extra_keys": window}
        return operator(**keys, **arguments, **options)

    return train(case, call, inputs)


def check_shard(group, layout, case, backend_name, expected):
    backend = Backend(backend_name)
    sequence = ShardedSequence(case.length, group, layout=layout, offsets=case.offsets)
    keys = sequence.compressed(case.ratio)

    def shard(tensors):
        return {
            name: (keys if name.removeprefix("d_") in KEYS else sequence).shard(x, 1)
            if x.dim() > 1
            else x
            for name, x in tensors.items()
        }

    def call(window_kv, window_rope, **arguments):
        window = case.window and Window(window_kv, case.window, window_rope)
        operator = parallel.dsa if case.keys == "picked" else parallel.sparse_attention
        spread = {"sequence": sequence, "ratio": case.ratio, "window": window}
        return operator(
            **arguments, **spread, keep_residual=case.keep_residual, backend=backend_name
        )

    inputs = shard(case.inputs(backend))
    actual, expected = train(case, call, inputs), shard(expected)
    for name in actual.keys() & SUMMED:
        actual[name] = _transport.all_reduce(actual[name], group).wait()
    if "indices" in actual:
        assert_identical({"indices": actual.pop("indices")}, {"indices": expected.pop("indices")})
    for results in (actual, expected):
        for name in results.keys() & BY_HEAD:
            results |= {f"{name}[{h}]": x for h, x in enumerate(results.pop(name).unbind(2))}
    assert_accurate(actual, expected, inputs["q"].dtype)


@SPREADS
@named(CASES)
def test_ranks_match_the_definition(ranks, backend, case, on, layout):
    inputs = case.inputs(backend)
    picks = {n: x.cpu() for n, x in on_one_rank(backend, case, inputs).items() if n == "indices"}
    exact = {name: x.nan_to_num(0) for name, x in in_float64(moved(inputs, "cpu")).items()}
    expected = on_one_rank(reference, case, exact, **picks)
    ranks.run(check_shard, layout, case, backend.name, expected, on=on)


def micro_batches(group, inputs, documents):
    """Each micro-batch is one document. Returns the total KL, and the gradients."""
    leaves, total = leaves_of(inputs), 0
    for begin, end in documents:
        sequence = ShardedSequence(end - begin, group, layout="zigzag")
        shards = {name: sequence.shard(x[:, begin:end], 1) for name, x in leaves.items()}
        step = parallel.dsa(**shards, topk=TOPK, sequence=sequence, divisor=256, return_kl=True)
        step.kl_term.backward(torch.tensor(0.25))
        total += step.kl
    found = {"kl": total} | {f"d_{n}": x.grad for n, x in leaves.items() if "index" in n}
    return {name: _transport.all_reduce(x, group).wait() for name, x in found.items()}


@pytest.mark.parametrize("on", [1, 2, 4])
def test_the_loss_depends_on_neither_ranks_nor_micro_batches(ranks, on):
    inputs = Case(256).inputs(Backend("cpu"))
    del inputs["d_out"]
    exact = leaves_of(in_float64(inputs))
    mask = KeyRanges.from_offsets([0, 64, 256], 256)
    step = reference.dsa(**exact, topk=TOPK, ranges=mask, return_kl=True)
    indexer = {name: x for name, x in exact.items() if "index" in name}
    expected = {"kl": step.kl, **gradients(0.25 * step.kl_term, indexer, None)}
    for actual in ranks.run(micro_batches, inputs, [(0, 64), (64, 256)], on=on):
        assert_accurate(actual, expected, torch.float32)


def bytes_handed_over(group):
    case = Case(64, ratio=4, window=5)
    sequence = ShardedSequence(64, group, layout="zigzag")
    keys = sequence.compressed(4)
    inputs = {
        name: x if name == "sinks" else (keys if name in KEYS else sequence).shard(x, 1)
        for name, x in case.inputs(Backend("cpu")).items()
    }

    def call(window_kv, window_rope, **arguments):
        return parallel.dsa(**arguments, sequence=sequence, ratio=4, window=Window(window_kv, 5))

    with mock.patch.object(_transport, "_outgoing", wraps=_transport._outgoing) as outgoing:
        train(case, call, inputs)
    return sum(message.args[0].nbytes for message in outgoing.call_args_list)


def test_only_keys_and_halos_are_sent(ranks):
    """Its own keys, every key's gradient, and a halo for each fragment in both passes."""
    keys, halo = 16 * (24 + 16), 4 * 24
    assert ranks.run(bytes_handed_over, on=4)[1] == 4 * (keys // 4 + keys + 2 * 2 * halo)


def teacher_of_one_head(group):
    exponentials, rest = [((3.0, 1.0), 4.0), ((1.0, 3.0), 76.0)][dist.get_rank(group)]
    q, kv = torch.tensor([[exponentials]]).log(), torch.eye(2)
    indices, sinks = torch.tensor([[0, 1]], dtype=torch.int32), torch.tensor([rest]).log()
    _, lse = tercet.sparse_attention(q, kv, indices, sinks=sinks, scale=1.0)
    target = tercet.attention_target(Teacher(q, kv, lse, scale=1.0), indices)
    target = _transport.all_reduce(target, group).wait()
    indexer = torch.ones(1, 1, 2), torch.eye(2), torch.ones(1, 1)
    return tercet.indexer_loss(*indexer, target, indices, normalize=True)


def test_the_teacher_of_heads_on_two_ranks_is_summed_before_it_is_normalised(ranks):
    teacher = torch.tensor([31, 13], dtype=torch.float64) / 44  # 0.7045 and 0.2955
    for kl in ranks.run(teacher_of_one_head, on=(1, 3)):
        assert_close(kl, (teacher * (teacher / 0.5).log()).sum(), 1e-4)
