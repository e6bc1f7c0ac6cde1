"""The operators' definitions in plain PyTorch, for reading and testing.

Each takes the arguments of the operator of the same name, except those that only steer kernels.
It computes in float64 for float64 inputs and in fp32 otherwise; autograd supplies the gradients.
"""

from tercet.reference.attention import attention_target, sparse_attention
from tercet.reference.compressor import compress_kv
from tercet.reference.dense import attention_statistics, index_statistics
from tercet.reference.dsa import dsa
from tercet.reference.indexer import index_scores, index_topk, indexer_loss
from tercet.reference.kda import kda, kda_step, kda_summary
from tercet.reference.kda_layer import causal_conv, gated_rms_norm
from tercet.reference.masks import key_ranges
from tercet.reference.mhc import mhc_head, mhc_post, mhc_post_pre, mhc_pre
from tercet.reference.quantize import quantize_fp8
from tercet.reference.rope import norm_rope
from tercet.reference.sinks import sink_attention, sink_dropout_mask

__all__ = [
    "attention_statistics",
    "attention_target",
    "causal_conv",
    "compress_kv",
    "dsa",
    "gated_rms_norm",
    "index_scores",
    "index_statistics",
    "index_topk",
    "indexer_loss",
    "kda",
    "kda_step",
    "kda_summary",
    "key_ranges",
    "mhc_head",
    "mhc_post",
    "mhc_post_pre",
    "mhc_pre",
    "norm_rope",
    "quantize_fp8",
    "sink_attention",
    "sink_dropout_mask",
    "sparse_attention",
]
