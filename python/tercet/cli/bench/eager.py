"""The operators as a competent user writes them in plain PyTorch.

Each form prepares a call. Calls compute in the inputs' type, a chunk of queries at a time, and
leave their gradients to autograd. They skip masks where every list is full.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tercet import KeyRanges, Teacher
from tercet.cli.bench.attention import AttentionProblem
from tercet.cli.bench.indexer import DivergenceProblem, TopKProblem

Call = Callable[[], Tensor]

# The size of a chunk's largest temporary: in cache on a CPU, and enough to fill a GPU.
_CHUNK_ELEMENTS = {"cpu": 2**22, "cuda": 2**29}


def gathered_attention(problem: AttentionProblem, *, fused: bool) -> Call:
    """Gathers each query's keys. ``fused`` hands them to ``scaled_dot_product_attention``."""
    (keys,) = problem.key_sets
    assert keys.indices is not None
    indices, has_dead_slots = keys.indices, bool((keys.indices < 0).any())

    def attend(q: Tensor, indices: Tensor) -> Tensor:
        k = _gather(keys.kv, indices)
        if fused:  # the heads act as queries, and full-width values suit the flash kernels
            mask = (indices >= 0).flatten(0, 1)[:, None, None] if has_dead_slots else None
            k = k.flatten(0, 1)[:, None]
            out = functional.scaled_dot_product_attention(q.flatten(0, 1)[:, None], k, k, mask)
            return out.reshape(q.shape)[..., : problem.value_dim]
        logits = (problem.scale * q) @ k.mT
        if has_dead_slots:
            logits = logits.masked_fill(indices[:, :, None] < 0, -torch.inf)
        return logits.softmax(dim=-1) @ k[..., : problem.value_dim]

    per_query = indices.shape[-1] * problem.q.shape[-1]
    return lambda: _chunked(attend, per_query, problem.q, indices)


def dense_attention(problem: AttentionProblem, *, fused: bool) -> Call:
    """Attends to every key under a mask, with ``scaled_dot_product_attention`` if ``fused``."""
    (keys,) = problem.key_sets
    assert keys.indices is not None
    kv, indices = keys.kv, keys.indices
    heads, rows = problem.q.shape[2], kv.shape[1]

    def attend(q: Tensor, indices: Tensor) -> Tensor:
        # Not a slice of a wider tensor: cuDNN's attention faults on a misaligned mask.
        bias = q.new_full((*indices.shape[:2], rows), -torch.inf)
        slots = q.new_zeros(indices.shape).masked_fill_(indices < 0, -torch.inf)
        bias.scatter_reduce_(-1, indices.clamp(min=0).long(), slots, "amax")
        if fused:
            k = kv[:, None].expand(-1, heads, -1, -1)
            out = functional.scaled_dot_product_attention(q.transpose(1, 2), k, k, bias[:, None])
            return out.transpose(1, 2)[..., : problem.value_dim]
        p = (_all_products(problem.scale * q, kv) + bias[:, :, None]).softmax(dim=-1)
        return _all_products(p, kv[..., : problem.value_dim].mT)

    return lambda: _chunked(attend, rows if fused else heads * rows, problem.q, indices)


def dense_topk(problem: TopKProblem) -> Call:
    """Scores a chunk against the keys that its last query sees. The picks are left unsorted."""
    q, k, topk = problem.q, problem.k, problem.topk
    key = torch.arange(k.shape[1], device=k.device)
    ends = problem.ranges.end.cpu()

    def select(q: Tensor, weights: Tensor, end: Tensor, host_end: Tensor) -> Tensor:
        seen = max(int(host_end[0, -1]), topk)
        scores = _weighted(_all_products(q, k[:, :seen]), weights)
        scores.masked_fill_(key[:seen] >= end[..., None], -torch.inf)
        picks = scores.topk(topk, sorted=False).indices
        return picks.masked_fill_(picks >= end[..., None], -1)

    others = problem.weights, problem.ranges.end[None], ends[None]
    return lambda: _chunked(select, q.shape[2] * len(key), q, *others)


