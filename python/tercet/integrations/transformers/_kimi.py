"""Kimi Delta Attention, and the dense attention that alternates with it in Kimi Linear."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from tercet.integrations.transformers._documents import Documents
from tercet.integrations.transformers._swap import Replacement, wrapped
from tercet.ops.causal_conv import causal_conv
from tercet.ops.gated_rms_norm import gated_rms_norm
from tercet.ops.kda import kda


class DeltaAttention(Replacement):
    summary = "Kimi Delta Attention"

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        if module.activation not in ("silu", "swish"):
            return f"hidden_act must be 'silu', got {module.activation!r}"
        return super().obstacle(module) or wrapped(module, "conv1d", nn.Conv1d)

    def forward(
        self, hidden_states: Tensor, attention_mask: Documents, cache_params: Any = None, **_: Any
    ) -> Tensor:
        self.check(wrapped(self, "conv1d", nn.Conv1d))
        x, documents, cache = hidden_states, attention_mask, cache_params
        if documents.padded:  # zeros before a document leave the state at zero
            x = x.where(documents.live[..., None], 0)
        offsets = None
        if documents.packed:
            x, offsets = x.flatten(0, 1)[None], documents.offsets
        inputs = [self.q_proj(x), self.k_proj(x), self.v_proj(x)]
        *earlier, state = self.recall(cache, inputs)

        heads = self.num_heads, self.head_dim
        weights = self.conv1d.weight.squeeze(1).chunk(3)
        q, k, v = (
            causal_conv(new, weight, activation="silu", offsets=offsets, initial_state=old)[0]
            for new, weight, old in zip(inputs, weights, earlier, strict=True)
        )
        forget = self.forget_gate
        bound = getattr(forget, "safe_gate_lower_bound", None)
        gate: dict[str, Any] = {"gate": "softplus"}
        if bound is not None:
            gate = {"gate": "bounded", "lower_bound": bound}
        out, state = kda(
            torch.unflatten(q, -1, heads),
            torch.unflatten(k, -1, heads),
            torch.unflatten(v, -1, heads),
            forget.f_b_proj(forget.f_a_proj(x)).unflatten(-1, heads),
            self.b_proj(x),
            offsets=offsets,
            initial_state=state,
            output_final_state=cache is not None,
            normalize=True,
            a_log=forget.A_log.flatten(),
            dt_bias=forget.dt_bias,
            beta_limit=1.0,
            **gate,
        )
        if cache is not None:
            width = self.conv_kernel_size
            latest = torch.cat([part[:, -width:] for part in inputs], -1).mT
            cache.update_conv_state(latest, self.layer_idx, conv_kernel_size=width)
            cache.update_recurrent_state(state, self.layer_idx)
        logits = self.g_b_proj(self.g_a_proj(x)).unflatten(-1, heads)
        out = gated_rms_norm(out, logits, self.o_norm.weight, eps=self.o_norm.variance_epsilon)
        output: Tensor = self.o_proj(out.reshape(*hidden_states.shape[:2], -1))
        return output

    def recall(self, cache: Any, inputs: list[Tensor]) -> list[Tensor | None]:
        """The three convolutions' states and the delta rule's, copied: the cache overwrites."""
        if cache is None or not cache.has_previous_state(self.layer_idx):
            return [None] * 4
        layer = cache.layers[self.layer_idx]
        tokens = layer.conv_states[0].mT[:, -self.conv_kernel_size :][:, 1:]
        earlier = (part.to(inputs[0].dtype, copy=True) for part in tokens.chunk(3, -1))
        return [*earlier, layer.recurrent_states[0].clone()]


class DenseAttention(Replacement):
    """PyTorch's attention on each document: without picks, absorbing would triple the work."""

    summary = "PyTorch's dense attention, by document"

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Documents,
        past_key_values: Any = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        x, documents = hidden_states, attention_mask
        if self.q_lora_rank is None:
            q = self.q_proj(x)
        else:
            q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        q = q.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
        rows = self.kv_a_proj_with_mqa(x)[:, None]
        kv, shared = rows.split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        kv = self.kv_a_layernorm(kv)
        if past_key_values is not None:
            kv, shared = past_key_values.update(kv, shared, self.layer_idx)
        k, v = self.expand_kv(kv, shared)
        out = _by_document(q, k, v, documents, self.scaling)
        return self.o_proj(out.reshape(*x.shape[:2], -1)), None


def _by_document(q: Tensor, k: Tensor, v: Tensor, documents: Documents, scale: float) -> Tensor:
    """Takes ``[B, H, T, D]``, and returns the tokens in order, each with its heads."""
    if documents.past:
        keys, ranges = torch.arange(documents.total, device=q.device), documents.causal
        start, end = ranges.start[:, None, :, None], ranges.end[:, None, :, None]
        mask = (keys >= start) & (keys < end.clamp(min=1))  # a row of no keys could give NaN
        return scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2)
    if not (documents.padded or documents.packed):
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale).transpose(1, 2)
    pieces = (x.transpose(1, 2).flatten(0, 1)[None].split(documents.lengths, 1) for x in (q, k, v))
    outs = [
        scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True, scale=scale
        ).transpose(1, 2)
        for q, k, v in zip(*pieces, strict=True)
    ]
    return torch.cat(outs, 1)
