"""The lightning indexer's scores and their exact top-k."""

from typing import Any, Literal, overload

import torch
from torch import Size, Tensor
from torch.utils.flop_counter import register_flop_formula

from tercet._backends import launch
from tercet.ops._common import (
    aligned,
    autocast,
    check_optional,
    check_tensor,
    register,
    register_gradient,
    unit_stride,
    widened,
)
from tercet.ops._distribute import distributable
from tercet.ops.key_ranges import KeyRanges, bounds_of

Order = Literal["index", "score"]


@overload
def index_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    topk: int,
    ranges: KeyRanges | None = None,
    *,
    q_scales: Tensor | None = None,
    k_scales: Tensor | None = None,
    block_table: Tensor | None = None,
    order: Order = "index",
    return_scores: Literal[False] = False,
    backend: str | None = None,
) -> Tensor: ...
@overload
def index_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    topk: int,
    ranges: KeyRanges | None = None,
    *,
    q_scales: Tensor | None = None,
    k_scales: Tensor | None = None,
    block_table: Tensor | None = None,
    order: Order = "index",
    return_scores: Literal[True],
    backend: str | None = None,
) -> tuple[Tensor, Tensor]: ...
@distributable
def index_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    topk: int,
    ranges: KeyRanges | None = None,
    *,
    q_scales: Tensor | None = None,
    k_scales: Tensor | None = None,
    block_table: Tensor | None = None,
    order: Order = "index",
    return_scores: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Picks each query's ``topk`` best visible keys by ``I[j] = sum_g w[g] relu(q[g] . k[j])``.

    The choice is exact for the fp32 scores. Ties go to the lower index, the two zeros tie, and NaN
    ranks above +inf. No result is differentiable: :func:`indexer_loss` trains the indexer.

    Args:
        q: ``[T, G, D]``, bf16, fp16, fp32 or ``float8_e4m3fn``. Batched input puts ``B`` before
            every shape.
        k: ``[N, D]``, in the type of ``q``.
        weights: ``[T, G]``, any sign, with any scale folded in.
        ranges: The visible keys. None shows every key to every query.
        q_scales, k_scales: For FP8 inputs, the positive ``[T, G]`` and ``[N]`` scales that
            :func:`quantize_fp8` gives. Leave ``q_scales`` out if they are folded into ``weights``.
            ``sm90`` keeps only 14 bits of each FP8 dot product.
        block_table: int32 ``[P]``, for paged keys. ``k`` is then ``[blocks, S, D]`` and
            ``k_scales`` ``[blocks, S]``, for the whole batch. Key ``j`` of ``N = P * S`` is
            ``k[block_table[j // S], j % S]``; ranges and picks count such keys. Entries whose keys
            no query sees may hold anything.
        order: ``"index"`` lists the picks by rising index, which suits attention's gather;
            ``"score"`` lists the best first.
        return_scores: Whether to return the picks' fp32 scores too.
        backend: Forces ``"sm90"``, ``"cuda"`` or ``"cpu"``.

    Returns:
        int32 ``[T, topk]`` keys. A query that sees fewer keys ends in -1, with score -inf.
    """
    check_tensor("index_topk", "q", q, (3, 4))
    check_tensor("index_topk", "k", k, (2, 3))
    check_tensor("index_topk", "weights", weights, (2, 3))
    if not 0 <= topk <= 2**30:
        raise ValueError(f"index_topk: topk must be from 0 to {2**30}, got {topk}")
    if order not in ("index", "score"):
        raise ValueError(f"index_topk: order must be 'index' or 'score', got {order!r}")
    check_optional("index_topk", "k_scales", k_scales)
    check_optional("index_topk", "block_table", block_table, (1, 2))
    if q.dtype != torch.float8_e4m3fn:
        q, k = autocast(q), autocast(k)
    weights = widened(weights) if q_scales is None else _fold_scales(q, weights, q_scales)
    inputs = q, k, weights, *bounds_of("index_topk", ranges), k_scales, block_table
    indices: Tensor
    indices, scores = _index_topk(*inputs, topk, order == "score", return_scores, backend)
    return (indices, scores) if return_scores else indices


def _fold_scales(q: Tensor, weights: Tensor, q_scales: Tensor) -> Tensor:
    check_tensor("index_topk", "q_scales", q_scales)
    if q.dtype != torch.float8_e4m3fn:
        raise ValueError(f"index_topk: q_scales must come with a float8_e4m3fn q, got {q.dtype}")
    if q_scales.dtype != torch.float32 or q_scales.shape != weights.shape:
        raise ValueError(
            f"index_topk: q_scales must be float32 {list(weights.shape)}, like weights, "
            f"got {str(q_scales.dtype).removeprefix('torch.')} {list(q_scales.shape)}"
        )
    return weights.detach() * q_scales


def _allocate(q: Tensor, *args: Any) -> tuple[Tensor, Tensor | None]:
    topk, _by_score, return_scores, _backend = args[-4:]
    indices = q.new_empty(*q.shape[:-2], topk, dtype=torch.int32)
    return indices, torch.empty_like(indices, dtype=torch.float32) if return_scores else None


@register(
    "index_topk",
    "(Tensor q, Tensor k, Tensor weights, Tensor? start, Tensor? end, Tensor? k_scales,"
    " Tensor? block_table, SymInt topk, bool by_score, bool return_scores, str? backend)"
    " -> (Tensor, Tensor?)",
    fake=_allocate,
)
def _index_topk(*args: Any) -> tuple[Any, ...]:
    q, k, *others, _topk, by_score, _return_scores, backend = args
    results = _allocate(*args)
    inputs = aligned(q), aligned(k), *map(unit_stride, others)
    launch("index_topk", backend, q.device, *inputs, by_score, *results)
    return results


register_gradient("index_topk", None)


@register_flop_formula(torch.ops.tercet.index_topk)
def _flops(q: Size, k: Size, *shapes: Any, **_: object) -> int:
    """Counts every key as visible: the mask lives on the device."""
    block_table: Size | None = shapes[4]
    return 2 * q.numel() * k[-2] * (1 if block_table is None else block_table[-1])
