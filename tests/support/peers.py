"""Stand-ins for the benchmark's DSA peers, with each real package's layouts and conventions."""

import math
import sys
from types import SimpleNamespace

import torch

from tercet import KeyRanges, Teacher, reference


def install(monkeypatch):
    modules = {
        "flash_mla": [flash_mla_sparse_fwd],
        "deep_gemm": [fp8_mqa_logits],
        "sparse_mla_fwd_pipelined": [sparse_mla_fwd],
        "sparse_mla_fwd_seesaw": [sparse_mla_fwd],
        "sparse_mla_bwd": [sparse_mla_bwd],
        "cudnn.deepseek_sparse_attention": [
            indexer_backward_wrapper,
            indexer_forward_wrapper,
            indexer_top_k_wrapper,
            sparse_attention_backward_wrapper,
            sparse_attn_score_recompute_wrapper,
            sparse_indexer_score_recompute_wrapper,
        ],
    }
    for name, functions in modules.items():
        module = SimpleNamespace(**{function.__name__: function for function in functions})
        monkeypatch.setitem(sys.modules, name, module)


@torch.enable_grad()
def _gradients(function, upstream, *inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(function(*leaves), leaves, upstream)


def _masked_scores(q, k, weights, ends, fill):
    scores = reference.index_scores(q.float(), k.float(), weights)
    return scores.where(torch.arange(len(k), device=k.device) < ends[:, None], fill)


def flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v=512, attn_sink=None):
    assert all(tensor.is_contiguous() for tensor in (q, kv, indices))
    assert (q.shape[1] % 64, indices.shape[2] % 128, indices.dtype) == (0, 0, torch.int32)
    out, lse = reference.sparse_attention(
        q, kv.squeeze(1), indices.squeeze(1), scale=sm_scale, value_dim=d_v, sinks=attn_sink
    )
    return out, None, lse


def fp8_mqa_logits(q, kv, weights, ks, ke, clean_logits=False):
    k, scales = kv
    assert q.dtype == k.dtype == torch.float8_e4m3fn
    assert not ks.any()
    fill = -torch.inf if clean_logits else 1e30
    return _masked_scores(q, k.float() * scales[:, None], weights, ke, fill)


def _tilelang(q, kv, indices, first_position, scale):
    """A slot is dead if it is past the query's position. Gives lse in base 2."""
    assert (indices >= 0).all()
    position = first_position + torch.arange(q.shape[1], device=q.device)
    rows = indices[:, :, 0].where(indices[:, :, 0] <= position[:, None], -1)
    out, lse = reference.sparse_attention(q, kv[:, :, 0], rows, scale=scale, value_dim=512)
    return out, lse / math.log(2)


def sparse_mla_fwd(q, kv, indices, start, heads, dim, tail, topk, *, kv_stride, sm_scale, CP0):
    assert (heads, dim + tail, topk, kv_stride) == (*q.shape[2:], indices.shape[3], 1)
    return _tilelang(q, kv, indices, start, sm_scale)


def sparse_mla_bwd(q, kv, o, do, indices, lse, sm_scale):
    torch.testing.assert_close(lse, _tilelang(q, kv, indices, 0, sm_scale)[1], atol=1e-2, rtol=0)
    return _gradients(lambda *inputs: _tilelang(*inputs, indices, 0, sm_scale)[0], do, q, kv)


def sparse_attention_backward_wrapper(
    q, kv, out, dout, lse, attn_sink, topk_idxs, *, softmax_scale, topk_length
):
    def attend(q, kv, sinks):
        options = {"scale": softmax_scale, "value_dim": 512, "sinks": sinks}
        return reference.sparse_attention(q, kv, topk_idxs, **options)

    torch.testing.assert_close(lse, attend(q, kv, None)[1], atol=1e-2, rtol=0)  # without the sink
    if topk_length is not None:
        slot = torch.arange(topk_idxs.shape[1], device=q.device)
        assert torch.equal(topk_idxs >= 0, slot < topk_length[:, None])
    dq, dkv, d_sink = _gradients(lambda *inputs: attend(*inputs)[0], dout, q, kv, attn_sink)
    return {"dq": dq, "dkv": dkv, "d_sink": d_sink}


def indexer_forward_wrapper(
    q, k, w, *, ratio, q_causal_offsets, precision="bf16", q_scale=None, k_scale=None
):
    """With fp32 weights, it does not read ``q_scale``."""
    if precision == "fp8":
        assert (q_scale.shape, w.dtype) == (w.shape, torch.float32)
        k = k.float() * k_scale[..., None]
    ends = (q_causal_offsets + KeyRanges.causal(q.shape[1], device=q.device).end) // ratio
    return {"scores": _masked_scores(q[0], k[0, :, 0], w[0], ends, -torch.inf)[None]}


def indexer_top_k_wrapper(input_values, seq_lens, top_k, *, return_val):
    picks = input_values.topk(top_k).indices.int()
    return {"indices": picks.where(picks < seq_lens[:, None], -1)}


def sparse_attn_score_recompute_wrapper(q_attn, k_attn, lse, topk_indices, softmax_scale):
    assert softmax_scale == q_attn.shape[-1] ** -0.5
    target = reference.attention_target(Teacher(q_attn, k_attn, lse), topk_indices)
    return {"target": target / target.sum(dim=-1, keepdim=True)}


def _picked_scores(q, k, weights, indices):
    logits = torch.einsum("bthd,bnd->bthn", q.float(), k.float())
    scores = (weights[..., None] * logits.relu()).sum(dim=2)
    return scores.gather(-1, indices.clamp(min=0).long())


def sparse_indexer_score_recompute_wrapper(q_indexer, k_indexer, weights, topk_indices):
    assert weights.dtype == q_indexer.dtype
    scores = _picked_scores(q_indexer, k_indexer, weights, topk_indices)
    return {"predict": scores.where(topk_indices >= 0, -torch.inf).softmax(dim=-1)}


def indexer_backward_wrapper(q, weights, k, attn_score, index_score, topk_indices, grad_loss):
    """The gradient of the mean loss. It overwrites ``attn_score``."""
    signal = index_score * attn_score.sum(dim=-1, keepdim=True) - attn_score
    attn_score.copy_(signal * grad_loss / q.shape[:2].numel())
    found = _gradients(lambda *x: _picked_scores(*x, topk_indices), attn_score, q, k, weights)
    return dict(zip(("d_index_q", "d_index_k", "d_weights"), found, strict=True))
