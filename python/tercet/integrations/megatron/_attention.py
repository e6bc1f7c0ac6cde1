"""Megatron's ``DSAttention``, made to call Tercet's kernel backend and nothing else."""

import copy
from typing import Any

import torch
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.experimental_attention_variant import dsa_kernels
from megatron.core.transformer.experimental_attention_variant.dsa import DSAttention
from torch import Tensor, nn

from tercet.integrations.megatron import _kernels

dsa_kernels._BACKEND_MODULE_NAME_BY_BACKEND["tercet"] = _kernels.__name__

# By name, because their modules are slow to import.
_OTHER_KINDS = {
    "CompressedSparseAttention": "DeepSeek-V4's compressed attention is not supported",
    "DSGQACoreAttention": "DSA over grouped-query attention is not supported",
}


def other_kind(module: nn.Module) -> str | None:
    """Why a module is refused, if it is a sparse attention that takes no kernel backend."""
    names = (cls.__name__ for cls in type(module).__mro__)
    return next((_OTHER_KINDS[name] for name in names if name in _OTHER_KINDS), None)


class SparseAttention(DSAttention):
    """Runs the stock ``forward``, with its gathers, masks and logging, on a copy of the layer.

    Only that copy's config names the backend. The model's config is shared and saved, and Megatron
    rejects a name that it does not know.

    A layer that shares its picks would skip the one hook that can take a dense loss. So the copy
    shares nothing, and its picks are stored from here.
    """

    summary = "sparse attention"

    def obstacle(self) -> str | None:
        if (pool := self.config.dsa_indexer_kpool) != 1:
            return f"dsa_indexer_kpool must be 1, got {pool}; attention=False leaves it"
        return None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor | None,
        attention_mask: Tensor | None,
        x: Tensor,
        qr: Tensor,
        position_ids: Tensor | None = None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
        up_v_weight: Tensor | None = None,
    ) -> Tensor:
        if reason := self._refusal(value, attn_mask_type, attention_bias, up_v_weight):
            raise ValueError(f"patched DSAttention: {reason}")
        layer = copy.copy(self)
        layer.config = copy.copy(self.config)
        layer.config.dsa_kernel_backend, layer.config.attention_backend = "tercet", AttnBackend.auto
        layer.index_share = self.skip_topk
        arguments = query, key, value, attention_mask, x, qr, position_ids, attn_mask_type, None
        output: Tensor = DSAttention.forward(layer, *arguments, packed_seq_params, up_v_weight)
        if self.index_share and not self.skip_topk:
            shared = self._get_index_share_topk_holder(packed_seq_params, attention_mask)
            shared[self.layer_number] = layer.config.tercet_picks
        return output

    def _refusal(
        self, value: Tensor | None, mask_type: Any, bias: Tensor | None, up_v_weight: Tensor | None
    ) -> str | None:
        if value is not None or up_v_weight is None:
            return (
                "it needs absorbed MLA, with up_v_weight and no value; use AbsorbedMLASelfAttention"
            )
        if getattr(mask_type, "name", None) != "causal":
            return f"attn_mask_type must be causal, got {mask_type}; pack with packed_seq_params"
        if bias is not None:
            return f"attention_bias must be None, got a tensor of shape {list(bias.shape)}"
        if self.config.deterministic_mode and not torch.are_deterministic_algorithms_enabled():
            return "deterministic_mode needs torch.use_deterministic_algorithms(True)"
        return None

    def extra_repr(self) -> str:
        return f"Tercet: {self.summary}"
