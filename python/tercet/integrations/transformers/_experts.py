"""A mixture's routed experts: the stock grouped products, with fewer passes around them.

Each pair of a token and one of its experts has a row, and the rows are sorted by expert. The stock
code masks, widens, weights and reorders these rows, which takes about as long as the products. Here
only a gather and a sum touch them, and the router's weights scale the narrower activations.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch.utils.checkpoint import checkpoint
from transformers.integrations.moe import _grouped_mm

from tercet.integrations.transformers._swap import Replacement


class _Routes(NamedTuple):
    tokens: Tensor  #: ``[T * K]``: each row's token.
    rows: Tensor  #: ``[T, K]``: each token's rows.


class _Spread(torch.autograd.Function):
    """Copies each token to its rows. Autograd's own backward would sort them or use atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, routes: _Routes) -> Tensor:
        ctx.routes = routes
        return x.index_select(0, routes.tokens)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor, None]:
        return _Collect.apply(d_rows, ctx.routes), None


class _Collect(torch.autograd.Function):
    """Sums each token's rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, routes: _Routes) -> Tensor:
        ctx.routes = routes
        return embedding_bag(routes.rows, rows, mode="sum")

    @staticmethod
    def backward(ctx: Any, d_x: Tensor) -> tuple[Tensor, None]:
        return _Spread.apply(d_x, ctx.routes), None


class Experts(Replacement):
    summary = "grouped experts with fewer copies"
    optional = True

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        all_here = self.num_experts == self.config.num_local_experts
        if self.config._experts_implementation != "grouped_mm" or not all_here:
            stock: Tensor = super().forward(hidden_states, top_k_index, top_k_weights)
            return stock
        experts, pairs = top_k_index.flatten().sort(stable=True)
        rows = torch.empty_like(pairs).scatter_(0, pairs, _count(len(pairs), pairs))
        routes = _Routes(pairs // top_k_index.shape[1], rows.view_as(top_k_index))
        ends = torch.searchsorted(
            experts, _count(self.num_experts, experts), right=True, out_int32=True
        )

        def project(x: Tensor, weight: Tensor) -> Any:
            return _grouped_mm(_Spread.apply(x, routes), weight.mT, ends)

        # The backward gathers the wide rows again, and stops short of repeating their product.
        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
        x = self._apply_gate(checkpoint(project, hidden_states, self.gate_up_proj, **options))
        x = x * top_k_weights.flatten().gather(0, pairs).to(x.dtype)[:, None]
        out: Tensor = _Collect.apply(_grouped_mm(x, self.down_proj.mT, ends), routes)
        return out.to(hidden_states.dtype)


class Mixture(Replacement):
    """A checkpoint repeats a layer only up to its last product, so the largest goes last."""

    summary = "shared experts before the routed ones"
    optional = True

    def forward(self, hidden_states: Tensor) -> Tensor:
        shared = self.shared_experts(hidden_states)
        _, weights, choices = self.gate(hidden_states)
        routed: Tensor = self.experts(hidden_states.flatten(0, -2), choices, weights)
        return routed.view_as(hidden_states).add(shared)


def _count(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, dtype=like.dtype, device=like.device)
