"""Sparse MLA attention and the target that it gives the indexer."""

import torch
from torch import Tensor

from tercet.ops.attention_target import Teacher
from tercet.ops.key_ranges import KeyRanges
from tercet.ops.sparse_attention import KeySet, default_scale
from tercet.reference._slots import ignore_padding, live_rows, over_queries, table, with_rope


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor | None = None,
    ranges: KeyRanges | None = None,
    *,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    value_dim: int | None = None,
    scale: float | None = None,
    extra_keys: KeySet | None = None,
    sinks: Tensor | None = None,
    return_max: bool = False,
) -> tuple[Tensor, ...]:
    """Defines :func:`tercet.sparse_attention`."""
    scale = default_scale(scale, q, q_rope)
    value_dim = value_dim or kv.shape[-1]
    keys = table(with_rope(kv, k_rope))
    rows = live_rows(q, kv, indices, ranges)
    if extra := extra_keys:
        extra_rows = live_rows(q, extra.kv, extra.indices, extra.ranges)
        rows = torch.cat([rows, extra_rows.where(extra_rows < 0, extra_rows + len(keys))], dim=-1)
        keys = torch.cat([keys, table(with_rope(extra.kv, extra.k_rope))])
    sink = keys.new_full(q.shape[-2:-1], -torch.inf) if sinks is None else sinks.to(keys.dtype)

    def attend(q: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        k = keys[rows]
        logits = scale * ignore_padding(q, rows) @ k.mT
        logits = logits.masked_fill(rows[:, None, :] < 0, -torch.inf)
        top = torch.nn.functional.pad(logits.detach(), (0, 1), value=-torch.inf).amax(dim=-1)
        logits = torch.cat([logits, sink[:, None].expand(len(q), -1, 1)], dim=-1)
        p = ignore_padding(logits, rows).softmax(dim=-1)[..., :-1]
        return ignore_padding(p @ k[..., :value_dim], rows), logits.detach().logsumexp(dim=-1), top

    out, lse, top = over_queries(attend, with_rope(q, q_rope).flatten(0, -3), rows)
    results = out.reshape(*q.shape[:-1], value_dim).to(q.dtype), lse.reshape(q.shape[:-1])
    return (*results, top.reshape(q.shape[:-1])) if return_max else results


@torch.no_grad()
def attention_target(teacher: Teacher, indices: Tensor, ranges: KeyRanges | None = None) -> Tensor:
    """Defines :func:`tercet.attention_target`."""
    scale = default_scale(teacher.scale, teacher.q, teacher.q_rope)
    keys = table(with_rope(teacher.kv, teacher.k_rope))

    def average(q: Tensor, rows: Tensor, lse: Tensor) -> tuple[Tensor]:
        p = (scale * q @ keys[rows].mT - lse[..., None]).exp()
        return (p.mean(dim=1).where(rows >= 0, 0),)

    q = with_rope(teacher.q, teacher.q_rope).flatten(0, -3)
    rows = live_rows(teacher.q, teacher.kv, indices, ranges)
    (target,) = over_queries(average, q, rows, teacher.lse.flatten(0, -2))
    return target.reshape(indices.shape)
