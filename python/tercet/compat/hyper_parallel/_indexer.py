"""hyper-parallel's lightning indexer and its sparse losses. docs/migration.md lists differences.

``Q`` stands for ``B, S1`` in layout BSND and ``T1`` in TND, and ``P`` for ``B, S2`` or ``T2``.
Indices count from the first key of the query's document.
"""

import torch
from torch import Tensor

from tercet.compat.hyper_parallel._function import DFunction
from tercet.compat.hyper_parallel._layout import (
    CAUSAL,
    FULL,
    MAX,
    Bounds,
    Mask,
    Queries,
    actual_seq,
    check_backend,
    check_mode,
    cu_seq_lens,
    flattened,
)
from tercet.compat.hyper_parallel._teacher import sparse_teacher
from tercet.ops._common import check_tensor
from tercet.ops._distribute import distributable
from tercet.ops._indexer_gradients import indexer_gradients
from tercet.ops.attention_target import attention_target
from tercet.ops.index_topk import index_topk
from tercet.ops.indexer_loss import indexer_loss
from tercet.ops.key_ranges import Counts


@distributable
def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    sparse_count: int,
    cu_seq_lens_q: Counts | None = None,
    cu_seq_lens_k: Counts | None = None,
    cmp_residual_k: Counts | None = None,
    block_table: Tensor | None = None,
    layout: str = "BSND",
    sparse_mode: int = FULL,
    cmp_ratio: int = 1,
    return_value: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each query's ``sparse_count`` best visible keys, best first. See :func:`tercet.index_topk`.

    Args:
        query, key, weights: ``[Q, G, D]``, ``[P, 1, D]`` and ``[Q, G]``.
        block_table: int32 ``[B, pages]``. ``key`` is then ``[blocks, block_size, 1, D]``, and
            ``cu_seq_lens_k`` gives the documents' key counts in either layout.
        sparse_mode: 0 shows all of a document's keys, and 3 is causal.

    Returns:
        int32 indices and fp32 scores ``[Q, 1, K]``, padded with -1 and -inf. The scores are empty
        without ``return_value``.
    """
    operator = "npu_lightning_indexer"
    check_mode(operator, "sparse_mode", sparse_mode, (FULL, CAUSAL))
    queries = Queries.of(operator, layout, query, cu_seq_lens("cu_seq_lens_q", cu_seq_lens_q))
    bounds, lengths = cu_seq_lens("cu_seq_lens_k", cu_seq_lens_k), None
    if block_table is None:
        k = queries.without_head("key", key)
        num_keys = k.shape[-2]
    else:
        k, lengths = _pool(queries, key, block_table), queries.key_offsets(bounds).diff()
        num_keys = block_table.shape[1] * k.shape[1]
        if queries.packed:  # every document's pages, one after another
            rows = torch.arange(queries.documents + 1, dtype=torch.int32, device=queries.device)
            bounds, block_table = Bounds(bounds.name, rows * num_keys, True), block_table.flatten()
    residual = queries.per_document("cmp_residual_k", cmp_residual_k)
    mask = queries.mask(
        num_keys, bounds, mode=sparse_mode, seqused=lengths, ratio=cmp_ratio, residual=residual
    )
    inputs = query, k, weights, sparse_count, mask.ranges
    if not return_value:
        picks = index_topk(*inputs, block_table=block_table, order="score")
        return mask.document_indices(picks), picks.new_empty(0, dtype=torch.float32)
    picks, scores = index_topk(*inputs, block_table=block_table, order="score", return_scores=True)
    return mask.document_indices(picks), scores.unsqueeze(-2)


def _pool(queries: Queries, key: Tensor, block_table: Tensor) -> Tensor:
    operator = queries.operator
    check_tensor(operator, "key", key)
    check_tensor(operator, "block_table", block_table)
    if key.dim() != 4 or key.shape[2] != 1:
        raise ValueError(
            f"{operator}: key must be [blocks, block_size, 1, D] with a block_table, "
            f"got {list(key.shape)}"
        )
    if block_table.dim() != 2 or block_table.shape[0] != queries.documents:
        raise ValueError(
            f"{operator}: block_table must be [{queries.documents}, pages], "
            f"got {list(block_table.shape)}"
        )
    return key.squeeze(2)


@distributable
def dsa_indexer(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    actual_seq_qlen: Counts,
    actual_seq_kvlen: Counts,
    sparse_count: int,
    *,
    backend: str = "cann",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Causal top-k over BSND inputs, whose lengths count through all ``B * S`` rows.

    Returns:
        The indices ``[B * S1, 1, K]``, best first, and the three inputs flattened to TND.
    """
    operator = "dsa_indexer"
    check_backend(operator, backend)
    query = flattened(operator, "index_query", index_query)
    key = flattened(operator, "index_key", index_key)
    weights = flattened(operator, "merge_weight", merge_weight, rank=3)
    queries = Queries.of(operator, "TND", query, actual_seq("actual_seq_qlen", actual_seq_qlen))
    k = queries.without_head("index_key", key)
    mask = queries.mask(k.shape[0], actual_seq("actual_seq_kvlen", actual_seq_kvlen))
    picks = index_topk(query, k, weights, sparse_count, mask.ranges, order="score")
    return mask.document_indices(picks), query, key, weights


