"""Attention over an indexer's picks, which trains the indexer when asked to."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tercet.integrations.transformers._training import Losses
from tercet.ops.attention_target import Teacher
from tercet.ops.dsa import dsa
from tercet.ops.index_topk import index_topk
from tercet.ops.indexer_loss import indexer_loss
from tercet.ops.key_ranges import KeyRanges
from tercet.ops.sparse_attention import sparse_attention

# Sinks and windows take part of attention's mass, so the teacher is divided by what is left.
KL: dict[str, Any] = {"normalize": True, "reduction": "sum"}


class Index(NamedTuple):
    """An indexer's inputs to :func:`tercet.index_topk`."""

    q: Tensor
    k: Tensor
    weights: Tensor

    @staticmethod
    def scaled(q: Tensor, k: Tensor, weights_proj: Any, x: Tensor) -> "Index":
        """Every model scales its scores by the root of the heads and of their width."""
        kept_wide = weights_proj.weight.dtype == torch.float32
        weights = weights_proj(x.float() if kept_wide else x).float()
        return Index(q, k.to(q.dtype), weights * (q.shape[-2] * q.shape[-1]) ** -0.5)

    def pick(self, topk: int, ranges: KeyRanges) -> Tensor:
        return index_topk(self.q, self.k, self.weights, min(topk, self.k.shape[1]), ranges)


def teacher(q: Tensor, kv: Tensor, lse: Tensor, options: dict[str, Any]) -> Teacher:
    """The attention that ran with these keyword arguments."""
    shared = {name: options.get(name) for name in ("q_rope", "k_rope", "scale")}
    return Teacher(q, kv, lse, **shared)


def attend_to_picks(
    q: Tensor,
    kv: Tensor,
    index: Index,
    topk: int,
    ranges: KeyRanges,
    losses: Losses | None,
    layer: int,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """The output and the picks. ``options`` are those of :func:`tercet.sparse_attention`."""
    picks = index.pick(topk, ranges)
    if losses is None:
        return sparse_attention(q, kv, picks, ranges, **options)[0], picks
    step = dsa(q, kv, index.q, index.k, index.weights, None, ranges, indices=picks, **options, **KL)

    def value() -> Tensor:
        return indexer_loss(*index, teacher(q, kv, step.lse, options), picks, ranges, **KL)

    return losses.attach(layer, step.out, step.kl_term, value), picks
