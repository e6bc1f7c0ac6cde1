"""The lightning indexer as a layer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tercet.nn._layer import Layer, normalize, without_padding
from tercet.nn._rope import angles
from tercet.ops._common import widened
from tercet.ops.attention_target import Teacher
from tercet.ops.index_topk import index_topk
from tercet.ops.indexer_loss import indexer_loss
from tercet.ops.key_ranges import KeyRanges
from tercet.ops.norm_rope import norm_rope
from tercet.parallel._sequence import ShardedSequence


class IndexerOutput(NamedTuple):
    """The picks, unless dense, and the arguments of :func:`tercet.index_topk` that score them."""

    indices: Tensor | None
    q: Tensor
    k: Tensor
    weights: Tensor


class LightningIndexer(Layer):
    """DeepSeek-V3.2's indexer, which picks the ``topk`` keys that each token attends to::

        q[g] = rope(W_q[g] query),    k = rope(layer_norm(W_k x)),    w = W_w x / sqrt(G D)
        I[j] = sum_g w[g] relu(q[g] . k[j])

    The inputs are detached: :meth:`loss` trains this layer and nothing before it.

    Args:
        dim: The width of ``x``.
        num_heads, head_dim: ``G`` and ``D``.
        query_dim: The width of ``query``, by default ``dim``.
        rope_dim: The leading channels of ``q`` and ``k`` that RoPE turns, pairing their two halves.
        backend: Forces ``"sm90"``, ``"cuda"`` or ``"cpu"``, or ``"reference"`` for plain PyTorch.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        topk: int,
        *,
        head_dim: int = 128,
        query_dim: int | None = None,
        rope_dim: int = 64,
        rope_base: float = 10000.0,
        norm_eps: float = 1e-6,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(backend)
        self._check_sizes(dim=dim, num_heads=num_heads, topk=topk, head_dim=head_dim)
        self._check_optional_sizes(query_dim=query_dim)
        self._check_eps(norm_eps=norm_eps)
        self._check_rope(rope_dim, rope_base)
        self._require(rope_dim <= head_dim, "rope_dim", f"at most head_dim, {head_dim}", rope_dim)
        self.dim, self.num_heads, self.topk, self.head_dim = dim, num_heads, topk, head_dim
        self.query_dim, self.rope_dim, self.rope_base = query_dim or dim, rope_dim, rope_base
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.q_proj = nn.Linear(self.query_dim, num_heads * head_dim, bias=False, **factory)
        self.k_proj = nn.Linear(dim, head_dim, bias=False, **factory)
        self.k_norm = nn.LayerNorm(head_dim, norm_eps, **factory)
        self.weights_proj = nn.Linear(dim, num_heads, bias=False, **factory)

    def forward(
        self,
        x: Tensor,
        ranges: KeyRanges | ShardedSequence,
        *,
        query: Tensor | None = None,
        positions: Tensor | None = None,
        indices: Tensor | None = None,
        dense: bool = False,
    ) -> IndexerOutput:
        """Picks keys for ``x``, which is ``[T, dim]`` or ``[B, T, dim]``.

        Args:
            ranges: The mask, or the sequence of which ``x`` is this rank's shard. The result then
                has the keys of all ranks, and its picks count them in token order.
            query: What the queries are projected from, by default ``x``.
            positions: ``[T]``, ``[1, T]`` or ``[B, T]``, by default :func:`document_positions`.
            indices: Picks to return instead of choosing, so that :meth:`loss` is taken over them.
            dense: Whether to pick nothing, so that :meth:`loss` is taken over every visible key.
        """
        context = self._context(x, self.dim, ranges, positions, indices)
        ranges = context.ranges
        self._require(not dense or indices is None, "indices", "None if dense", "a tensor")
        query = x if query is None else query
        self._expect(query, Tensor, "query", "a tensor")
        if query.shape != (shape := (*x.shape[:-1], self.query_dim)):
            self._require(False, "query", str(list(shape)), list(query.shape))
        x, query = without_padding(x.detach(), ranges), without_padding(query.detach(), ranges)
        turn = angles(context.positions, self.rope_dim, self.rope_base, x)
        k = self._rope(normalize(self.k_norm, self.k_proj(x)).unsqueeze(-2), turn).squeeze(-2)
        gathered = context.start_gather(k)
        q = self._rope(self.q_proj(query).unflatten(-1, (self.num_heads, self.head_dim)), turn)
        weights = widened(self.weights_proj(x)) * (self.num_heads * self.head_dim) ** -0.5
        k = gathered()
        if indices is None and not dense:
            indices = self._call(index_topk, q, k, weights, self.topk, ranges)
        return IndexerOutput(indices, q, k, weights)

    def loss(
        self,
        picks: IndexerOutput,
        target: Teacher | Tensor,
        ranges: KeyRanges | ShardedSequence,
        *,
        divisor: float | Tensor | None = None,
    ) -> Tensor:
        """The mean KL(attention || indexer) over the picks, as in :func:`tercet.indexer_loss`.

        Of a sharded sequence it is this rank's term, and a :class:`Teacher` has all ranks' keys.
        """
        self._expect(picks, IndexerOutput, "picks", "this layer's whole result")
        if isinstance(ranges, ShardedSequence):
            divisor = ranges.divisor(picks.q.shape[:-3].numel()) if divisor is None else divisor
            ranges = ranges.ranges(device=picks.q.device)
        indices, *scoring = picks
        kl: Tensor = self._call(indexer_loss, *scoring, target, indices, ranges, divisor=divisor)
        return kl

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, topk={self.topk}, backend={self.backend!r}"

    def _rope(self, x: Tensor, turn: tuple[Tensor, Tensor]) -> Tensor:
        if not self.rope_dim:
            return x
        turned: Tensor = self._call(norm_rope, x, *turn, interleaved=False, trailing=False)
        return turned
