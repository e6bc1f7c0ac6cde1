"""A transformers model with random weights, and the truth about its first tokens."""

import copy
import gc
import importlib
import inspect
import math
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from tercet.cli.bench.problem import Check, Passes, Problem, relative_error

_LAYERS, _EXPERTS = 2, 8
_SAMPLED_ELEMENTS = 2**14  # of each gradient: a whole copy would take memory from the step


@dataclass(frozen=True)
class Model:
    """Its ``settings`` change transformers' config.

    In the first ``checked`` tokens an indexer picks every key, so rounding cannot change its picks.
    """

    model_type: str
    settings: dict[str, Any] = field(hash=False)
    checked: int = 2048


@dataclass(frozen=True)
class Training:
    model: Model
    tokens: int

    def __str__(self) -> str:
        return (
            f"{self.model.model_type}, {_LAYERS} layers, {_EXPERTS} experts, {self.tokens} tokens"
        )

    def build(self, device: torch.device) -> "ModelProblem":
        if (self.model, device) not in _weights:
            _weights.clear()
            _weights[self.model, device] = Weights(self.model, device)
            gc.collect()  # the previous model, and this one's fp32 copy
        return ModelProblem(_weights[self.model, device], self.tokens)


class Weights:
    """One set of parameters, which the stock and the patched model share at every length.

    Attributes:
        ids: The tokens that begin every sequence: the checked ones, and the last one's target.
        losses, gradients: The stock model's in fp32, on those tokens alone.
    """

    def __init__(self, model: Model, device: torch.device) -> None:
        transformers = importlib.import_module("transformers")
        patch = importlib.import_module("tercet.integrations.transformers").patch
        settings = model.settings | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
        config = transformers.AutoConfig.for_model(
            model.model_type, num_hidden_layers=_LAYERS, num_local_experts=_EXPERTS, **settings
        )
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        with device:
            self._stock = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
        self._stock.gradient_checkpointing_enable({"use_reentrant": False})
        for name, table in self._stock.named_buffers():
            if name.endswith("tid2eid"):  # V4's experts for each token, which start as all zeros
                table.copy_(torch.rand(len(table), _EXPERTS).argsort()[:, : table.shape[1]])
        self.patched = self.stock("grouped_mm", fla=True)
        patch(self.patched)
        self.trained = _trained(self.patched)

        self.ids = torch.randint(config.vocab_size, (1, model.checked + 1), device=device)
        exact = self.stock("eager", shared=False).float()
        losses = _losses(exact, self.ids)
        self.losses = losses.detach()
        self.gradients = _sampled_gradients(losses, _trained(exact))

    def stock(self, experts: str, *, fla: bool = False, shared: bool = True) -> Any:
        """The unpatched model with this implementation of its experts."""
        same = {id(parameter): parameter for parameter in self._stock.parameters()}
        model = copy.deepcopy(self._stock, same if shared else None)
        model.set_experts_implementation(experts)
        if not fla:
            _without_fla(model)
        return model


_weights: dict[tuple[Model, torch.device], Weights] = {}  # the latest, for the next length


class ModelProblem(Problem):
    """The result is each token's loss. The model is causal, so a prefix can be checked alone."""

    limits = 5e-3, 5e-2

    def __init__(self, weights: Weights, tokens: int) -> None:
        self.weights, self.leaves = weights, list(weights.trained.values())
        self.is_fp32 = self.leaves[0].dtype == torch.float32
        self._checked = weights.losses.shape[1]
        vocabulary, device = weights.patched.config.vocab_size, weights.ids.device
        generator = torch.Generator().manual_seed(0)
        rest = torch.randint(vocabulary, (1, tokens - self._checked), generator=generator)
        self._ids = torch.cat([weights.ids, rest.to(device)], 1)

    def losses(self, model: Any) -> Tensor:
        return _losses(model, self._ids)

    def run(self, backend: str | None) -> Tensor:
        return self.losses(self.weights.patched)

    def reference(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.weights.losses.double()

    def flops(self, passes: Passes) -> None:
        return None

    def traffic_bytes(self, passes: Passes) -> None:
        return None

    def check_output(self, out: Tensor) -> Check:
        error = relative_error(out[:, : self._checked], self.reference({}))
        limit = 1e-4 if self.is_fp32 else self.limits[0]
        return Check(error if out.isfinite().all() else math.inf, limit)

    def check_gradients(self, out: Tensor) -> dict[str, Check]:
        found = _sampled_gradients(out[:, : self._checked], self.weights.trained)
        limit = 1e-4 if self.is_fp32 else self.limits[1]
        return {
            f"d_{part}": Check(relative_error(found[part], expected.double()), limit)
            for part, expected in self.weights.gradients.items()
        }


def _losses(model: Any, ids: Tensor) -> Tensor:
    """The model's own loss, before its mean. The last of ``ids`` is only a target."""
    logits = model(ids[:, :-1], use_cache=False).logits
    return cross_entropy(logits[0].float(), ids[0, 1:], reduction="none")[None]


def _trained(model: Any) -> dict[str, Tensor]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def _sampled_gradients(losses: Tensor, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Evenly spaced elements of every gradient, joined for each part of the model."""
    parts: dict[str, list[Tensor]] = {}
    gradients = torch.autograd.grad(losses.sum(), list(parameters.values()))
    for name, gradient in zip(parameters, gradients, strict=True):
        part = next((part for part in ("self_attn", "mlp") if part in name.split(".")), "rest")
        stride = gradient.numel() // _SAMPLED_ELEMENTS | 1  # odd, to visit every column
        parts.setdefault(part, []).append(gradient.flatten()[::stride].float())
    return {part: torch.cat(samples) for part, samples in parts.items()}


def _without_fla(model: Any) -> None:
    """Keeps a model on transformers' own KDA, which it leaves wherever FLA is installed."""
    module, name = inspect.getmodule(model), "chunk_kimi_delta_attention"
    if hasattr(module, name):
        own = mock.patch.object(module, name, inspect.unwrap(getattr(module, name)))
        for layer in model.model.layers:
            layer.self_attn.forward = own(layer.self_attn.forward)
