"""Training kernels for DeepSeek Sparse Attention, Kimi Delta Attention and mHC on Hopper."""

from tercet import nn, parallel, reference
from tercet._backends import BackendWarning, Plan, explain, record_backends
from tercet._library import __version__, built_backends
from tercet.ops.attention_target import Teacher, attention_target
from tercet.ops.causal_conv import causal_conv
from tercet.ops.compress_kv import compress_kv
from tercet.ops.dsa import DsaOutput, dsa
from tercet.ops.gated_rms_norm import gated_rms_norm
from tercet.ops.index_topk import index_topk
from tercet.ops.indexer_loss import indexer_loss
from tercet.ops.kda import kda
from tercet.ops.kda_step import kda_step
from tercet.ops.kda_summary import KdaSummary, kda_summary
from tercet.ops.key_ranges import KeyRanges
from tercet.ops.mhc import MhcPreOutput, mhc_head, mhc_post, mhc_post_pre, mhc_pre
from tercet.ops.norm_rope import norm_rope
from tercet.ops.quantize import quantize_fp8
from tercet.ops.sink_attention import SinkAttentionOutput, sink_attention
from tercet.ops.sparse_attention import (
    AttentionGradients,
    KeySet,
    sparse_attention,
    sparse_attention_backward,
)
from tercet.ops.statistics import SoftmaxStatistics, attention_statistics, index_statistics

__all__ = [
    "AttentionGradients",
    "BackendWarning",
    "DsaOutput",
    "KdaSummary",
    "KeyRanges",
    "KeySet",
    "MhcPreOutput",
    "Plan",
    "SinkAttentionOutput",
    "SoftmaxStatistics",
    "Teacher",
    "__version__",
    "attention_statistics",
    "attention_target",
    "built_backends",
    "causal_conv",
    "compress_kv",
    "dsa",
    "explain",
    "gated_rms_norm",
    "index_statistics",
    "index_topk",
    "indexer_loss",
    "kda",
    "kda_step",
    "kda_summary",
    "mhc_head",
    "mhc_post",
    "mhc_post_pre",
    "mhc_pre",
    "nn",
    "norm_rope",
    "parallel",
    "quantize_fp8",
    "record_backends",
    "reference",
    "sink_attention",
    "sparse_attention",
    "sparse_attention_backward",
]
