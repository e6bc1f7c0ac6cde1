"""Training across devices, on ``torch.distributed``."""

from tercet.parallel.attention import Window, dsa, sparse_attention
from tercet.parallel.conv import causal_conv
from tercet.parallel.halo import halo, token_groups
from tercet.parallel.kda import kda
from tercet.parallel.kda_boundary import AllGatherBoundary, Boundary, GroupedAllGatherBoundary
from tercet.parallel.sequence import ShardedSequence

__all__ = [
    "AllGatherBoundary",
    "Boundary",
    "GroupedAllGatherBoundary",
    "ShardedSequence",
    "Window",
    "causal_conv",
    "dsa",
    "halo",
    "kda",
    "sparse_attention",
    "token_groups",
]
