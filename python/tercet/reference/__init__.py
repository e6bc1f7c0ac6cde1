"""The operators' definitions in plain PyTorch, for reading and testing.

Each takes the arguments of the operator of the same name, except those that only steer kernels.
It computes in float64 for float64 inputs and in fp32 otherwise; autograd supplies the gradients.
"""

from tercet.reference.attention import attention_target, sparse_attention
from tercet.reference.indexer import index_scores, index_topk, indexer_loss
from tercet.reference.masks import key_ranges

__all__ = [
    "attention_target",
    "index_scores",
    "index_topk",
    "indexer_loss",
    "key_ranges",
    "sparse_attention",
]
from tercet.reference.kda import *
from tercet.reference.kda_layer import *
from tercet.reference.mhc import *
from tercet.reference.dsa import *
from tercet.reference.sinks import *
from tercet.reference.dense import *
from tercet.reference.quantize import *
