"""The rules of KDA and its layer. Sharded tokens go to the operators of ``tercet.parallel``."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import tercet
from tercet import parallel
from tercet.ops.key_ranges import as_offsets
from tercet.parallel import _transport
from tercet.parallel._dtensor.call import Call, rule
from tercet.parallel._dtensor.shards import Shards, chunk

_TOKENS = {"g": "bth_", "q": "btH", "k": "btH", "v": "bth", "beta": "bth"}
_GATE = {"a_log": "h", "dt_bias": "H"}


@rule
def kda(call: Call) -> Any:
    states = _documents(call, "g", 4) + "h"
    shards = Shards(call, _TOKENS | _GATE | {"initial_state": states})
    return _scan(shards, "g", states, _kda_across_ranks)


def _kda_across_ranks(*, recompute: bool, **arguments: Any) -> Tensor:
    """Sharded sequences always recompute."""
    return parallel.kda(**arguments)


@rule
def causal_conv(call: Call) -> Any:
    states = _documents(call, "x", 3) + "_h"  # channels are cut as heads are
    shards = Shards(call, {"x": "bth", "weight": "h", "bias": "h", "initial_state": states})
    return _scan(shards, "x", states, parallel.causal_conv)


@rule
def gated_rms_norm(call: Call) -> Any:
    return Shards(call, {"x": "bth_", "gate": "bth", "weight": ""}).run("bth")


@rule
def kda_step(call: Call) -> Any:
    token = {name: layout.replace("t", "") for name, layout in _TOKENS.items()}
    shards = Shards(call, token | _GATE | {"state": "bh"})
    out, state = shards.run("bh", "bh")
    if not call["inplace"]:
        return out, state
    torch.autograd.graph.increment_version(call["state"])
    return out, call["state"]


@rule
def kda_summary(call: Call) -> Any:
    states = _documents(call, "g", 4) + "h"
    shards = Shards(call, _TOKENS | _GATE | {"d_out": "bth"})
    check_one_row(shards, "g")
    if shards.parts("t") == 1:
        return shards.run(*[states] * 3, whole="t")
    sequence, (start, length) = _sequence(shards, "g"), shards.span("t")
    offsets = None
    if sequence.packed:  # a document that lies elsewhere is empty here, and passes its state on
        inside = [min(max(offset - start, 0), length) for offset in sequence.offsets]
        offsets = as_offsets("kda_summary", "offsets", inside, call["g"].device)
    own = shards.local.given(offsets=offsets, transition=True).run()
    arriving = [None if x is None else _transport.all_gather(x, sequence.group) for x in own]
    state, transition, gradient = _joined(*(None if x is None else x.wait() for x in arriving))
    joined = tercet.KdaSummary(state, transition if call["transition"] else None, gradient)
    return shards.place(joined, *[states] * 3, whole="t")


def _joined(states: Any, transitions: Any, gradients: Any) -> tuple[Any, Tensor, Any]:
    """The summary of consecutive runs, from theirs, which are stacked in token order."""
    transition = transitions[0]
    state, gradient = (None if x is None else x[0] for x in (states, gradients))
    with torch.autocast(transition.device.type, enabled=False):
        for i in range(1, len(transitions)):
            if states is not None:
                state = transitions[i] @ state + states[i]
            if gradients is not None:
                gradient = gradient + transition.mT @ gradients[i]
            transition = transitions[i] @ transition
    return state, transition, gradient


def _documents(call: Call, leader: str, batched_rank: int) -> str:
    """The letter of a state's first dimension."""
    return "b" if call.rank(leader) == batched_rank and call["offsets"] is None else "_"


def _scan(shards: Shards, leader: str, states: str, across_ranks: Callable[..., Tensor]) -> Any:
    """Runs an operator that carries a state along the tokens."""
    check_one_row(shards, leader)
    if shards.parts("t") == 1:
        return shards.run("bth", states, whole="t")
    arguments = dict(shards.local.arguments)
    if arguments.pop("initial_state") is not None or arguments.pop("output_final_state"):
        raise shards.call.error(
            f"{leader} must have whole tokens if there is an initial or a final state, "
            f"got {shards.call[leader].placements}"
        )
    del arguments["offsets"]
    out = across_ranks(**arguments, sequence=_sequence(shards, leader))
    return shards.place(out, "bth"), None


def check_one_row(shards: Shards, leader: str) -> None:
    if shards.call["offsets"] is not None and shards.parts("b") > 1:
        raise shards.call.error(
            f"{leader} must have a whole batch of one row if there are offsets, "
            f"got {shards.call[leader].placements}"
        )


def _sequence(shards: Shards, leader: str) -> parallel.ShardedSequence:
    mesh, length = shards.mesh, shards.sizes["t"]
    mesh_dim, *others = (i for i in shards.mesh_dims("t") if mesh.size(i) > 1)
    if others:
        raise shards.call.error(
            f"{leader} must have its tokens sharded on one mesh dimension, "
            f"got {shards.call[leader].placements}"
        )
    if (mesh.mesh.diff(dim=mesh_dim) < 0).any():  # a process group orders its ranks
        raise shards.call.error(
            f"{leader} must have its tokens sharded over rising ranks, got {mesh.mesh.tolist()}"
        )
    parts = mesh.size(mesh_dim)
    cuts = [chunk(length, parts, i)[0] for i in range(parts)]
    return parallel.ShardedSequence(
        length, mesh.get_group(mesh_dim), offsets=shards.local["offsets"], cuts=[*cuts, length]
    )
