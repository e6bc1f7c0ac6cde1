"""Carries the indexers' KL from the layers to the model's loss, and its gradient back.

A checkpointed layer can return nothing but its output, so each KL rides on that output. Its
upstream gradient comes by a side door: the total is tied to the model's last hidden state, so
autograd reaches it first, and it leaves its gradient for the layers. Loss scaling and gradient
accumulation thus apply as to any loss.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Losses:
    """The KLs of one forward pass, by layer, each summed over tokens."""

    def __init__(self) -> None:
        self._values: dict[int, Tensor] = {}
        self._gradients: dict[int, Tensor] = {}

    def attach(self, layer: int, out: Tensor, term: Tensor, value: Callable[[], Tensor]) -> Tensor:
        """``out``, whose backward also differentiates ``term``. Recomputation skips ``value``."""
        if layer not in self._values:
            with torch.no_grad():
                self._values[layer] = value()
        attached: Tensor = _Attach.apply(out, term, self._gradients, layer)
        return attached

    def total(self, hidden: Tensor) -> Tensor:
        """The sum over layers. ``hidden`` must depend on every attached output."""
        total: Tensor = _Total.apply(hidden, self._values, self._gradients)
        return total


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, out: Tensor, term: Tensor, gradients: dict[int, Tensor], layer: int
    ) -> Tensor:
        ctx.gradients, ctx.layer = gradients, layer
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_term = ctx.gradients.pop(ctx.layer, None)
        if d_term is None:
            warnings.warn(
                "the indexers are not learning: this loss leaves out their KL. Pass labels to the "
                "model and use its loss, or add indexer_kl(model) to your own",
                stacklevel=1,
            )
            d_term = d_out.new_zeros((), dtype=torch.float32)  # DDP waits for every gradient
        return d_out, d_term, None, None


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, values: dict[int, Tensor], gradients: dict[int, Tensor]
    ) -> Tensor:
        ctx.layers, ctx.gradients = list(values), gradients
        ctx.zero = hidden.new_zeros(()).expand_as(hidden)
        return torch.stack(list(values.values())).sum()

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        ctx.gradients.update(dict.fromkeys(ctx.layers, d_total))
        return ctx.zero, None, None


class IndexerTraining:
    """A model's latest KL, and the weight with which it joins the loss."""

    def __init__(self, weight: float) -> None:
        self.weight = weight
        self.kl: Tensor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexerTraining, (self.weight,)  # a copy of the model has had no forward pass

    def loss(
        self, stock: Callable[..., Tensor], logits: Tensor, labels: Tensor, *args: Any, **kw: Any
    ) -> Tensor:
        """The ``stock`` loss function's result, and the weighted KL."""
        loss = stock(logits, labels, *args, **kw)
        if self.kl is None:
            return loss
        kl = self.weight * self.kl
        if (items := kw.get("num_items_in_batch")) is not None:
            # The stock loss is then this micro-batch's share of a mean, so the KL must be too.
            targets = labels[..., 1:] if kw.get("shift_labels") is None else kw["shift_labels"]
            kl = kl * (targets != kw.get("ignore_index", -100)).sum() / items
        return loss + kl
