"""DeepSeek Sparse Attention's whole step."""

from typing import Any

from torch import Tensor

from tercet.ops.attention_target import Teacher
from tercet.ops.dsa import DsaOutput
from tercet.ops.indexer_loss import Reduction
from tercet.ops.key_ranges import KeyRanges
from tercet.ops.sparse_attention import KeySet
from tercet.reference.attention import sparse_attention
from tercet.reference.indexer import index_topk, indexer_loss


def dsa(
    q: Tensor,
    kv: Tensor,
    index_q: Tensor,
    index_k: Tensor,
    index_weights: Tensor,
    topk: int | None = None,
    ranges: KeyRanges | None = None,
    *,
    indices: Tensor | None = None,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    value_dim: int | None = None,
    scale: float | None = None,
    extra_keys: KeySet | None = None,
    sinks: Tensor | None = None,
    normalize: bool = False,
    reduction: Reduction = "mean",
    divisor: float | Tensor | None = None,
    return_kl: bool = False,
) -> DsaOutput:
    """Defines :func:`tercet.dsa`."""
    indexer = index_q, index_k, index_weights
    if indices is None:
        if topk is None:
            raise ValueError("dsa: topk or indices must be given, got neither")
        indices, _ = index_topk(*indexer, topk, ranges, return_scores=True)
    shared: dict[str, Any] = {"q_rope": q_rope, "k_rope": k_rope, "scale": scale}
    out, lse = sparse_attention(
        q, kv, indices, ranges, value_dim=value_dim, extra_keys=extra_keys, sinks=sinks, **shared
    )
    options: dict[str, Any] = {"normalize": normalize, "reduction": reduction, "divisor": divisor}
    kl = indexer_loss(*indexer, Teacher(q, kv, lse, **shared), indices, ranges, **options)
    return DsaOutput(out, lse, indices, kl - kl.detach(), kl.detach() if return_kl else None)
