"""The lightning indexer: scores, top-k and the KL loss."""

import torch
from torch import Tensor

from tercet.ops.attention_target import Teacher
from tercet.ops.index_topk import Order
from tercet.ops.indexer_loss import Reduction, check_reduction, dense_teacher, reduce_losses
from tercet.ops.key_ranges import KeyRanges
from tercet.reference._slots import ignore_padding, live_rows, over_queries, table, wide
from tercet.reference.attention import attention_target
from tercet.reference.dense import dense_losses, divergence


@torch.no_grad()
def index_scores(q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
    """Every query's score for every key, ``[T, N]``, before any mask."""
    q, k = wide(q), wide(k)
    scores = q.new_zeros(*q.shape[:-2], k.shape[-2])
    with torch.autocast(q.device.type, enabled=False):
        for head in range(q.shape[-2]):
            scores += weights[..., head, None] * (q[..., head, :] @ k.mT).relu()
    return scores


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
) -> Tensor | tuple[Tensor, Tensor]:
    """Defines :func:`tercet.index_topk`."""
    if q_scales is not None:
        weights = weights * q_scales
    if k_scales is not None:
        q, k = q.to(wide(weights).dtype), k.to(wide(weights).dtype) * k_scales[..., None]
    if block_table is not None:
        k = k[block_table.clamp(0, len(k) - 1)].flatten(-3, -2)
    keys = k.shape[-2]
    scores = torch.nn.functional.pad(index_scores(q, k, weights), (0, max(topk - keys, 0)))
    key = torch.arange(scores.shape[-1], device=q.device)
    visible = key < keys
    if ranges is not None:
        visible = visible & (ranges.start[..., None] <= key) & (key < ranges.end[..., None])
    visible = visible.expand(scores.shape)

    # Stable sorts keep ties in index order. The second moves hidden keys behind every visible one.
    ranking = scores.where(~scores.isnan(), torch.nan).argsort(dim=-1, descending=True, stable=True)
    hidden = (~visible).gather(-1, ranking).to(torch.uint8)
    ranking = ranking.gather(-1, hidden.argsort(dim=-1, stable=True))
    picks = ranking[..., :topk]
    if order == "index":
        picks = picks.gather(-1, picks.where(visible.gather(-1, picks), len(key)).argsort(dim=-1))

    live = visible.gather(-1, picks)
    indices = picks.where(live, -1).int()
    return (indices, scores.gather(-1, picks).where(live, -torch.inf)) if return_scores else indices


def indexer_loss(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    target: Teacher | Tensor,
    indices: Tensor | None = None,
    ranges: KeyRanges | None = None,
    *,
    normalize: bool = False,
    reduction: Reduction = "mean",
    divisor: float | Tensor | None = None,
) -> Tensor:
    """Defines :func:`tercet.indexer_loss`."""
    check_reduction(reduction, divisor)
    if indices is None:
        losses = dense_losses(q, k, weights, dense_teacher(target), ranges, normalize)
        return reduce_losses(losses, ranges, reduction, divisor)
    if isinstance(target, Teacher):
        target = attention_target(target, indices, ranges)
    keys = table(wide(k))

    def of_queries(q: Tensor, rows: Tensor, weights: Tensor, p: Tensor) -> tuple[Tensor]:
        q, weights, live = ignore_padding(q, rows), ignore_padding(weights, rows), rows >= 0
        scores = (weights[..., None] * (q @ keys[rows].mT).relu()).sum(dim=1)
        log_y = ignore_padding(scores.where(live, -torch.inf), rows).log_softmax(dim=-1)
        return (divergence(p.where(live, 0), log_y, normalize),)

    per_query = (tensor.to(keys.dtype).flatten(0, -2) for tensor in (weights, target.detach()))
    rows = live_rows(q, k, indices, ranges)
    (losses,) = over_queries(of_queries, wide(q).flatten(0, -3), rows, *per_query)
    return reduce_losses(losses.reshape(q.shape[:-2]), ranges, reduction, divisor)
