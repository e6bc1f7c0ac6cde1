"""The peers of the indexer's top-k and of its sparse KL loss."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import tercet
from tercet import Teacher
from tercet.cli.bench.contenders import Contender, with_backward
from tercet.cli.bench.indexer import DivergenceProblem, Fp8Problem, TopKProblem


def _deep_gemm_scores(problem: Fp8Problem, masked: bool = False) -> Callable[[], Tensor]:
    """Unless ``masked``, the scores of hidden keys are left unwritten."""
    from deep_gemm import fp8_mqa_logits

    (q,), (k,), (k_scales,) = problem.q8, problem.k8, problem.k_scales
    (weights,), ranges = problem.weights.detach() * problem.q_scales, problem.ranges
    inputs = q, (k, k_scales), weights, ranges.start, ranges.end
    return partial(fp8_mqa_logits, *inputs, clean_logits=masked)


def _best(problem: TopKProblem, scores: Tensor) -> Tensor:
    picks = scores.topk(problem.topk, sorted=False).indices
    return picks.masked_fill_(picks >= problem.ranges.end[:, None], -1)[None]


def _best_visible(problem: TopKProblem, scores: Tensor) -> Tensor:
    key = torch.arange(scores.shape[-1], device=scores.device)
    return _best(problem, scores.masked_fill_(key >= problem.ranges.end[:, None], -torch.inf))


def _deep_gemm_topk(problem: Fp8Problem) -> Callable[[], Tensor]:
    scores = _deep_gemm_scores(problem, masked=True)
    return lambda: _best(problem, scores())


def _cudnn_topk(problem: TopKProblem) -> Callable[[], Tensor]:
    """The picks are left unsorted."""
    from cudnn.deepseek_sparse_attention import indexer_forward_wrapper, indexer_top_k_wrapper

    q, k, weights = (tensor.detach() for tensor in (problem.q, problem.k, problem.weights))
    ends = problem.ranges.end
    score = partial(indexer_forward_wrapper, ratio=1, q_causal_offsets=ends[:1] - 1)
    if isinstance(problem, Fp8Problem):  # it expects fp32 weights to include the queries' scales
        q, k, weights = problem.q8, problem.k8, weights * problem.q_scales
        k_scales = problem.k_scales[..., None]
        score = partial(score, precision="fp8", q_scale=problem.q_scales, k_scale=k_scales)

    def call() -> Tensor:
        (scores,) = score(q, k[:, :, None], weights)["scores"]
        picks: Tensor = indexer_top_k_wrapper(scores, ends, problem.topk, return_val=False)[
            "indices"
        ]
        return picks[None]

    return call


def _cudnn_divergence(problem: DivergenceProblem) -> Callable[[], Tensor]:
    """cuDNN differentiates the mean loss of a normalised target.

    So each query's upstream gradient, times the sum of its target, goes in through its weights.
    """
    from cudnn.deepseek_sparse_attention import (
        indexer_backward_wrapper,
        sparse_attn_score_recompute_wrapper,
        sparse_indexer_score_recompute_wrapper,
    )

    q, k, weights = (tensor.detach() for tensor in (problem.q, problem.k, problem.weights))
    weights, indices, given = weights.to(q.dtype), problem.indices, problem.target
    whole = tercet.attention_target(given, indices) if isinstance(given, Teacher) else given
    mass = whole.sum(dim=-1)
    queries = mass.new_full((1,), mass.numel())

    def target() -> Tensor:
        if not isinstance(given, Teacher):
            return given.clone()  # the backward overwrites it
        inputs = given.q, given.kv, given.lse, indices, given.q.shape[-1] ** -0.5
        found: Tensor = sparse_attn_score_recompute_wrapper(*inputs)["target"]
        return found

    def call() -> Tensor:
        p = target()
        predicted = sparse_indexer_score_recompute_wrapper(q, k, weights, indices)["predict"]

        def gradients(d_losses: Tensor) -> tuple[Tensor, ...]:
            factor = (d_losses * mass)[..., None]
            scaled = (factor * weights).to(q.dtype)
            found = indexer_backward_wrapper(q, scaled, k, p, predicted, indices, queries)
            return found["d_index_q"], factor * found["d_weights"], found["d_index_k"]

        losses = mass * (p * (p / predicted).log_()).nansum(dim=-1)  # a dead slot gives 0 / 0
        return with_backward(gradients, losses, problem.leaves)

    return call


DEEP_GEMM = Contender("DeepGEMM", _deep_gemm_topk)
DEEP_GEMM_SCORES = Contender("DeepGEMM's scores", _deep_gemm_scores, finish=_best_visible)
CUDNN_TOPK = Contender("cuDNN", _cudnn_topk)
CUDNN_KL = Contender("cuDNN", _cudnn_divergence, rounds=True)
