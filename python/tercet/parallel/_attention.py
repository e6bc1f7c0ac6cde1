"""Sparse attention and the DSA step on a sharded sequence.

Queries stay on their rank. The keys that they pick from are gathered from all ranks, and those of a
sliding window come as halos. Each call first runs its operator on no tokens, so that a bad argument
fails before anything is sent.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tercet.ops import dsa as dsa_op
from tercet.ops import sparse_attention as attention_op
from tercet.ops._common import autocast, check_tensor
from tercet.ops.dsa import DsaOutput
from tercet.ops.index_topk import index_topk
from tercet.ops.indexer_loss import Reduction
from tercet.ops.key_ranges import KeyRanges
from tercet.ops.sparse_attention import KeySet
from tercet.parallel._halo import check_positive, with_halos
from tercet.parallel._sequence import ShardedSequence, check_sequence, check_shard

_KEYS = ("kv", "k_rope", "index_k")
_WITH_HEADS = ("q", "q_rope", "index_q")


@dataclass(frozen=True, eq=False)
class Window:
    """A key for each of this rank's tokens. A query sees its document's newest ``size``."""

    kv: Tensor
    size: int
    k_rope: Tensor | None = None


def sparse_attention(
    q: Tensor,
    kv: Tensor | None,
    indices: Tensor | None = None,
    *,
    sequence: ShardedSequence,
    ratio: int = 1,
    window: Window | None = None,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    value_dim: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    keep_residual: bool | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """This rank's shard of :func:`tercet.sparse_attention`, causal within each document.

    Every rank of the group must call it, and run its backward. The gradients of the keys are
    complete; that of ``sinks`` is this rank's term of a sum over the group.

    Args:
        q, q_rope: This rank's shard of ``sequence``.
        kv, k_rope: Its shard of ``sequence.compressed(ratio)``. None leaves only the window.
        indices: For this rank's queries, rows among the keys of all ranks, in token order.
        ratio: The tokens that one row of ``kv`` stands for.
        window: More keys under the same softmax.

    The other arguments are those of :func:`tercet.sparse_attention`.
    """
    if kv is None and (window is None or indices is not None or k_rope is not None):
        raise ValueError("sparse_attention: kv may be None only with a window and nothing else")
    check_tensor("sparse_attention", "q", q)
    given = {"q": q, "q_rope": q_rope, "kv": kv, "k_rope": k_rope, "indices": indices}
    shards = _Shards("sparse_attention", sequence, ratio, window, given)
    options: dict[str, Any] = {"value_dim": value_dim, "scale": scale, "sinks": sinks}
    options |= {"keep_residual": keep_residual, "backend": backend}

    def attend(extra_keys: KeySet | None, **tensors: Any) -> tuple[Tensor, Tensor]:
        if kv is None:
            tensors, extra_keys = tensors | vars(extra_keys), None
        result: tuple[Tensor, Tensor]
        result = attention_op.sparse_attention(**tensors, extra_keys=extra_keys, **options)
        return result

    attend(**shards.without_tokens())
    extra_keys, gathered = shards.window_keys(), shards.start_gathers()
    tensors = given | {name: wait() for name, wait in gathered.items()}
    return attend(extra_keys, **tensors, ranges=sequence.ranges(ratio=ratio, device=q.device))


def dsa(
    q: Tensor,
    kv: Tensor,
    index_q: Tensor,
    index_k: Tensor,
    index_weights: Tensor,
    topk: int | None = None,
    *,
    sequence: ShardedSequence,
    ratio: int = 1,
    window: Window | None = None,
    indices: Tensor | None = None,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    value_dim: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    normalize: bool = False,
    reduction: Reduction = "mean",
    divisor: float | Tensor | None = None,
    return_kl: bool = False,
    keep_residual: bool | None = None,
    backend: str | None = None,
) -> DsaOutput:
    """This rank's shard of :func:`tercet.dsa`. ``kv`` travels while the picks are chosen.

    A reduced KL is this rank's term of a sum over the group.

    Args:
        index_q, index_weights: Sharded as ``q`` is.
        index_k: Sharded as ``kv`` is.
        divisor: By default the queries of all ranks that see a row of ``kv``. With micro-batches or
            data parallelism, pass the count of the whole batch.

    The other arguments are those of :func:`sparse_attention` and :func:`tercet.dsa`.
    """
    # The indexer's keys are needed first, so they are sent first.
    given = {"q": q, "index_k": index_k, "kv": kv, "k_rope": k_rope, "q_rope": q_rope}
    given |= {"index_q": index_q, "index_weights": index_weights, "indices": indices}
    check_tensor("dsa", "q", q)
    shards = _Shards("dsa", sequence, ratio, window, given)
    if reduction == "mean" and divisor is None:
        divisor = sequence.divisor(q.shape[:-3].numel(), ratio)
    options: dict[str, Any] = {"value_dim": value_dim, "scale": scale, "sinks": sinks, "topk": topk}
    options |= {"normalize": normalize, "reduction": reduction, "divisor": divisor}
    options |= {"return_kl": return_kl, "keep_residual": keep_residual, "backend": backend}
    dsa_op.dsa(**shards.without_tokens(), **options)

    extra_keys, gathered = shards.window_keys(), shards.start_gathers()
    ranges = sequence.ranges(ratio=ratio, device=q.device)
    if indices is None and topk is not None:
        indexer = index_q, gathered["index_k"](), index_weights
        given["indices"] = index_topk(*indexer, topk, ranges, backend=backend)
    tensors: dict[str, Any] = given | {name: wait() for name, wait in gathered.items()}
    return dsa_op.dsa(**tensors, ranges=ranges, extra_keys=extra_keys, **options)


class _Shards:
    """A call's tensors, checked to be this rank's shards."""

    def __init__(
        self,
        operator: str,
        sequence: ShardedSequence,
        ratio: int,
        window: Window | None,
        tensors: dict[str, Tensor | None],
    ) -> None:
        check_sequence(operator, sequence)
        check_positive(operator, ratio=ratio)
        self.sequence, self.window, self.tensors = sequence, window, tensors
        self.key_sequence = sequence.compressed(ratio)
        for name, x in tensors.items():
            if x is not None:
                owner = self.key_sequence if name in _KEYS else sequence
                check_shard(operator, name, x, _token_dim(name), owner)
        if window is None:
            return
        if not isinstance(window, Window):
            raise TypeError(f"{operator}: window must be a Window, got {type(window).__name__}")
        check_positive(operator, **{"window.size": window.size})
        check_shard(operator, "window.kv", window.kv, -2, sequence)
        if window.k_rope is not None:
            check_shard(operator, "window.k_rope", window.k_rope, -2, sequence)

    def without_tokens(self) -> dict[str, Any]:
        """The local operator's tensor arguments, cut to no rows."""

        def cut(name: str, x: Tensor | None) -> Any:
            return None if x is None else x.detach().narrow(_token_dim(name), 0, 0)

        w = self.window
        extra_keys = w and KeySet(cut("kv", w.kv), k_rope=cut("k_rope", w.k_rope))
        return {name: cut(name, x) for name, x in self.tensors.items()} | {"extra_keys": extra_keys}

    def start_gathers(self) -> dict[str, Callable[[], Tensor]]:
        """For each tensor of keys, the call that waits for those of all ranks."""
        return {
            name: self.key_sequence.start_unshard(autocast(x), -2).wait
            for name, x in self.tensors.items()
            if name in _KEYS and x is not None
        }

    def window_keys(self) -> KeySet | None:
        """The window's keys with their halos, and each query's range among them."""
        window, sequence = self.window, self.sequence
        if window is None:
            return None
        kv, rows = with_halos(autocast(window.kv), window.size - 1, sequence)
        k_rope = window.k_rope
        if k_rope is not None:
            k_rope, _ = with_halos(autocast(k_rope), window.size - 1, sequence)
        whole = sequence.ranges(window=window.size, device=kv.device)
        end = rows.to(torch.int32) + 1
        return KeySet(
            kv, None, KeyRanges(end - (whole.end - whole.start), end, window.size), k_rope
        )


def _token_dim(name: str) -> int:
    return -3 if name in _WITH_HEADS else -2
