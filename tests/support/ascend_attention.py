"""hyper-parallel's attention entry points in float64, one query at a time.

These follow the entry points' own conventions, and use none of Tercet's masks or references.
"""

import math
from itertools import pairwise

import torch


def documents(tensor, offsets, seqused):
    """Each document's first row in the flattened tensor, and how many rows it uses."""
    if tensor.dim() == 4:
        offsets = torch.arange(len(tensor) + 1) * tensor.shape[1]
    spans = [(first, end - first) for first, end in pairwise(offsets.tolist())]
    if seqused is None:
        return spans
    return [(first, used) for (first, _), used in zip(spans, seqused.tolist(), strict=True)]


def visible(mode, i, queries, keys, left=-1, right=-1):
    centre = i + keys - queries
    low = centre - left if mode == 4 and left >= 0 else 0
    high = {0: keys, 3: centre, 4: centre + right if right >= 0 else keys}[mode]
    return [j for j in range(keys) if low <= j <= high]


def visible_compressed(mode, i, queries, keys, ratio, residual):
    if residual is None:
        residual = min(max(queries - ratio * keys, 0), ratio - 1)
    count = keys if mode == 0 else (ratio * keys + residual - queries + i + 1) // ratio
    return [j for j in range(keys) if j < count]


def live_slots(seen, indices, lengths, row):
    """A query's pairs of slot and key."""
    if indices is None:
        return list(enumerate(seen))
    listed = indices.flatten(0, -2)[row].tolist()
    length = len(listed) if lengths is None else lengths.flatten()[row]
    return [(slot, j) for slot, j in enumerate(listed) if j in seen and slot < length]


def sparse_flash_mla(query, *, softmax_scale=1.0, sinks=None, **given):
    """The output, the LSE, and each part's probabilities if it has indices."""
    given = {"cmp_ratio": 1, "ori_mask_mode": 4, "cmp_mask_mode": 3} | given
    band = given.get("ori_win_left", 127), given.get("ori_win_right", 0)
    residuals = given.get("cmp_residual_kv")
    q = query.flatten(0, -3)
    sink = q.new_full(q.shape[1:2], -math.inf) if sinks is None else sinks
    out, lse = torch.zeros_like(q), sink.detach().repeat(len(q), 1)
    parts = [part for part in ("ori", "cmp") if given.get(f"{part}_kv") is not None]
    lists = {part: given.get(f"{part}_sparse_indices") for part in parts}
    norms = {part: q.new_zeros(x.shape) for part, x in lists.items() if x is not None}

    def keys_of(part, document, row, i, queries):
        kv, mode = given[f"{part}_kv"], given[f"{part}_mask_mode"]
        bounds = given.get(f"cu_seq_lens_{part}_kv"), given.get(f"seqused_{part}_kv")
        first, keys = documents(kv, *bounds)[document]
        if part == "ori":
            seen = visible(mode, i, queries, keys, *band)
        else:
            residual = None if residuals is None else int(residuals[document])
            seen = visible_compressed(mode, i, queries, keys, given["cmp_ratio"], residual)
        slots = live_slots(seen, lists[part], given.get(f"{part}_topk_length"), row)
        return [(part, slot, kv.flatten(0, -2)[first + j]) for slot, j in slots]

    spans = documents(query, given.get("cu_seq_lens_q"), given.get("seqused_q"))
    for document, (first, queries) in enumerate(spans):
        for i in range(queries):
            row = first + i
            chosen = [key for part in parts for key in keys_of(part, document, row, i, queries)]
            if not chosen:
                continue
            k = torch.stack([key for _, _, key in chosen])
            s = softmax_scale * q[row] @ k.T
            total = torch.cat([s, sink[:, None]], dim=1).logsumexp(dim=1)
            p = (s - total[:, None]).exp()
            out[row], lse[row] = p @ k, total.detach()
            for (part, slot, _), mean in zip(chosen, p.detach().mean(dim=0), strict=True):
                if part in norms:
                    norms[part].flatten(0, -2)[row, slot] = mean
    return out.view(query.shape), lse.view(*query.shape[:-3], 1, *query.shape[-3:-1]), norms


def dsa_attention(
    query_nope,
    compressed_kv,
    query_rope,
    key_rope,
    topk_indices,
    scale,
    actual_seq_qlen,
    actual_seq_kvlen,
    sink_key=None,
    sink_value=None,
    dropout=None,
):
    """``dsa_sparse_attention``, or its ``rescale`` form. ``dropout`` is ``keep / keep_prob``."""
    query = torch.cat([query_nope, query_rope], dim=-1)
    q, heads = query.flatten(0, 1), query.shape[2]
    k = torch.cat([compressed_kv, key_rope], dim=-1).flatten(0, 2)
    v = torch.cat([compressed_kv, torch.zeros_like(key_rope)], dim=-1).flatten(0, 2)
    out = torch.zeros_like(q)
    softmax_max, softmax_sum = q.new_zeros(2, 1, len(q), heads)
    ends = (pairwise([0, *lengths.tolist()]) for lengths in (actual_seq_qlen, actual_seq_kvlen))
    for (first, end), (first_key, key_end) in zip(*ends, strict=True):
        for row in range(first, end):
            seen = visible(3, row - first, end - first, key_end - first_key)
            keys = [first_key + j for _, j in live_slots(seen, topk_indices, None, row)]
            s = scale * q[row] @ k[keys].T
            if keys:
                softmax_max[0, row] = top = s.detach().amax(dim=1)
                softmax_sum[0, row] = (s.detach() - top[:, None]).exp().sum(dim=1)
            if sink_key is None:
                out[row] = s.softmax(dim=1) @ v[keys]
                continue
            group, batch_row = heads // sink_key.shape[2], row // query.shape[1]
            own_key, own_value = (
                x[batch_row].repeat_interleave(group, dim=1) for x in (sink_key, sink_value)
            )
            z = scale * (own_key * q[row]).sum(dim=-1).T
            p, r = torch.cat([s, z], dim=1).softmax(dim=1).split([len(keys), len(own_key)], dim=1)
            r = r if dropout is None else r * dropout[row]
            out[row] = p @ v[keys] + (r.T[..., None] * own_value).sum(dim=0)
    return out.view(query.shape), softmax_max, softmax_sum
