"""Multi-head latent attention over an indexer's picks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tercet.nn._indexer import LightningIndexer
from tercet.nn._layer import Context, Layer, normalize, without_padding
from tercet.nn._rope import angles
from tercet.ops.attention_target import Teacher
from tercet.ops.indexer_loss import check_reduction
from tercet.ops.key_ranges import KeyRanges
from tercet.ops.norm_rope import norm_rope
from tercet.ops.sparse_attention import sparse_attention
from tercet.parallel._sequence import ShardedSequence


class SparseMLAOutput(NamedTuple):
    """The block's output, its indexer's loss if one was computed, and the picks, unless dense."""

    output: Tensor
    kl: Tensor | None
    indices: Tensor | None


class SparseMLA(Layer):
    """DeepSeek-V3.2's attention block. For head ``h``, over each token's picks ``j``::

        query, c, r = rms_norm(W_qd x), rms_norm(W_c x), rope(W_r x)
        q[h], q_rope[h] = W_q[h] query, rope(W_qr[h] query)
        s[j] = scale * (q[h] . k_up[h] c[j] + q_rope[h] . r[j])
        output = W_o concat_h(sum_j softmax(s)[j] * v_up[h] c[j])

    ``k_up`` is applied to the query and ``v_up`` to the result, so every head attends to the same
    rows ``c`` and ``r``. The output trains everything but the indexer, and the KL only the indexer.

    Args:
        dim: The width of the input and output.
        topk: The keys that each token picks. None builds no indexer: the caller gives the picks.
        q_rank: The width of ``query``. None projects the queries straight from ``x``.
        kv_rank: The width of ``c``.
        head_dim, rope_dim, value_dim: The widths of ``q[h]``, ``q_rope[h]`` and a head's value.
            RoPE pairs neighbouring channels; ``rope_dim`` may be 0.
        index_heads, index_head_dim: The sizes of the :class:`LightningIndexer`.
        scale: Defaults to ``(head_dim + rope_dim) ** -0.5``.
        bias: Whether the projections add a bias, except ``k_up``, ``v_up`` and the indexer's.
        backend: Forces ``"sm90"``, ``"cuda"`` or ``"cpu"``, or ``"reference"`` for plain PyTorch.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        topk: int | None,
        *,
        q_rank: int | None = None,
        kv_rank: int = 512,
        head_dim: int = 128,
        rope_dim: int = 64,
        value_dim: int = 128,
        index_heads: int = 64,
        index_head_dim: int = 128,
        rope_base: float = 10000.0,
        scale: float | None = None,
        norm_eps: float = 1e-6,
        bias: bool = False,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(backend)
        self._check_rope(rope_dim, rope_base)
        self._check_sizes(
            dim=dim,
            num_heads=num_heads,
            kv_rank=kv_rank,
            head_dim=head_dim,
            value_dim=value_dim,
            index_heads=index_heads,
            index_head_dim=index_head_dim,
        )
        self._check_optional_sizes(topk=topk, q_rank=q_rank)
        self._check_eps(norm_eps=norm_eps)
        self.dim, self.num_heads, self.kv_rank, self.head_dim = dim, num_heads, kv_rank, head_dim
        self.rope_dim, self.rope_base = rope_dim, rope_base
        self.scale = (head_dim + rope_dim) ** -0.5 if scale is None else scale
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.q_down = nn.Linear(dim, q_rank, bias, **factory) if q_rank else None
        self.q_norm = nn.RMSNorm(q_rank, norm_eps, **factory) if q_rank else None
        self.q_proj = nn.Linear(q_rank or dim, num_heads * (head_dim + rope_dim), bias, **factory)
        self.kv_down = nn.Linear(dim, kv_rank + rope_dim, bias, **factory)
        self.kv_norm = nn.RMSNorm(kv_rank, norm_eps, **factory)
        self.k_up = nn.Parameter(torch.empty(num_heads, head_dim, kv_rank, **factory))
        self.v_up = nn.Parameter(torch.empty(num_heads, value_dim, kv_rank, **factory))
        self.out_proj = nn.Linear(num_heads * value_dim, dim, bias, **factory)
        self.reset_parameters()
        self.indexer = None
        if topk is not None:
            need = f"at least rope_dim, {rope_dim}"
            self._require(index_head_dim >= rope_dim, "index_head_dim", need, index_head_dim)
            self.indexer = LightningIndexer(
                dim,
                index_heads,
                topk,
                head_dim=index_head_dim,
                query_dim=q_rank,
                rope_dim=rope_dim,
                rope_base=rope_base,
                norm_eps=norm_eps,
                backend=backend,
                **factory,
            )

    def reset_parameters(self) -> None:
        """Draws ``k_up`` and ``v_up`` as ``nn.Linear`` would. Submodules reset their own."""
        for weight in (self.k_up, self.v_up):
            nn.init.uniform_(weight, -(self.kv_rank**-0.5), self.kv_rank**-0.5)

    def forward(
        self,
        x: Tensor,
        ranges: KeyRanges | ShardedSequence,
        *,
        positions: Tensor | None = None,
        indices: Tensor | None = None,
        dense: bool = False,
        return_kl: bool = True,
        kl_divisor: float | Tensor | None = None,
    ) -> SparseMLAOutput:
        """Attends within ``x``, which is ``[T, dim]`` or ``[B, T, dim]``.

        Args:
            ranges: The mask. A token with an empty range is padding. Or the sequence of which ``x``
                is this rank's shard: the KL is then this rank's term of a sum over the group.
            positions: ``[T]``, ``[1, T]`` or ``[B, T]``, by default :func:`document_positions`.
            indices: Picks to attend to instead of the indexer's, such as another layer's.
            dense: Whether attention and the KL take every visible key, to warm the indexer up.
            return_kl: Whether to compute the indexer's loss. Add it to the model's to train it.
            kl_divisor: What the KL's sum is divided by; by default the tokens that are not padding.
        """
        context = self._context(x, self.dim, ranges, positions, indices)
        self._require(not dense or indices is None, "indices", "None if dense", "a tensor")
        if self.indexer is None and indices is None and not dense:
            raise ValueError("SparseMLA: a layer built with topk=None needs indices, got None")
        check_reduction("mean", kl_divisor)
        query, q, kv, options = self._project(x, context)
        if self.indexer is not None and (return_kl or (indices is None and not dense)):
            picks = self.indexer(
                x, ranges, query=query, positions=context.positions, indices=indices, dense=dense
            )
            indices = picks.indices
        out, lse = self._call(sparse_attention, q, kv, indices, context.ranges, **options)
        kl = None
        if self.indexer is not None and return_kl:
            teacher = Teacher(q, kv, lse, **options)
            kl = self.indexer.loss(picks, teacher, ranges, divisor=kl_divisor)
        values = torch.einsum("...hc,hvc->...hv", out, self.v_up)
        return SparseMLAOutput(self.out_proj(values.flatten(-2)), kl, indices)

    @torch.no_grad()
    def caught_mass(
        self,
        x: Tensor,
        ranges: KeyRanges | ShardedSequence,
        indices: Tensor,
        *,
        positions: Tensor | None = None,
    ) -> Tensor:
        """The share of dense attention's probability that falls on ``indices``.

        Returns ``[T, H]`` or ``[B, T, H]``, with NaN for padding. It costs a dense forward pass.
        """
        context = self._context(x, self.dim, ranges, positions, indices)
        _, q, kv, options = self._project(x, context)
        picked: Tensor = self._call(sparse_attention, q, kv, indices, context.ranges, **options)[1]
        dense: Tensor = self._call(sparse_attention, q, kv, None, context.ranges, **options)[1]
        return (picked - dense).exp()

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, scale={self.scale:.4g}, backend={self.backend!r}"

    def _project(
        self, x: Tensor, context: Context
    ) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
        """``query``, then attention's ``q``, ``kv`` and keyword arguments.

        The keys come first, so that they travel between ranks while the queries are projected.
        """
        query = x = without_padding(x, context.ranges)
        kv, k_rope = self.kv_down(x).split([self.kv_rank, self.rope_dim], dim=-1)
        gathered_kv = context.start_gather(normalize(self.kv_norm, kv))
        if self.rope_dim:
            turn = angles(context.positions, self.rope_dim, self.rope_base, x)
            k_rope = self._call(norm_rope, k_rope.unsqueeze(-2), *turn).squeeze(-2)
            gathered_rope = context.start_gather(k_rope)
        if self.q_down is not None and self.q_norm is not None:
            query = normalize(self.q_norm, self.q_down(x))
        heads = self.q_proj(query).unflatten(-1, (self.num_heads, self.head_dim + self.rope_dim))
        q, q_rope = heads.split([self.head_dim, self.rope_dim], dim=-1)
        absorbed = torch.einsum("...hd,hdc->...hc", q, self.k_up)
        options: dict[str, Any] = {"scale": self.scale}
        if self.rope_dim:
            options["q_rope"] = self._call(norm_rope, q_rope, *turn)
            options["k_rope"] = gathered_rope()
        return query, absorbed, gathered_kv(), options
