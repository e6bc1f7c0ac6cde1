"""hyper-parallel's dense warm-up of the lightning indexer."""

from torch import Tensor

from tercet.compat.hyper_parallel._function import DFunction
from tercet.compat.hyper_parallel._layout import CAUSAL, MAX, Queries, actual_seq, check_mode
from tercet.ops import dense_loss
from tercet.ops._common import check_tensor
from tercet.ops._distribute import distributable
from tercet.ops.attention_target import Teacher
from tercet.ops.key_ranges import Counts, KeyRanges
from tercet.ops.statistics import index_statistics


@distributable
def npu_dense_lightning_indexer_softmax_lse(
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    actual_seq_qlen: Counts | None = None,
    actual_seq_klen: Counts | None = None,
    layout: str = "BSND",
    sparse_mode: int = CAUSAL,
    pre_tokens: int = MAX,
    next_tokens: int = MAX,
) -> tuple[Tensor, Tensor]:
    """:func:`tercet.index_statistics` under a causal mask.

    Args:
        query_index, key_index, weights: ``[Q, G, Di]``, ``[P, 1, Di]`` and ``[Q, G]``, where ``Q``
            and ``P`` are ``B, S`` in layout ``"BSND"`` and ``T`` in ``"TND"``.
        actual_seq_qlen, actual_seq_klen: In TND, where each document ends.
        sparse_mode: Must be 3, in which the last query sees the last key.
        pre_tokens, next_tokens: Have no effect.

    Returns:
        The largest score and the sum of ``exp(score - largest)``, fp32 ``[B, 1, S1]`` or
        ``[1, T1]``, without a gradient. A query that sees no key gets 0 and 0.
    """
    operator = "npu_dense_lightning_indexer_softmax_lse"
    lengths = actual_seq_qlen, actual_seq_klen
    _, k, ranges = _causal(operator, query_index, key_index, *lengths, layout, sparse_mode)
    top, total = index_statistics(query_index, k, weights, ranges)
    return top.unsqueeze(-2), total.unsqueeze(-2)


@distributable
def npu_dense_lightning_indexer_grad_kl_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    softmax_max_index: Tensor,
    softmax_sum_index: Tensor,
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
    """The dense :func:`tercet.indexer_loss` under a causal mask, summed, with its gradients.

    Unlike in hyper-parallel, only the loss is differentiable, and its upstream gradient multiplies
    the three gradients. Unlike in CANN, nothing is clipped inside the logarithms, and a teacher's
    row whose mass is not 1 counts by that mass.

    Args:
        query, key: Attention's, ``[Q, N, D]`` and ``[P, N2, D]``, where ``N2`` divides ``N``.
        softmax_max, softmax_sum: Attention's, fp32 ``[B, N2, S1, N / N2]`` or ``[N2, T1, N / N2]``.
        softmax_max_index, softmax_sum_index: From :func:`npu_dense_lightning_indexer_softmax_lse`,
            which describes the other arguments.
        query_rope, key_rope: Both or neither, ``[Q, N, Dr]`` and ``[P, N2, Dr]``.

    Returns:
        The gradients of ``query_index``, ``key_index`` and ``weights``, and the loss, fp32 ``[1]``.
    """
    operator = "npu_dense_lightning_indexer_grad_kl_loss"
    lengths = actual_seq_qlen, actual_seq_klen
    queries, k, ranges = _causal(operator, query_index, key_index, *lengths, layout, sparse_mode)
    if (query_rope is None) != (key_rope is None):
        raise ValueError(f"{operator}: query_rope and key_rope must come together, got only one")
    lse = queries.lse(softmax_max, softmax_sum)
    teacher = Teacher(query, key, lse, q_rope=query_rope, k_rope=key_rope, scale=float(scale_value))
    top = _index_statistic(queries, "softmax_max_index", softmax_max_index)
    total = _index_statistic(queries, "softmax_sum_index", softmax_sum_index)
    loss, d_q, d_k, d_weights = dense_loss.sum_with_gradients(
        *dense_loss.arguments(query_index, k, weights, teacher, ranges, index_lse=top + total.log())
    )
    return (  # copies, so that the caller may scale any of them in place
        d_q.to(query_index.dtype, copy=True),
        d_k.unsqueeze(-2).to(key_index.dtype, copy=True),
        d_weights.to(weights.dtype, copy=True),
        loss.reshape(1).clone(),
    )


class NpuDenseLightningIndexerSoftmaxLseDFunction(
    DFunction, function=npu_dense_lightning_indexer_softmax_lse
):
    """:func:`npu_dense_lightning_indexer_softmax_lse` as a class."""

    _op_name = "npu_dense_lightning_indexer_softmax_lse"


class NpuDenseLightningIndexerGradKlLossDFunction(
    DFunction, function=npu_dense_lightning_indexer_grad_kl_loss
):
    """:func:`npu_dense_lightning_indexer_grad_kl_loss` as a class."""

    _op_name = "npu_dense_lightning_indexer_grad_kl_loss"


def _causal(
    operator: str,
    query_index: Tensor,
    key_index: Tensor,
    actual_seq_qlen: Counts | None,
    actual_seq_klen: Counts | None,
    layout: str,
    sparse_mode: int,
) -> tuple[Queries, Tensor, KeyRanges]:
    """The queries' layout, the indexer's native keys, and the mask."""
    check_mode(operator, "sparse_mode", sparse_mode, (CAUSAL,))
    check_tensor(operator, "query_index", query_index)
    queries = Queries.of(
        operator, layout, query_index, actual_seq("actual_seq_qlen", actual_seq_qlen)
    )
    k = queries.without_head("key_index", key_index)
    mask = queries.mask(k.shape[-2], actual_seq("actual_seq_klen", actual_seq_klen))
    return queries, k, mask.ranges


def _index_statistic(queries: Queries, name: str, tensor: Tensor) -> Tensor:
    check_tensor(queries.operator, name, tensor)
    wanted = [*queries.shape[:-1], 1, queries.shape[-1]]
    if list(tensor.shape) != wanted:
        raise ValueError(f"{queries.operator}: {name} must be {wanted}, got {list(tensor.shape)}")
    return tensor.squeeze(-2)
