"""The byte-level language model."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from tercet.cli.train.settings import Settings
from tercet.nn import SparseMLA, document_positions
from tercet.ops.key_ranges import KeyRanges

_BYTE_VALUES = 256
_NORM_EPS = 1e-6
_RECENCY_LOGIT = 18.0


class Losses(NamedTuple):
    """Scalars in nats per byte, and the share of dense attention on the picks if asked for."""

    loss: Tensor
    kl: Tensor
    caught_mass: Tensor | None


class Block(nn.Module):
    """Sparse attention, then a gated MLP, each on a normalised residual branch."""

    def __init__(self, settings: Settings, backend: str | None) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(settings.dim, _NORM_EPS)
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
        self.mlp_norm = nn.RMSNorm(settings.dim, _NORM_EPS)
        self.mlp_up = nn.Linear(settings.dim, 2 * settings.mlp_dim, bias=False)
        self.mlp_down = nn.Linear(settings.mlp_dim, settings.dim, bias=False)

    def forward(
        self, x: Tensor, ranges: KeyRanges, positions: Tensor, need_mass: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        normed = self.attention_norm(x)
        attended, kl, indices = self.attention(normed, ranges, positions=positions)
        mass = None
        if need_mass:
            mass = self.attention.caught_mass(normed, ranges, indices, positions=positions).mean()
        x = x + attended
        gate, up = self.mlp_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.mlp_down(nn.functional.silu(gate) * up), kl, mass


class ByteModel(nn.Module):
    """Predicts each byte from those before it."""

    def __init__(self, settings: Settings, backend: str | None) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_BYTE_VALUES, settings.dim)
        self.blocks = nn.ModuleList(Block(settings, backend) for _ in range(settings.layers))
        self.norm = nn.RMSNorm(settings.dim, _NORM_EPS)
        self.head = nn.Linear(settings.dim, _BYTE_VALUES, bias=False)

    def forward(self, windows: Tensor, ranges: KeyRanges, need_mass: bool = False) -> Losses:
        """Scores ``windows``, int64 ``[B, T + 1]``. The KL and the mass are means over layers."""
        x, positions = self.embedding(windows[:, :-1]), document_positions(ranges)
        kls, masses = [], []
        for block in self.blocks:
            x, kl, mass = block(x, ranges, positions, need_mass)
            kls.append(kl)
            masses.append(mass)
        logits = self.head(self.norm(x)).float()
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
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
