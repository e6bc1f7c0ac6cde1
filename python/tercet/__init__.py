"""Training kernels for DeepSeek Sparse Attention, tuned for Hopper."""

from tercet import nn, reference
from tercet._backends import BackendWarning, Plan, explain, record_backends
from tercet._library import __version__, built_backends
from tercet.ops.attention_target import Teacher, attention_target
from tercet.ops.index_topk import index_topk
from tercet.ops.indexer_loss import indexer_loss
from tercet.ops.key_ranges import KeyRanges
from tercet.ops.sparse_attention import KeySet, sparse_attention

__all__ = [
    "BackendWarning",
    "KeyRanges",
    "KeySet",
    "Plan",
    "Teacher",
    "__version__",
    "attention_target",
    "built_backends",
    "explain",
    "index_topk",
    "indexer_loss",
    "nn",
    "record_backends",
    "reference",
    "sparse_attention",
]
from tercet.ops.kda import *
from tercet.ops.kda_summary import *
from tercet.ops.kda_step import *
from tercet.ops.causal_conv import *
from tercet.ops.gated_rms_norm import *
from tercet.ops.mhc import *
from tercet.ops.dsa import *
from tercet.ops.sink_attention import *
from tercet.ops.statistics import *
from tercet.ops.quantize import *
