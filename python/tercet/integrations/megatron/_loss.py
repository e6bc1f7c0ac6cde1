"""The indexer's KL, summed over queries, when tensor parallelism has split attention's heads.

Every rank holds the whole indexer, and gets the whole loss and gradients, as in Megatron.
"""

import torch
from megatron.core import tensor_parallel
from torch import Tensor
from torch.distributed import ProcessGroup

import tercet
from tercet import KeyRanges, Teacher
from tercet.parallel import _transport

Indexer = tuple[Tensor, Tensor, Tensor]  # queries, keys and weights


def sparse_kl(
    indexer: Indexer, teacher: Teacher, picks: Tensor, ranges: KeyRanges, group: ProcessGroup
) -> Tensor:
    """Over the picks. The ranks add up their heads' targets."""
    target = tercet.attention_target(teacher, picks, ranges)
    if group.size() > 1:
        target = _transport.all_reduce(target, group).wait()
    return tercet.indexer_loss(*indexer, target, picks, ranges, normalize=True, reduction="sum")


def dense_kl(
    indexer: Indexer, q: Tensor, kv: Tensor, scale: float, ranges: KeyRanges, group: ProcessGroup
) -> Tensor:
    """Over all visible keys. That target is too large to send, so ranks trade heads for queries.

    Of ``P`` ranks each takes every ``P``-th query, which shares out a causal mask evenly.
    """
    split = group.size() > 1
    if split:
        mine = slice(group.rank(), None, group.size())
        index_q, index_k, weights = (
            tensor_parallel.copy_to_tensor_model_parallel_region(x, group) for x in indexer
        )
        indexer = index_q[:, mine], index_k, weights[:, mine]
        ranges = KeyRanges(ranges.start[..., mine], ranges.end[..., mine])
        q = _with_all_heads(q, group)
    lse = tercet.attention_statistics(q, kv, ranges, scale=scale).lse
    teacher = Teacher(q, kv, lse, scale=scale)
    kl = tercet.indexer_loss(*indexer, teacher, ranges=ranges, reduction="sum")
    if not split:
        return kl
    total: Tensor = tensor_parallel.reduce_from_tensor_model_parallel_region(kl, group)
    return total


def _with_all_heads(q: Tensor, group: ProcessGroup) -> Tensor:
    """From ``[b, s, h, d]`` to this rank's queries, ``[b, s / P, P h, d]``."""
    size = group.size()
    shares = [q.transpose(0, 1)[rank::size] for rank in range(size)]
    sent = [len(share) for share in shares]
    kept = sent[group.rank()]
    arrived = _transport.all_to_all(torch.cat(shares), sent, [kept] * size, group).wait()
    return arrived.view(size, kept, *arrived.shape[1:]).permute(2, 1, 0, 3, 4).flatten(2, 3)
