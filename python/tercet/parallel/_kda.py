"""Kimi Delta Attention of a sharded sequence."""

from functools import partial

from torch import Tensor

from tercet.ops._common import check_tensor
from tercet.ops._kda_inputs import Gate, op_inputs
from tercet.parallel._kda_boundary import Boundary, check_boundary
from tercet.parallel._kda_exchange import Relay, Route, ThroughBoundary
from tercet.parallel._kda_shard import run_shard
from tercet.parallel._kda_stretches import Stretch, cut_shard, cut_tokens
from tercet.parallel._sequence import ShardedSequence, check_sequence, check_shard


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    sequence: ShardedSequence,
    boundary: Boundary | None = None,
    scale: float | None = None,
    normalize: bool = False,
    gate: Gate = None,
    lower_bound: float = -5.0,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_limit: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """This rank's shard of :func:`tercet.kda`'s output over the whole sequence and its documents.

    Every rank must call it, and run its backward pass. The gradients of ``a_log`` and ``dt_bias``
    are this rank's terms of a sum over the group.

    Args:
        q, k, v, g, beta: This rank's shards, packed or batched.
        sequence: Says which tokens those are.
        boundary: Joins the ranks' summaries, for a contiguous layout. By default a document's state
            is relayed from each rank to the next.

    The other arguments are as for :func:`tercet.kda`.
    """
    check_sequence("kda", sequence)
    check_tensor("kda", "q", q, (3, 4))
    tokens = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    for name, x in tokens.items():
        check_shard("kda", name, x, q.dim() - 3, sequence)
        if x.dim() != (rank := q.dim() - (name == "beta")):
            raise ValueError(f"kda: {name} must have {rank} dimensions, got {list(x.shape)}")
    if sequence.packed and q.dim() == 4 and len(q) != 1:
        raise ValueError(f"kda: q must be one row if there are offsets, got {list(q.shape)}")
    stretches, route = _plan(sequence, boundary)

    rows = (q, k, v, g, beta) if q.dim() == 4 else (q[None], k[None], v[None], g[None], beta[None])
    activations = normalize, gate, lower_bound, a_log, dt_bias, beta_limit
    inputs = op_inputs("kda", rows, None, scale, *activations)
    return run_shard(inputs, stretches, route, backend).view(v.shape)


def _plan(sequence: ShardedSequence, boundary: Boundary | None) -> tuple[list[Stretch], Route]:
    if boundary is None:
        return cut_shard(sequence), partial(Relay, sequence.group)
    check_boundary("kda", "boundary", boundary)
    if sequence.layout != "contiguous":
        raise ValueError(f"kda: boundary must come with contiguous shards, got {sequence.layout}")
    # An executor's chain has every rank in it, so even an empty shard passes the state on.
    ((start, stop, rank, _),) = sequence.fragments
    stretches = cut_tokens(range(start, stop), sequence.offsets, rank - 1, rank + 1)
    return stretches, partial(ThroughBoundary, boundary)
