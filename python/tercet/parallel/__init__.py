"""Training across devices, on ``torch.distributed``."""

from tercet.parallel.conv import causal_conv
from tercet.parallel.halo import halo
from tercet.parallel.sequence import ShardedSequence

__all__ = [
    "ShardedSequence",
    "causal_conv",
    "halo",
]