@distributable
def dsa_kl_loss(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    query: Tensor,
    key: Tensor,
    topk_indices: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    actual_seq_qlen: Counts,
    actual_seq_kvlen: Counts,
    scale: float,
    loss_coeff: float,
    *,
    backend: str = "cann",
) -> Tensor:
    """The causal KL loss over TND inputs, summed and multiplied by ``loss_coeff / T1``.

    The first three arguments come from :func:`dsa_indexer` and get gradients. The statistics are
    ``[1, T1, N]``, from ``dsa_sparse_attention``. See :func:`tercet.indexer_loss`.
    """
    operator = "dsa_kl_loss"
    check_backend(operator, backend)
    bounds = actual_seq("actual_seq_qlen", actual_seq_qlen)
    queries = Queries.of(operator, "TND", index_query, bounds, name="index_query")
    k = queries.without_head("index_key", index_key)
    mask = queries.mask(k.shape[0], actual_seq("actual_seq_kvlen", actual_seq_kvlen))
    indices = mask.native_indices("topk_indices", topk_indices)
    lse = queries.lse(softmax_max, softmax_sum)
    teacher = sparse_teacher(queries, query, key, query_rope, key_rope, lse, scale)
    inputs = index_query, k, merge_weight, teacher, indices, mask.ranges
    return indexer_loss(*inputs, reduction="sum") * (loss_coeff / max(queries.shape[0], 1))


