"""Runs KDA on every rank's shard, and compares each rank and head with the whole sequence's."""

import torch
import torch.distributed as dist

import tercet
from support.checks import gradients, leaves_of
from support.compare import assert_zero
from support.inputs import moved
from support.kda import (
    PER_TOKEN,
    assert_kda_accurate,
    expected_kda,
    kda_inputs,
    run_kda,
    without,
)
from tercet.parallel import AllGatherBoundary, GroupedAllGatherBoundary

EXECUTORS = ("relay", "all-gather", "grouped")
PARAMETERS = ("d_a_log", "d_dt_bias")
NARROW = {"widths": (16, 8), "dtype": torch.float32}


def long_memory(tokens, **sizes):
    """Inputs on the CPU, under which a token still matters several shards later.

    The gradient of ``a_log`` is one number for each head, which may fall near zero (see
    docs/kda.md). So it is judged over all heads together, and 16-bit inputs get four.
    """
    torch.manual_seed(tokens)
    heads = 2 if sizes.get("dtype") == torch.float32 else 4
    inputs = kda_inputs("cpu", tokens, **{"gate": "slow", "heads": heads} | sizes)
    return inputs | {"beta": inputs["beta"] - 2} if "gate" in inputs else inputs


_blocks = {}  # on a rank: the groups that form_blocks has given it


def _keep_block(group):
    _blocks[tuple(dist.get_process_group_ranks(group))] = group


def form_blocks(ranks):
    """Must precede a grouped executor on four ranks."""
    for block in ((0, 1), (2, 3)):
        ranks.run(_keep_block, on=block)


def executor(name, group):
    """None for the relay. Grouped blocks have two ranks."""
    ranks, rank = dist.get_process_group_ranks(group), dist.get_rank(group)
    if name == "grouped":
        block = group if len(ranks) == 2 else _blocks[tuple(ranks[rank // 2 * 2 :][:2])]
        return GroupedAllGatherBoundary(group, block, rank, ranks, 2)
    return {"relay": None, "all-gather": AllGatherBoundary(group, rank, len(ranks))}[name]


def token_dim(inputs):
    return inputs["q"].dim() - 3


def run_shard(function, inputs, tokens, device="cpu"):
    """On a rank: the results of ``function`` on these tokens, and the backends that it took."""
    dim = token_dim(inputs)
    shard = {name: inputs[name].index_select(dim, tokens) for name in PER_TOKEN}
    arguments = moved(without(inputs, "offsets") | shard, device)
    d_out = arguments.pop("d_out")
    leaves = leaves_of(arguments)
    with tercet.record_backends() as plans:
        out = function(**arguments | leaves)
        results = {"out": out.detach(), **gradients(out, leaves, d_out)}
    return tokens, moved(results, "cpu"), {plan.backend for plan in plans}


def _by_head(name, x, inputs):
    """A result's slices, whose names begin with its own."""
    dim = token_dim(inputs) + 1
    if name == "d_a_log":
        return {name: x}
    heads = x.view(inputs["g"].shape[-2:]) if name == "d_dt_bias" else x.movedim(dim, 0)
    return {f"{name}, head {index}": head for index, head in enumerate(heads)}


def _assert_joined(shards, whole, inputs):
    __tracebackhide__ = True
    dim, actual, expected = token_dim(inputs), {}, {}
    for name, truth in whole.items():
        if name in PARAMETERS:
            parts = {"all ranks": (sum(results[name] for _, results, _ in shards), truth)}
        else:
            parts = {
                f"rank {rank}": (results[name], truth.index_select(dim, tokens))
                for rank, (tokens, results, _) in enumerate(shards)
            }
        for place, pair in parts.items():
            for collected, x in zip((actual, expected), pair, strict=True):
                collected |= {f"{key}, {place}": y for key, y in _by_head(name, x, inputs).items()}
    assert_kda_accurate(actual, expected, inputs["q"].dtype)


def assert_shards_accurate(shards, inputs, backend=None):
    """Holds what the ranks' :func:`run_shard` gave to float64, and to one rank's results."""
    __tracebackhide__ = True
    held = torch.cat([tokens for tokens, _, _ in shards]).sort().values
    assert held.tolist() == list(range(inputs["q"].shape[token_dim(inputs)]))
    placed = moved(inputs, backend.device if backend else "cpu")
    alone = run_kda((backend or tercet).kda, placed)
    for _, results, backends in shards:
        assert backends == {backend.name if backend else "cpu"}
        assert {n: x.dtype for n, x in results.items()} == {n: x.dtype for n, x in alone.items()}
    if len(held) and inputs.get("offsets", [1])[-1]:
        _assert_joined(shards, moved(expected_kda(placed), "cpu"), inputs)
    else:  # autograd has no path through the definition
        assert_zero(**alone)
    _assert_joined(shards, moved(alone, "cpu"), inputs)