def divergence(problem: DivergenceProblem, *, dense: bool) -> Call:
    """Scores each query's gathered keys or, if ``dense``, scores all and gathers the scores."""
    k, indices, target = problem.k, problem.indices, problem.target
    has_dead_slots = bool((indices < 0).any())

    def per_query(q: Tensor, k: Tensor) -> int:
        return q.shape[2] * k.shape[1] if dense else indices.shape[-1] * k.shape[-1]

    def reduced_products(
        q: Tensor, k: Tensor, indices: Tensor, over_heads: Callable[[Tensor], Tensor]
    ) -> Tensor:
        if dense:
            return over_heads(_all_products(q, k)).gather(-1, indices.clamp(min=0).long())
        return over_heads(q @ _gather(k, indices).mT)

    def probabilities(teacher: Teacher) -> Tensor:
        def average(q: Tensor, lse: Tensor, indices: Tensor) -> Tensor:
            def over_heads(logits: Tensor) -> Tensor:
                return torch.add(-lse[..., None], logits, alpha=q.shape[-1] ** -0.5).exp_().mean(2)

            p = reduced_products(q, teacher.kv, indices, over_heads)
            return p.masked_fill_(indices < 0, 0) if has_dead_slots else p

        return _chunked(average, per_query(teacher.q, teacher.kv), teacher.q, teacher.lse, indices)

    def losses(q: Tensor, weights: Tensor, p: Tensor, indices: Tensor) -> Tensor:
        scores = reduced_products(q, k, indices, lambda logits: _weighted(logits, weights)).float()
        if has_dead_slots:
            scores = scores.masked_fill(indices < 0, torch.finfo(scores.dtype).min / 2)
        return _divergences(p, scores)

    def call() -> Tensor:
        p = probabilities(target) if isinstance(target, Teacher) else target
        return _chunked(losses, per_query(problem.q, k), problem.q, problem.weights, p, indices)

    return call


def dense_divergence(
    q: Tensor, k: Tensor, weights: Tensor, teacher: Teacher, ranges: KeyRanges
) -> Call:
    """Sums the dense loss. A chunk meets only the keys that its last query sees."""
    assert teacher.q_rope is not None
    assert teacher.k_rope is not None
    parts = (teacher.q, teacher.q_rope), (teacher.kv, teacher.k_rope)
    key = torch.arange(k.shape[1], device=k.device)
    ends = ranges.end[None], ranges.end.cpu()[None]

    def call() -> Tensor:
        teacher_q, teacher_k = (torch.cat(part, dim=-1) for part in parts)
        scale, by_head = teacher_q.shape[-1] ** -0.5, teacher_k.transpose(1, 2).contiguous()

        def losses(
            q: Tensor, weights: Tensor, own: Tensor, lse: Tensor, end: Tensor, host_end: Tensor
        ) -> Tensor:
            seen = int(host_end[0, -1])
            hidden = key[:seen] >= end[..., None]
            logits = (scale * own).transpose(1, 2) @ by_head[:, :, :seen].mT
            p = logits.sub_(lse.mT[..., None]).exp_().mean(1).masked_fill_(hidden, 0)
            scores = _weighted(_all_products(q, k[:, :seen]), weights).float()
            return _divergences(p, scores.masked_fill(hidden, torch.finfo(scores.dtype).min / 2))

        per_query = (q.shape[2] + teacher_q.shape[2]) * len(key)
        return _chunked(losses, per_query, q, weights, teacher_q, teacher.lse, *ends).sum()

    return call


def _divergences(p: Tensor, scores: Tensor) -> Tensor:
    log_share = (p / p.sum(dim=-1, keepdim=True)).clamp_(min=torch.finfo(p.dtype).tiny).log_()
    return (p * (log_share - scores.log_softmax(dim=-1))).sum(dim=-1)


def _chunked(
    function: Callable[..., Tensor], elements_per_query: int, q: Tensor, *others: Tensor
) -> Tensor:
    step = max(_CHUNK_ELEMENTS[q.device.type] // (len(q) * elements_per_query), 1)
    if step >= q.shape[1]:
        return function(q, *others)
    chunks = zip(*(tensor.split(step, dim=1) for tensor in (q, *others)), strict=True)
    return torch.cat([function(*chunk) for chunk in chunks], dim=1)


def _gather(k: Tensor, indices: Tensor) -> Tensor:
    """``[B, T, K, D]`` rows of ``k``. A dead slot gets row 0."""
    first_rows = k.shape[1] * torch.arange(len(k), device=k.device)
    rows = indices.clamp(min=0) + first_rows[:, None, None]
    if k.is_cuda:  # its gradient sorts the rows, where that of index_select adds bf16 atomically
        return functional.embedding(rows, k.flatten(0, 1))
    return k.flatten(0, 1).index_select(0, rows.flatten()).view(*rows.shape, -1)


def _all_products(q: Tensor, k: Tensor) -> Tensor:
    """``[B, T, H, N]``, as one matrix product for each batch row."""
    return (q.flatten(1, 2) @ k.mT).view(*q.shape[:3], -1)


def _weighted(logits: Tensor, weights: Tensor) -> Tensor:
    # In place on a view, autograd would copy the logits' gradient once more.
    activations = logits.relu() if logits.requires_grad else logits.relu_()
    return (weights.to(logits.dtype)[:, :, None] @ activations).squeeze(2)
