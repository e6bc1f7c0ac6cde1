"""The hooks that Megatron's ``dsa_kernels`` looks up. None declines, since that would be silent.

Megatron's tensors are ``[s, b, ...]`` and Tercet's ``[b, s, ...]``; the kernels take either's
strides. Under context parallelism the keys arrive gathered, and the mask as a range for each query.
"""

from typing import Any

import torch
from torch import Tensor

import tercet
from tercet import KeyRanges, Teacher
from tercet.integrations.megatron._loss import Indexer, dense_kl, sparse_kl


def run_fused_dsa_attention(
    *,
    config: Any,
    query: Tensor,
    key: Tensor,
    up_v_weight: Tensor,
    q_indexer: Tensor,
    k_indexer: Tensor,
    indexer_weights: Tensor,
    indexer_topk: int,
    softmax_scale: float,
    loss_coeff: float,
    sparse_loss: bool,
    calculate_per_token_loss: bool,
    varlen_starts: Tensor,
    varlen_ends: Tensor,
    query_valid_rows: Tensor | None,
    use_relu: bool,
    pg_collection: Any,
    **_: object,
) -> tuple[Tensor, Tensor | None]:
    """A layer that has an indexer. It leaves its picks on ``config``, which is this call's own."""
    q, kv = _batch_first(query, key)
    indexer = _indexer(q_indexer, k_indexer, indexer_weights, use_relu)
    # Under context parallelism, the positions of padding may lie beyond the keys.
    num_keys = kv.shape[1]
    ranges = KeyRanges(varlen_starts.int(), varlen_ends.clamp(max=num_keys).int())

    picks = config.tercet_picks = tercet.index_topk(*indexer, min(indexer_topk, num_keys), ranges)
    latent, lse = tercet.sparse_attention(
        q, kv, picks, ranges, value_dim=config.kv_lora_rank, scale=softmax_scale
    )
    output = torch.einsum("bshc,hdc->sbhd", latent, up_v_weight).contiguous().flatten(2)
    if not loss_coeff:
        return output, None

    rows: Tensor | int = q.shape[:2].numel()
    if query_valid_rows is not None:
        start = ranges.start.expand(query_valid_rows.shape)
        ranges = KeyRanges(start, ranges.end.where(query_valid_rows, start))
        rows = query_valid_rows.sum().clamp(min=1)
    if sparse_loss:
        teacher = Teacher(q, kv, lse, scale=softmax_scale)
        kl = sparse_kl(indexer, teacher, picks, ranges, pg_collection.tp)
    else:
        kl = dense_kl(indexer, q.detach(), kv.detach(), softmax_scale, ranges, pg_collection.tp)
    return output, loss_coeff * (kl if calculate_per_token_loss else kl / rows)


def run_fused_absorbed_sparse_attention(
    query: Tensor, key: Tensor, picks: Tensor, scale: float, value_dim: int, _lengths: None
) -> Tensor:
    """A layer that takes another's picks, whose dead slots hold -1."""
    q, kv = _batch_first(query, key)
    latent, _ = tercet.sparse_attention(q, kv, picks, value_dim=value_dim, scale=scale)
    return latent.transpose(0, 1)


def _batch_first(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    return query.transpose(0, 1), key.squeeze(2).transpose(0, 1)


def _indexer(q: Tensor, k: Tensor, weights: Tensor, use_relu: bool) -> Indexer:
    if not use_relu:  # x = relu(x) - relu(-x)
        q, weights = torch.cat([q, -q], dim=2), torch.cat([weights, -weights], dim=2)
    return q.transpose(0, 1), k.transpose(0, 1), weights.transpose(0, 1)
