"""MindSpeed's indexer loss, for NVIDIA cards and CPUs. docs/migration.md lists the differences."""

from dataclasses import replace

import torch
from torch import Tensor

from tercet.compat.hyper_parallel._function import DFunction
from tercet.compat.hyper_parallel._layout import CAUSAL, FULL, Queries, actual_seq, check_mode
from tercet.compat.hyper_parallel._teacher import sparse_teacher
from tercet.ops._common import check_tensor
from tercet.ops.attention_target import Teacher
from tercet.ops.indexer_loss import indexer_loss
from tercet.ops.key_ranges import Counts, KeyRanges
from tercet.ops.sparse_attention import sparse_attention

__all__ = ["SparseLIGradKlLoss", "npu_sparse_lightning_indexer_grad_kl_loss"]

_OPERATOR = "npu_sparse_lightning_indexer_grad_kl_loss"
_MAX = 2**31 - 1
_LATENT_WIDTH = 512


def npu_sparse_lightning_indexer_grad_kl_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    topk_indices: Tensor,
    softmax_max: Tensor | None,
    softmax_sum: Tensor | None,
    scale_value: float = 1,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    actual_seq_qlen: Counts | None = None,
    actual_seq_klen: Counts | None = None,
    layout: str = "BSND",
    sparse_mode: int = CAUSAL,
    pre_tokens: int = _MAX,
    next_tokens: int = _MAX,
    cmp_ratio: int = 1,
) -> Tensor:
    """The KL loss of sequence-first tensors, averaged over all ``S1 * B`` queries.

    Gradients reach ``query_index``, ``key_index`` and ``weights``. See :func:`tercet.indexer_loss`.

    Args:
        query, key: ``[S1, B, N, D]``, and ``[S2, B, 1, D]`` or ``[S2, B, D]``. The RoPE pair is
            sequence-first too.
        query_index, key_index, weights: ``[S1, B, G, Di]``, ``[S2, B, 1, Di]`` and ``[S1, B, G]``.
        topk_indices: int32 ``[B, S1, K]``.
        softmax_max, softmax_sum: Attention's, ``[B, 1, S1, N]``. If both are None, each head's
            softmax is taken over the live slots alone.
        layout: Must be ``"BSND"``, in which the lengths have no effect.
        pre_tokens, next_tokens: Have no effect.
    """
    _check_layout(layout)
    check_tensor(_OPERATOR, "topk_indices", topk_indices)
    total = _summed_loss(
        _batch_first("query", query, 4),
        _batch_first("key", key, 4, head_is_optional=True),
        _batch_first("query_index", query_index, 4),
        _batch_first("key_index", key_index, 4),
        _batch_first("weights", weights, 3),
        topk_indices.unsqueeze(-2),
        softmax_max,
        softmax_sum,
        scale_value,
        None if query_rope is None else _batch_first("query_rope", query_rope, 4),
        None if key_rope is None else _batch_first("key_rope", key_rope, 4),
        sparse_mode=sparse_mode,
        cmp_ratio=cmp_ratio,
    )
    return total / max(query.shape[0] * query.shape[1], 1)


def _summed_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    topk_indices: Tensor,
    softmax_max: Tensor | None,
    softmax_sum: Tensor | None,
    scale_value: float = 1,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    actual_seq_qlen: Counts | None = None,
    actual_seq_klen: Counts | None = None,
    layout: str = "BSND",
    sparse_mode: int = CAUSAL,
    pre_tokens: int = _MAX,
    next_tokens: int = _MAX,
    cmp_ratio: int = 1,
) -> Tensor:
    _check_layout(layout)
    check_mode(_OPERATOR, "sparse_mode", sparse_mode, (FULL, CAUSAL))
    if (softmax_max is None) != (softmax_sum is None):
        raise ValueError(
            f"{_OPERATOR}: softmax_max and softmax_sum must come together, "
            f"got only {'softmax_sum' if softmax_max is None else 'softmax_max'}"
        )
    bounds = actual_seq("actual_seq_qlen", actual_seq_qlen)
    queries = Queries.of(_OPERATOR, layout, query_index, bounds, name="query_index")
    k = queries.without_head("key_index", key_index)
    key_bounds = actual_seq("actual_seq_klen", actual_seq_klen)
    mask = queries.mask(k.shape[-2], key_bounds, mode=sparse_mode, ratio=cmp_ratio)
    indices = mask.native_indices("topk_indices", topk_indices)
    teacher = sparse_teacher(queries, query, key, query_rope, key_rope, k.new_empty(0), scale_value)
    if softmax_max is None or softmax_sum is None:
        lse = _lse_over_slots(teacher, indices, mask.ranges)
    else:
        lse = queries.lse(softmax_max, softmax_sum)
    inputs = query_index, k, weights, replace(teacher, lse=lse), indices, mask.ranges
    return indexer_loss(*inputs, reduction="sum")


class SparseLIGradKlLoss(DFunction, function=_summed_loss):
    """``apply`` takes the arguments of :func:`npu_sparse_lightning_indexer_grad_kl_loss`.

    Its tensors are batch-first, with ``key`` ``[B, S2, 1, D]`` and indices ``[B, S1, 1, K]``, and
    it returns the undivided sum.
    """


def _check_layout(layout: str) -> None:
    if layout != "BSND":
        raise ValueError(f"{_OPERATOR}: layout must be 'BSND', got {layout!r}")


def _batch_first(name: str, tensor: Tensor, rank: int, *, head_is_optional: bool = False) -> Tensor:
    check_tensor(_OPERATOR, name, tensor)
    if head_is_optional and tensor.dim() == rank - 1:
        tensor = tensor.unsqueeze(-2)
    if tensor.dim() != rank:
        raise ValueError(
            f"{_OPERATOR}: {name} must have {rank} dimensions, sequence first, "
            f"got {list(tensor.shape)}"
        )
    return tensor.transpose(0, 1)


@torch.no_grad()
def _lse_over_slots(teacher: Teacher, indices: Tensor, ranges: KeyRanges) -> Tensor:
    """The output is dropped, so joined rows may split where the ``sm90`` kernel needs them to."""
    width = teacher.q.shape[-1]
    _, lse = sparse_attention(
        teacher.q,
        teacher.kv,
        indices,
        ranges,
        q_rope=teacher.q_rope,
        k_rope=teacher.k_rope,
        value_dim=min(width, _LATENT_WIDTH) if teacher.q_rope is None else width,
        scale=teacher.scale,
    )
    return lse
