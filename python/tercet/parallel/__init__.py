"""Training across devices, on ``torch.distributed``."""

from tercet.parallel._attention import Window, dsa, sparse_attention
from tercet.parallel._conv import causal_conv
from tercet.parallel._halo import halo, token_groups
from tercet.parallel._kda import kda
from tercet.parallel._kda_boundary import AllGatherBoundary, Boundary, GroupedAllGatherBoundary
from tercet.parallel._sequence import Fragment, Piece, ShardedSequence

__all__ = [
    "AllGatherBoundary",
    "Boundary",
    "Fragment",
    "GroupedAllGatherBoundary",
    "Piece",
    "ShardedSequence",
    "Window",
    "causal_conv",
    "dsa",
    "halo",
    "kda",
    "sparse_attention",
    "token_groups",
]
