"""The byte-level language model."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from tercet.cli.train.settings import Settings
from tercet.nn import (
    HyperConnection,
    HyperHead,
    KimiDeltaAttention,
    SparseMLA,
    Streams,
    document_positions,
)
from tercet.nn._layer import normalize
from tercet.ops._common import autocast
from tercet.ops.key_ranges import KeyRanges
from tercet.parallel import ShardedSequence

_BYTE_VALUES = 256
_NORM_EPS = 1e-6
_RECENCY_LOGIT = 18.0


class Losses(NamedTuple):
    """Sums over bytes: two in nats, and if asked for the share of dense attention on the picks."""

    loss: Tensor
    kl: Tensor
    caught_mass: Tensor | None


class DeltaBranch(nn.Module):
    """Kimi Delta Attention. Like every branch, it normalises its input first."""

    def __init__(self, settings: Settings, backend: str | None) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(settings.dim, _NORM_EPS)
        self.attention = KimiDeltaAttention(
            settings.dim,
            settings.kda_heads,
            head_dim=settings.kda_head_dim,
            recompute=False,
            backend=backend,
        )

    def forward(self, x: Tensor, sequence: ShardedSequence | None) -> Tensor:
        output: Tensor = self.attention(normalize(self.norm, x), sequence=sequence).output
        return output


class SparseBranch(nn.Module):
    """Sparse attention, which also returns its indexer's KL and, if asked, the caught mass."""

    def __init__(self, settings: Settings, backend: str | None) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(settings.dim, _NORM_EPS)
        self.attention = SparseMLA(
            settings.dim,
            settings.heads,
            settings.topk,
            q_rank=settings.q_rank,
            kv_rank=settings.kv_rank,
            head_dim=settings.head_dim,
            rope_dim=settings.rope_dim,
            value_dim=settings.head_dim,
            index_heads=settings.index_heads,
            index_head_dim=settings.index_head_dim,
            bias=True,
            backend=backend,
        )
        _prefer_recent_keys(self.attention)

    def forward(
        self,
        x: Tensor,
        ranges: KeyRanges | ShardedSequence,
        positions: Tensor,
        dense: bool,
        need_mass: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        x = normalize(self.norm, x)
        attended, kl, indices = self.attention(
            x, ranges, positions=positions, dense=dense, kl_divisor=1
        )
        mass = None
        if need_mass:
            mass = (
                self.attention.caught_mass(x, ranges, indices, positions=positions).mean(-1).sum()
            )
        return attended, kl, mass


class MlpBranch(nn.Module):
    """A gated MLP."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(settings.dim, _NORM_EPS)
        self.up = nn.Linear(settings.dim, 2 * settings.mlp_dim, bias=False)
        self.down = nn.Linear(settings.mlp_dim, settings.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.up(normalize(self.norm, x)).chunk(2, dim=-1)
        output: Tensor = self.down(nn.functional.silu(gate) * up)
        return output


class ByteModel(nn.Module):
    """Predicts each byte from those before it.

    Layers alternate between KDA and sparse attention, each followed by an MLP. Every branch reads
    and writes the residual streams through a hyper-connection of its own.
    """

    def __init__(self, settings: Settings, backend: str | None) -> None:
        super().__init__()
        dim, self.num_streams = settings.dim, settings.streams
        self.embedding = nn.Embedding(_BYTE_VALUES, dim)
        self.branches = nn.ModuleList()
        for layer in range(settings.layers):
            attention = SparseBranch if layer % 2 else DeltaBranch
            self.branches += [attention(settings, backend), MlpBranch(settings)]
        self.connections = nn.ModuleList(
            HyperConnection(dim, settings.streams, backend=backend) for _ in self.branches
        )
        self.collapse = HyperHead(dim, settings.streams, backend=backend)
        self.norm = nn.RMSNorm(dim, _NORM_EPS)
        self.head = nn.Linear(dim, _BYTE_VALUES, bias=False)

    def forward(
        self,
        windows: Tensor,
        ranges: KeyRanges | ShardedSequence,
        *,
        dense: bool = False,
        need_mass: bool = False,
    ) -> Losses:
        """Scores ``windows``, int64 ``[B, T + 1]``, or this rank's shard of them.

        The KL and the mass are means over layers.
        """
        inputs, targets, sequence = windows[:, :-1], windows[:, 1:], None
        if isinstance(ranges, ShardedSequence):
            sequence, positions = ranges, ranges.positions(windows.device)
            inputs, targets = sequence.shard(inputs, 1), sequence.shard(targets, 1)
        else:
            positions = document_positions(ranges)
        streams = Streams.expand(autocast(self.embedding(inputs)), self.num_streams)
        kls, masses = [], []
        for connect, branch in zip(self.connections, self.branches, strict=True):
            if isinstance(branch, SparseBranch):
                arguments = ranges, positions, dense, need_mass
                streams, (_, kl, mass) = connect(streams, branch, *arguments)
                kls.append(kl)
                masses.append(mass)
            elif isinstance(branch, DeltaBranch):
                streams, _ = connect(streams, branch, sequence)
            else:
                streams, _ = connect(streams, branch)
        logits = self.head(normalize(self.norm, self.collapse(streams))).float()
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        mean_mass = torch.stack(masses).mean() if need_mass else None
        return Losses(loss, torch.stack(kls).mean(), mean_mass)


@torch.no_grad()
def _prefer_recent_keys(attention: SparseMLA) -> None:
    """Starts attention with a decay over distance, steeper from head to head.

    An indexer normally learns from a trained model. Random attention is nearly uniform, which
    leaves it nothing to imitate. Equal biases on the RoPE channels of queries and keys add
    ``peak * mean(cos(distance * frequency))`` to a logit, which falls like ``-log(distance)``.
    """
    heads = attention.num_heads
    size = (_RECENCY_LOGIT / (attention.scale * attention.rope_dim)) ** 0.5
    steepness = torch.arange(1, heads + 1)[:, None] / heads
    attention.kv_down.bias[attention.kv_rank :] = size
    attention.q_proj.bias.view(heads, -1)[:, attention.head_dim :] = size * steepness
