"""DeepSeek-V4's attention: a window, compressed keys and sinks under one softmax."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicSlidingWindowLayer

from tercet.integrations.transformers._documents import Documents
from tercet.integrations.transformers._mla import Turn
from tercet.integrations.transformers._picking import Index, attend_to_picks
from tercet.integrations.transformers._swap import Replacement
from tercet.ops.norm_rope import norm_rope
from tercet.ops.sparse_attention import KeySet, sparse_attention


class CompressedCache(DynamicSlidingWindowLayer):  # type: ignore[misc]
    """A layer's window and, for each compressor, its latest inputs and all of its keys.

    The stock cache cannot serve: its groups start at the same token in every row, whatever the
    padding, and it does not follow a beam search.
    """

    is_croppable = False

    def __init__(self, sliding_window: int) -> None:
        super().__init__(sliding_window)
        self.compressors: dict[str, tuple[Tensor, ...]] = {}

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().reorder_cache(beam_idx)
        self._map(lambda x: x[beam_idx.to(x.device)])

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        self._map(lambda x: x[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        super().batch_repeat_interleave(repeats)
        self._map(lambda x: x.repeat_interleave(repeats, 0))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise ValueError("patched model: a cache of compressed keys cannot be cropped")

    def _map(self, change: Callable[[Tensor], Tensor]) -> None:
        self.compressors = {k: tuple(map(change, v)) for k, v in self.compressors.items()}


class V4Attention(Replacement):
    summary = "attention to a window and compressed keys"

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: dict[str, Turn],
        attention_mask: Documents,
        past_key_values: Any = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        x, documents, cache = hidden_states, attention_mask, past_key_values
        cos, sin = position_embeddings[self.rope_layer_type]
        turn = cos.float(), sin.float()
        query = self.q_a_norm(self.q_a_proj(x))
        q = self.q_b_proj(query).unflatten(-1, (self.num_heads, -1))
        q = norm_rope(q, *turn, eps=self.q_b_norm.eps)
        kv = norm_rope(self.kv_norm(self.kv_proj(x))[:, :, None], *turn).squeeze(2)
        memory = None
        if cache is not None:
            memory = None if self.compressor is None else self.memory(cache)
            kv = cache.update(kv[:, None], kv[:, None, :, :0], self.layer_idx)[0].squeeze(1)
        window = documents.window(self.sliding_window, kv.shape[1])
        options = {"scale": self.scaling, "sinks": self.sinks}

        if self.compressor is None:
            out = sparse_attention(q, kv, None, window, **options)[0]
        else:
            options["extra_keys"] = KeySet(kv, ranges=window)
            keys = _compressed(self.compressor, x, documents, memory, "attention").to(q.dtype)
            ranges = documents.groups(self.compressor.compress_rate).ranges
            if (indexer := getattr(self.compressor, "indexer", None)) is None:
                out = sparse_attention(q, keys, None, ranges, **options)[0]
            else:
                index = _index(indexer, x.detach(), query.detach(), turn, documents, memory)
                out = attend_to_picks(
                    q,
                    keys,
                    index,
                    indexer.index_topk,
                    ranges,
                    documents.losses,
                    self.layer_idx,
                    options,
                )[0]
        out = norm_rope(out, *turn, inverse=True).reshape(*x.shape[:2], self.config.o_groups, -1)
        return self.o_b_proj(self.o_a_proj(out).flatten(2)), None

    def memory(self, cache: Any) -> CompressedCache:
        """This layer's part of the cache, which takes the stock one's place on first use."""
        layer = cache.layers[self.layer_idx]
        if not isinstance(layer, CompressedCache):
            if layer.get_seq_length():
                raise ValueError("patched model: past_key_values was filled by an unpatched model")
            layer = cache.layers[self.layer_idx] = CompressedCache(self.sliding_window)
        return layer


def _index(
    indexer: Any,
    x: Tensor,
    query: Tensor,
    turn: Turn,
    documents: Documents,
    memory: CompressedCache | None,
) -> Index:
    q = norm_rope(indexer.q_b_proj(query).unflatten(-1, (indexer.num_heads, -1)), *turn)
    k = _compressed(indexer, x, documents, memory, "indexer")
    return Index.scaled(q, k, indexer.scorer.weights_proj, x)


def _compressed(
    compressor: Any, x: Tensor, documents: Documents, memory: CompressedCache | None, name: str
) -> Tensor:
    """All of a compressor's keys. Only those that earlier calls left unfinished are computed."""
    ratio = compressor.compress_rate
    groups, finished = documents.groups(ratio), documents.past // ratio
    values, logits = compressor.kv_proj(x), compressor.gate_proj(x)
    earlier = None
    if memory is not None and documents.past:
        old_values, old_logits, earlier = memory.compressors[name]
        values, logits = torch.cat([old_values, values], 1), torch.cat([old_logits, logits], 1)
    overlap = values.shape[-1] > compressor.head_dim
    keys = documents.compress(values, logits, compressor.position_bias, overlap, finished)
    keys = compressor.kv_norm(keys)
    turn = compressor.rotary_emb(x, groups.positions[:, finished:], compressor.rope_layer_type)
    keys = norm_rope(keys[:, :, None], *turn).squeeze(2)
    if earlier is not None:
        keys = torch.cat([earlier[:, :finished], keys], 1)
    if memory is not None:
        # An unfinished key's group starts under two groups back, and may overlap a third.
        latest = (part[:, -3 * ratio :].clone() for part in (values, logits))
        memory.compressors[name] = *latest, keys
    return keys
