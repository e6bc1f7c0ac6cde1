"""Attention with parameter sinks, and its dropout."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from tercet.ops.key_ranges import KeyRanges
from tercet.ops.sink_attention import SinkAttentionOutput, draw_seed
from tercet.ops.sparse_attention import KeySet, default_scale
from tercet.reference._slots import live_rows, over_queries, table, wide, with_rope

__all__ = ["sink_attention", "sink_dropout_mask"]

_WORD = 2**32 - 1


def sink_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor | None = None,
    ranges: KeyRanges | None = None,
    *,
    sink_keys: Tensor,
    sink_values: Tensor,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    value_dim: int | None = None,
    scale: float | None = None,
    extra_keys: KeySet | None = None,
    keep_prob: float = 1.0,
    seed: Tensor | None = None,
    live: Tensor | None = None,
    return_max: bool = False,
    positions: Tensor | None = None,
) -> SinkAttentionOutput:
    """Defines :func:`tercet.sink_attention`.

    Args:
        positions: ``[T]`` or ``[B, T]``: the queries' numbers in a larger call, whose dropout they
            are to have.
    """
    scale = default_scale(scale, q, q_rope)
    value_dim = value_dim or kv.shape[-1]
    shape, heads = q.shape[:-2], q.shape[-2]
    key_sets = [KeySet(kv, indices, ranges, k_rope), *([extra_keys] if extra_keys else [])]
    keys, rows = _joined(q, key_sets)
    if live is None:
        live = torch.stack([_has_range(q, keys.ranges) for keys in key_sets]).any(dim=0)

    if sink_keys.dim() == 3:
        sink_keys, sink_values = sink_keys[None], sink_values[None]
    batch, sinks, sink_heads, width = sink_values.shape
    by_sink_head = batch, shape.numel() // max(batch, 1), sink_heads, heads // sink_heads
    live = live.expand(shape).flatten()[:, None, None]
    used = live | (rows >= 0).any(dim=-1)[:, None, None]

    def attend(q: Tensor, rows: Tensor, z: Tensor, used: Tensor) -> tuple[Tensor, ...]:
        k = keys[rows]
        s = (scale * q @ k.mT).masked_fill(rows[:, None, :] < 0, -torch.inf)
        logits = torch.cat([s, z], dim=-1)
        p, r = logits.where(used, 0).softmax(dim=-1).split([s.shape[-1], sinks], dim=-1)
        s = pad(s.detach(), (0, 1), value=-torch.inf)
        return p @ k[..., :value_dim], r, logits.detach().logsumexp(-1), s.logsumexp(-1), s.amax(-1)

    with torch.autocast(q.device.type, enabled=False):
        queries = with_rope(q, q_rope).flatten(0, -3).where(used, 0)
        grouped = queries.reshape(*by_sink_head, queries.shape[-1])
        z = scale * torch.einsum("btsgd,bmsd->btsgm", grouped, wide(sink_keys))
        z = z.reshape(len(queries), heads, sinks).where(live, -torch.inf)
        out, r, *statistics = over_queries(attend, queries, rows, z, used)
        if keep_prob < 1:
            seed = draw_seed(q.device) if seed is None else seed
            if positions is None:
                positions = torch.arange(len(queries), device=q.device).view(shape)
            keep = sink_dropout_mask(
                seed, positions.expand(shape).flatten(), heads, sinks, keep_prob
            )
            r = r * keep / keep_prob
        mixed = torch.einsum(
            "btsgm,bmsv->btsgv", r.reshape(*by_sink_head, sinks), wide(sink_values)
        )
        out = pad(out, (0, width - value_dim)) + mixed.reshape(len(queries), heads, width)

    out = out.where(used, 0).reshape(*q.shape[:-1], width).to(q.dtype)
    lse, key_lse, key_max = (x.reshape(q.shape[:-1]) for x in statistics)
    return SinkAttentionOutput(out, lse, key_lse, key_max if return_max else None)


def sink_dropout_mask(
    seed: Tensor, queries: Tensor, heads: int, sinks: int, keep_prob: float
) -> Tensor:
    """Which sinks dropout keeps: bool ``[len(queries), heads, sinks]``.

    Sink ``m`` takes word ``m % 4`` of Philox4x32-10 at the counter ``(m // 4, head, query, 0)``.
    ``queries`` are numbered through the batch.
    """
    draw = torch.arange(math.ceil(sinks / 4), device=seed.device)
    head = torch.arange(heads, device=seed.device)
    places = draw, head[:, None], queries.long()[:, None, None], draw.new_zeros(())
    a, b, c, d = (place.expand(len(queries), heads, len(draw)) for place in places)
    key_low, key_high = seed.long() & _WORD
    for _ in range(10):
        left, right = 0xD2511F53 * a, 0xCD9E8D57 * c  # these wrap, which keeps all 64 bits
        a, b, c, d = (right >> 32) ^ b ^ key_low, right, (left >> 32) ^ d ^ key_high, left
        a, b, c, d = a & _WORD, b & _WORD, c & _WORD, d & _WORD
        key_low, key_high = key_low + 0x9E3779B9, key_high + 0xBB67AE85
    words = torch.stack([a, b, c, d], dim=-1).flatten(-2)[..., :sinks]
    return words < math.ceil(keep_prob * 2**32)


def _joined(q: Tensor, key_sets: list[KeySet]) -> tuple[Tensor, Tensor]:
    """One table of all the keys, and each query's list of its rows."""
    tables: list[Tensor] = []
    lists = []
    for keys in key_sets:
        rows = live_rows(q, keys.kv, keys.indices, keys.ranges)
        lists.append(rows.where(rows < 0, rows + sum(map(len, tables))))
        tables.append(table(with_rope(keys.kv, keys.k_rope)))
    return torch.cat(tables), torch.cat(lists, dim=-1)


def _has_range(q: Tensor, ranges: KeyRanges | None) -> Tensor:
    if ranges is None:
        return q.new_ones(q.shape[:-2], dtype=torch.bool)
    return (ranges.end > ranges.start).expand(q.shape[:-2])
