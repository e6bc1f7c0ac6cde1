"""Megatron's ``HyperConnectionModule`` on the mHC kernels. Streams are ``[s, b, n C]``."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer.hyper_connection import (
    HyperConnectionModule,
    HyperConnectionResidualConnection,
    _resolve_mhc_checkpoint,
)
from megatron.core.utils import ensure_params_ready
from torch import Tensor, nn

import tercet


class HyperConnection(HyperConnectionModule):
    """Replaces the steps under the stock ``forward`` and ``fused_h_res_h_post_bda``.

    The streams keep their type under autocast, as they do in Megatron.
    """

    summary = "mHC"

    def obstacle(self) -> str | None:
        if self.sinkhorn_eps != self.compute_h_eps:
            return (
                f"sinkhorn_eps must be compute_h_eps, {self.compute_h_eps}, got {self.sinkhorn_eps}"
            )
        return None

    def _forward_normal(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        ensure_params_ready((self.mapping_proj.weight,))
        with torch.autocast(hidden_states.device.type, enabled=False):
            pre = tercet.mhc_pre(
                hidden_states.unflatten(-1, (self.n, -1)),
                self.mapping_proj.weight,
                torch.cat([self.alpha_pre, self.alpha_post, self.alpha_res]),
                self.bias,
                iterations=self.sinkhorn_iterations,
                eps=self.sinkhorn_eps,
                norm_eps=self.norm_eps,
                variant="deepseek" if self.config.mhc_norm_eps_inside_sqrt else "megatron",
            )
        return pre.h_in, pre.h_res, pre.h_post, pre.streams.flatten(-2)

    def _forward_with_checkpoint(
        self,
        hidden_states: Tensor,
        manager: Any = None,
        *,
        checkpoint_fn: Callable[..., Any] | None = None,
    ) -> tuple[Tensor, ...]:
        """The checkpoint frees what it returns, so that must not include a view of its input."""
        checkpoint = _resolve_mhc_checkpoint(manager, checkpoint_fn)
        return *checkpoint(lambda x: self._forward_normal(x)[:3], hidden_states), hidden_states

    def _compute_write(
        self,
        h_res: Tensor,
        streams: Tensor,
        h_post: Tensor,
        x: Tensor,
        bias: Tensor | None,
        *,
        dropout_prob: float,
        training: bool,
        fused: bool,
    ) -> Tensor:
        h_out = (x if bias is None else x + bias).to(streams.dtype)
        if not (dropout_prob and training):
            return self._post(streams, h_out, h_post, h_res)
        # Each stream drops its own elements of the branch's output, which post cannot express.
        spread = (h_post.to(h_out.dtype).unsqueeze(-1) * h_out.unsqueeze(-2)).flatten(-2)
        mixed = self._post(streams, torch.zeros_like(h_out), h_post.detach(), h_res)
        return mixed + nn.functional.dropout(spread, dropout_prob)

    def _post(self, streams: Tensor, h_out: Tensor, h_post: Tensor, h_res: Tensor) -> Tensor:
        with torch.autocast(streams.device.type, enabled=False):
            x = streams.unflatten(-1, (self.n, -1))
            return tercet.mhc_post(x, h_out, h_post, h_res).flatten(-2)

    def extra_repr(self) -> str:
        return f"Tercet: {self.summary}"


def hand_streams_through(model: nn.Module) -> None:
    """Gives post the streams that pre returns, so that pre's backward adds their two gradients."""
    for module in model.modules():
        if isinstance(module, HyperConnectionResidualConnection):
            module.use_input_residual = False
