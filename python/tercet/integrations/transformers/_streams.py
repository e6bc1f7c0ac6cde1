"""The hyper-connections of DeepSeek-V4 and GLM-5-Next, and the decoder layers that use them."""

from typing import Any

from torch import Tensor

from tercet.integrations.transformers._swap import Replacement
from tercet.ops.mhc import MhcPreOutput, mhc_head, mhc_post, mhc_post_pre, mhc_pre


class HyperConnection(Replacement):
    summary = "mHC"

    def forward(self, x: Tensor, *branch: Tensor) -> MhcPreOutput:
        """Starts a branch, after ending the one whose ``h_out, h_post, h_res`` are given."""
        operator: Any = mhc_post_pre if branch else mhc_pre
        settings = {"eps": self.hc_eps, "norm_eps": self.input_norm.eps}
        started: MhcPreOutput = operator(
            x,
            *branch,
            self.fn,
            self.scale,
            self.base,
            iterations=self.hc_sinkhorn_iters,
            **settings,
        )
        return started


class HyperHead(Replacement):
    summary = "mHC's final collapse"

    def forward(self, x: Tensor) -> Tensor:
        parameters = self.hc_fn, self.hc_scale, self.hc_base
        return mhc_head(x, *parameters, eps=self.eps, norm_eps=self.input_norm.eps)


class _Layer(Replacement):
    summary = "mHC's mixing of streams"

    def finish(self, first: MhcPreOutput, attended: Tensor, **mlp_arguments: Any) -> Tensor:
        """Ends the attention's branch, and runs the MLP's."""
        dtype = first.streams.dtype
        second = self.ffn_hc(first.streams, attended.to(dtype), first.h_post, first.h_res)
        out = self.mlp(self.post_attention_layernorm(second.h_in), **mlp_arguments)
        return mhc_post(second.streams, out.to(dtype), second.h_post, second.h_res)


class V4Layer(_Layer):
    def forward(self, hidden_states: Tensor, input_ids: Tensor | None = None, **kw: Any) -> Tensor:
        first = self.attn_hc(hidden_states)
        attended, _ = self.self_attn(self.input_layernorm(first.h_in), **kw)
        return self.finish(first, attended, input_ids=input_ids)


class Glm5NextLayer(_Layer):
    def forward(
        self, hidden_states: Tensor, past_key_values: Any = None, **kw: Any
    ) -> tuple[Tensor, Tensor | None]:
        first = self.attn_hc(hidden_states)
        x, picks = self.input_layernorm(first.h_in), None
        if self.block_type == "linear_attention":
            attended = self.self_attn(x, cache_params=past_key_values, **kw)
        else:
            attended, _, picks = self.self_attn(x, past_key_values=past_key_values, **kw)
        return self.finish(first, attended), picks
