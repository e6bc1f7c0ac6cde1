"""Sparse multi-head latent attention: DeepSeek-V3.2's, and the models that vary it.

``kv_b_proj`` is absorbed into the query and the output, so all heads attend to the same latent
rows. The cache holds those rows, not each head's keys and values.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tercet.integrations.transformers._documents import Documents
from tercet.integrations.transformers._heads import by_head
from tercet.integrations.transformers._picking import KL, Index, attend_to_picks, teacher
from tercet.integrations.transformers._swap import Replacement, wrapped
from tercet.ops.attention_target import attention_target
from tercet.ops.indexer_loss import indexer_loss
from tercet.ops.norm_rope import norm_rope
from tercet.ops.sparse_attention import sparse_attention

Turn = tuple[Tensor, Tensor]


class V32Attention(Replacement):
    summary = "sparse latent attention"
    interleaved: ClassVar[bool] = True
    index_rope: ClassVar[dict[str, Any]] = {"interleaved": False, "trailing": False}

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        return super().obstacle(module) or wrapped(module, "kv_b_proj", nn.Linear)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Documents,
        position_embeddings: Turn | None = None,
        past_key_values: Any = None,
        prev_topk_indices: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor | None, ...]:
        self.check(wrapped(self, "kv_b_proj", nn.Linear))
        x, documents, cache = hidden_states, attention_mask, past_key_values
        query, heads, gate = self.queries(x)
        q, q_rope = heads.split([self.qk_nope_head_dim, self.qk_rope_head_dim], -1)
        kv, k_rope = self.kv_a_proj_with_mqa(x).split([self.kv_lora_rank, q_rope.shape[-1]], -1)
        kv = self.kv_a_layernorm(kv).to(q.dtype)
        turn = None
        if position_embeddings is not None:
            cos, sin = (part.chunk(2, -1)[0].float() for part in position_embeddings)
            turn = cos, sin
            q_rope = norm_rope(q_rope, *turn, interleaved=self.interleaved)
            k_rope = norm_rope(k_rope[:, :, None], *turn, interleaved=self.interleaved).squeeze(2)
        if cache is not None:
            rows = cache.update(kv[:, None], k_rope[:, None], self.layer_idx)
            kv, k_rope = (part.squeeze(1) for part in rows)
        options = {"scale": self.scaling, "sinks": getattr(self, "sinks", None)}
        if turn is not None:
            options |= {"q_rope": q_rope, "k_rope": k_rope}

        up = self.kv_b_proj.weight.unflatten(0, (self.num_heads, -1))
        k_up, v_up = up.split([self.qk_nope_head_dim, self.v_head_dim], 1)
        q = by_head(q, k_up)
        if self.indexer is not None:
            index = self.index(x.detach(), query.detach(), turn, documents, cache)
            out, picks = self.attend(q, kv, index, documents, options)
        elif prev_topk_indices is not None:
            picks = prev_topk_indices
            out = sparse_attention(q, kv, picks, documents.causal, **options)[0]
        else:
            raise ValueError(f"layer {self.layer_idx} shares picks, but no layer passed it any")
        out = by_head(out, v_up.mT).flatten(2)
        if gate is not None:
            out = out * gate.sigmoid()
        return self.results(self.o_proj(out), picks)

    def queries(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The latent query, its heads, and the logits of the output's gate if there is one."""
        query = self.q_a_layernorm(self.q_a_proj(x))
        return query, self.q_b_proj(query).unflatten(-1, (self.num_heads, -1)), None

    def index(
        self, x: Tensor, query: Tensor, turn: Turn | None, documents: Documents, cache: Any
    ) -> Index:
        indexer = self.indexer
        q = indexer.wq_b(query).unflatten(-1, (indexer.n_heads, -1))
        k = indexer.k_norm(indexer.wk(x).to(indexer.k_norm.weight.dtype)).to(q.dtype)
        if turn is not None:
            q = norm_rope(q, *turn, **self.index_rope)
            k = norm_rope(k[:, :, None], *turn, **self.index_rope).squeeze(2)
        return Index.scaled(q, self.index_keys(x, k, documents, cache), indexer.weights_proj, x)

    def index_keys(self, x: Tensor, k: Tensor, documents: Documents, cache: Any) -> Tensor:
        """What the indexer picks from, given the new tokens' keys."""
        return k if cache is None else cache.update_indexer(k, self.layer_idx)

    def attend(
        self, q: Tensor, kv: Tensor, index: Index, documents: Documents, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        topk, ranges, losses = self.indexer.index_topk, documents.causal, documents.losses
        return attend_to_picks(q, kv, index, topk, ranges, losses, self.layer_idx, options)

    def results(self, output: Tensor, picks: Tensor) -> tuple[Tensor | None, ...]:
        """What the stock decoder layer unpacks."""
        return output, None


class AxK2Attention(V32Attention):
    def queries(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        raw = self.q_a_proj(x)
        query = self.q_a_layernorm(raw)
        both = self.q_gate_proj(torch.cat([query, raw], -1)).unflatten(-1, (self.num_heads, -1))
        heads, gate = both.split([self.qk_head_dim, self.v_head_dim], -1)
        return query, heads, gate.flatten(2)


class GlmAttention(V32Attention):
    index_rope: ClassVar[dict[str, Any]] = {"interleaved": True, "trailing": False}

    def results(self, output: Tensor, picks: Tensor) -> tuple[Tensor | None, ...]:
        return output, None, picks


class HyV4Attention(GlmAttention):
    interleaved = False
    index_rope: ClassVar[dict[str, Any]] = {"interleaved": False, "trailing": True}

    def queries(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        query, heads, _ = super().queries(x)
        return query, heads, self.gate_proj(x)


class Glm5NextAttention(V32Attention):
    """Its indexer picks pools of tokens, and a query also sees the pool that it is filling."""

    summary = "sparse latent attention over pools"

    def index_keys(self, x: Tensor, k: Tensor, documents: Documents, cache: Any) -> Tensor:
        indexer = self.indexer
        logits = nn.functional.linear(x, indexer.index_kpool_compress_gate)
        if cache is not None:
            both = cache.update_indexer(torch.cat([k, logits], -1), self.layer_idx)
            k, logits = both.chunk(2, -1)
        return documents.compress(k, logits, indexer.index_kpool_compress_ape)

    def attend(
        self, q: Tensor, kv: Tensor, index: Index, documents: Documents, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        size, causal = self.indexer.index_kpool, documents.causal
        visible = documents.groups(size).ranges
        pools = index.pick(self.indexer.index_topk // size, visible)
        steps = torch.arange(size, dtype=torch.int32, device=q.device)
        starts = causal.start[..., None] + (pools - visible.start[..., None]) * size
        picks = (starts[..., None] + steps).where(pools[..., None] >= 0, -1).flatten(2)
        pooled = picks.shape[-1]
        if self.indexer.index_kpool_always_select_tail:
            tail = (causal.start + (visible.end - visible.start) * size)[..., None] + steps[:-1]
            picks = torch.cat([picks, tail.where(tail < causal.end[..., None], -1)], -1)
        out, lse = sparse_attention(q, kv, picks, causal, **options)
        if documents.losses is not None:
            target = attention_target(teacher(q, kv, lse, options), picks, causal)
            target = target[..., :pooled].unflatten(-1, (-1, size)).sum(-1)
            kl = indexer_loss(*index, target, pools, visible, **KL)
            out = documents.losses.attach(self.layer_idx, out, kl, kl.detach)
        return out, picks

    def results(self, output: Tensor, picks: Tensor) -> tuple[Tensor | None, ...]:
        return output, None, picks if self.next_skip_topk else None
