"""The dense warm-up: softmax statistics, and the KL loss over every visible key."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tercet.ops.attention_target import Teacher
from tercet.ops.key_ranges import KeyRanges
from tercet.ops.sparse_attention import default_scale
from tercet.ops.statistics import SoftmaxStatistics
from tercet.reference._slots import wide


@torch.no_grad()
def attention_statistics(
    q: Tensor,
    k: Tensor,
    ranges: KeyRanges | None = None,
    *,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    scale: float | None = None,
) -> SoftmaxStatistics:
    """Defines :func:`tercet.attention_statistics`."""
    heads = [_statistics(s, _visible(s, ranges)) for s in _logits(q, q_rope, k, k_rope, scale)]
    return SoftmaxStatistics(*(torch.stack(parts, dim=-1) for parts in zip(*heads, strict=True)))


@torch.no_grad()
def index_statistics(
    q: Tensor, k: Tensor, weights: Tensor, ranges: KeyRanges | None = None
) -> SoftmaxStatistics:
    """Defines :func:`tercet.index_statistics`."""
    scores = _scores(q, k, weights)
    return _statistics(scores, _visible(scores, ranges))


def dense_losses(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    teacher: Teacher,
    ranges: KeyRanges | None,
    normalize: bool,
) -> Tensor:
    """Each query's loss in :func:`tercet.indexer_loss` without indices."""
    with torch.no_grad():
        p = wide(q.new_zeros(*q.shape[:-2], k.shape[-2]))
        logits = _logits(teacher.q, teacher.q_rope, teacher.kv, teacher.k_rope, teacher.scale)
        for s, lse in zip(logits, teacher.lse.unbind(-1), strict=True):
            p += (s - lse[..., None]).exp() / teacher.q.shape[-2]
    visible = _visible(p, ranges)

    # Padding, and keys that nobody sees, may hold NaN.
    live = visible.any(dim=-1, keepdim=True)
    q, weights = q.where(live[..., None], 0), weights.where(live, 0)
    scores = _scores(q, k.where(visible.any(dim=-2)[..., None], 0), weights)
    log_y = scores.where(visible | ~live, -torch.inf).log_softmax(dim=-1)
    return divergence(p.where(visible, 0), log_y, normalize).where(live[..., 0], 0)


def divergence(p: Tensor, log_y: Tensor, normalize: bool) -> Tensor:
    """``sum(p * (log(p / Z) - log_y))`` over the last axis, where ``0 log 0`` is 0."""
    mass = p.sum(dim=-1, keepdim=True)
    share = p / mass.where(mass != 0, 1)
    if normalize:
        p = share
    return (torch.xlogy(p, share) - p * log_y.where(p != 0, 0)).sum(dim=-1)


def _product(q: Tensor, k: Tensor) -> Tensor:
    with torch.autocast(q.device.type, enabled=False):
        return wide(q) @ wide(k).mT


def _logits(
    q: Tensor, q_rope: Tensor | None, k: Tensor, k_rope: Tensor | None, scale: float | None
) -> Iterator[Tensor]:
    """One head's ``[T, N]`` at a time."""
    heads = q.shape[-2]

    def part(q: Tensor, k: Tensor, head: int) -> Tensor:
        own = k[..., head * k.shape[-2] // heads, :] if k.dim() == q.dim() else k
        return _product(q[..., head, :], own)

    for head in range(heads):
        rope = 0 if q_rope is None or k_rope is None else part(q_rope, k_rope, head)
        yield default_scale(scale, q, q_rope) * (part(q, k, head) + rope)


def _scores(q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
    """``[T, N]``. Autograd keeps no such matrix for each head."""

    def of_head(q: Tensor, k: Tensor, weight: Tensor) -> Tensor:
        return weight[..., None] * _product(q, k).relu()

    k = wide(k)
    scores = k.new_zeros(*q.shape[:-2], k.shape[-2])
    for head, weight in zip(q.unbind(-2), weights.unbind(-1), strict=True):
        scores = scores + checkpoint(of_head, head, k, weight, use_reentrant=False)
    return scores


def _visible(logits: Tensor, ranges: KeyRanges | None) -> Tensor:
    if ranges is None:
        return torch.ones_like(logits, dtype=torch.bool)
    key = torch.arange(logits.shape[-1], device=logits.device)
    return ((ranges.start[..., None] <= key) & (key < ranges.end[..., None])).expand(logits.shape)


def _statistics(logits: Tensor, visible: Tensor) -> SoftmaxStatistics:
    logits = torch.nn.functional.pad(logits.where(visible, -torch.inf), (0, 1), value=-torch.inf)
    top = logits.amax(dim=-1).where(visible.any(dim=-1), 0)
    return SoftmaxStatistics(top, (logits - top[..., None]).exp().sum(dim=-1))