@distributable
def npu_sparse_lightning_indexer_grad_kl_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    sparse_indices: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    scale_value: float,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    actual_seq_qlen: Counts | None = None,
    actual_seq_klen: Counts | None = None,
    layout: str = "BSND",
    sparse_mode: int = CAUSAL,
    pre_tokens: int = MAX,
    next_tokens: int = MAX,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The KL loss against the attention of ``query`` and ``key``, with its gradients.

    Args:
        query, key: ``[Q, N, D]`` and ``[P, 1, D]``; the RoPE pair is shaped likewise.
        softmax_max, softmax_sum: Attention's, ``[B, 1, S1, N]`` or ``[1, T1, N]``.
        pre_tokens, next_tokens: Have no effect.

    Returns:
        ``(d_query_index, d_key_index, d_weights, loss)``. The loss is the fp32 sum, ``[1]``. Only
        it is differentiable, and its upstream gradient multiplies the three gradients.
    """
    operator = "npu_sparse_lightning_indexer_grad_kl_loss"
    check_mode(operator, "sparse_mode", sparse_mode, (FULL, CAUSAL))
    bounds = actual_seq("actual_seq_qlen", actual_seq_qlen)
    queries = Queries.of(operator, layout, query_index, bounds, name="query_index")
    k = queries.without_head("key_index", key_index)
    key_bounds = actual_seq("actual_seq_klen", actual_seq_klen)
    mask = queries.mask(k.shape[-2], key_bounds, mode=sparse_mode)
    indices = mask.native_indices("sparse_indices", sparse_indices)
    lse = queries.lse(softmax_max, softmax_sum)
    teacher = sparse_teacher(queries, query, key, query_rope, key_rope, lse, scale_value)
    target = attention_target(teacher, indices, mask.ranges)
    return _gradients(query_index, k, weights, target, indices, mask, softmax=False)


@distributable
def npu_sparse_lightning_indexer_kl_loss_grad(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    sparse_indices: Tensor,
    attn_softmax_l1_norm: Tensor,
    cu_seq_lens_q: Counts | None = None,
    cu_seq_lens_k: Counts | None = None,
    seqused_q: Counts | None = None,
    seqused_k: Counts | None = None,
    cmp_residual_k: Counts | None = None,
    layout: str = "BSND",
    mask_mode: int = CAUSAL,
    cmp_ratio: int = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the summed KL loss against a given target, which is not renormalised.

    A backward pass through any result gives ``query``, ``key`` and ``weights`` these gradients,
    whatever the upstream gradient is. :func:`tercet.indexer_loss` is the differentiable form.

    Args:
        query, key, weights: The indexer's.
        attn_softmax_l1_norm: The target, shaped like ``sparse_indices`` and ignored in dead slots.

    Returns:
        ``(d_query, d_key, d_weights, softmax_out)``. The last is the indexer's softmax over the
        live slots, fp32 ``[Q, 1, K]``.
    """
    operator = "npu_sparse_lightning_indexer_kl_loss_grad"
    check_mode(operator, "mask_mode", mask_mode, (FULL, CAUSAL))
    bounds = cu_seq_lens("cu_seq_lens_q", cu_seq_lens_q)
    queries = Queries.of(operator, layout, query, bounds, seqused_q)
    k = queries.without_head("key", key)
    mask = queries.mask(
        k.shape[-2],
        cu_seq_lens("cu_seq_lens_k", cu_seq_lens_k),
        mode=mask_mode,
        seqused=queries.per_document("seqused_k", seqused_k),
        ratio=cmp_ratio,
        residual=queries.per_document("cmp_residual_k", cmp_residual_k),
    )
    indices = mask.native_indices("sparse_indices", sparse_indices)
    target = queries.without_head("attn_softmax_l1_norm", attn_softmax_l1_norm)
    return _gradients(query, k, weights, target, indices, mask, softmax=True)


def _gradients(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    target: Tensor,
    indices: Tensor,
    mask: Mask,
    *,
    softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    check_tensor(mask.queries.operator, "weights", weights)
    inputs = q, k, weights, target, indices, mask.ranges
    d_q, d_k, d_weights, last = indexer_gradients(*inputs, softmax=softmax)
    return d_q, d_k.unsqueeze(-2), d_weights, last.unsqueeze(-2) if softmax else last


class NpuLightningIndexerDFunction(DFunction, function=npu_lightning_indexer):
    """``apply`` is :func:`npu_lightning_indexer`."""

    _op_name = "npu_lightning_indexer"


class NpuSparseLightningIndexerGradKlLossDFunction(
    DFunction, function=npu_sparse_lightning_indexer_grad_kl_loss
):
    """``apply`` is :func:`npu_sparse_lightning_indexer_grad_kl_loss`."""

    _op_name = "npu_sparse_lightning_indexer_grad_kl_loss"


class NpuSparseLightningIndexerKlLossGradDFunction(
    DFunction, function=npu_sparse_lightning_indexer_kl_loss_grad
):
    """``apply`` is :func:`npu_sparse_lightning_indexer_kl_loss_grad`."""

    _op_name = "npu_sparse_lightning_indexer_kl_loss_grad"
