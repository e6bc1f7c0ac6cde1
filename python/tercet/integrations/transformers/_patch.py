"""Which modules are swapped in each model, and the swap itself."""

import functools
import math
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tercet.integrations.transformers import _experts, _hooks, _kimi, _mla, _norm, _streams, _v4
from tercet.integrations.transformers._swap import Replacement, swap
from tercet.integrations.transformers._training import IndexerTraining

_SHARED = {"MoE": _experts.Mixture, "Experts": _experts.Experts, "RMSNorm": _norm.Norm}

# For each model type: the prefix of its classes' names, and what replaces each class.
_MODELS: dict[str, tuple[str, dict[str, type[Replacement]]]] = {
    "deepseek_v32": ("DeepseekV32", {"Attention": _mla.V32Attention}),
    "glm_moe_dsa": ("GlmMoeDsa", {"Attention": _mla.GlmAttention}),
    "axk2": ("AXK2", {"Attention": _mla.AxK2Attention}),
    "hy_v4": ("HYV4", {"Attention": _mla.HyV4Attention}),
    "kimi_linear": (
        "KimiLinear",
        {"DeltaAttention": _kimi.DeltaAttention, "Attention": _kimi.DenseAttention},
    ),
    "deepseek_v4": (
        "DeepseekV4",
        {
            "DecoderLayer": _streams.V4Layer,
            "Attention": _v4.V4Attention,
            "HyperConnection": _streams.HyperConnection,
            "HyperHead": _streams.HyperHead,
            "RMSNorm": _norm.V4Norm,
        },
    ),
    "glm5_next": (
        "Glm5NextText",
        {
            "DecoderLayer": _streams.Glm5NextLayer,
            "Attention": _mla.Glm5NextAttention,
            "LinearAttention": _kimi.DeltaAttention,
            "HyperConnection": _streams.HyperConnection,
        },
    ),
}


@dataclass(frozen=True)
class Report:
    """What :func:`patch` changed. Print it for a summary.

    Attributes:
        model_type: As in the model's config.
        swapped: What each swapped module now runs, by the module's name.
        frozen: The names of the indexers' parameters, unless they are being trained.
    """

    model_type: str
    swapped: dict[str, str]
    frozen: tuple[str, ...]

    def __str__(self) -> str:
        lines = [f"{count} x {what}" for what, count in Counter(self.swapped.values()).items()]
        if self.frozen:
            lines.append(f"{len(self.frozen)} indexer parameters frozen")
        return "\n  ".join([f"Tercet patched {self.model_type}:", *lines])


def patch(model: nn.Module, *, train_indexer: bool = False, kl_weight: float = 1.0) -> Report:
    """Makes a transformers model run on Tercet's kernels, in place.

    Parameters and state-dict keys stay as they are. Call it before wrapping the model in DDP or
    FSDP.

    Args:
        train_indexer: Whether the model's loss gains ``kl_weight`` times :func:`indexer_kl` in
            training mode. Otherwise nothing gives the indexers a gradient, so they are frozen.

    Raises:
        ValueError: With the reason, if the model cannot be patched. It is then left unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch: model must be a torch.nn.Module, got {type(model).__name__}")
    if not 0 <= kl_weight < math.inf:
        raise ValueError(f"patch: kl_weight must be finite and at least 0, got {kl_weight}")
    model_type, stack = _find_stack("patch", model)
    if hasattr(stack, "tercet_training"):
        raise ValueError("patch: the model is already patched")
    swaps = _plan(model, model_type, stack)
    indexers = {n: p for n, p in model.named_parameters() if "indexer" in n.split(".")}
    if train_indexer and not indexers:
        raise ValueError(f"patch: train_indexer needs an indexer, and this {model_type} has none")
    if train_indexer and not any(parameter.requires_grad for parameter in indexers.values()):
        warnings.warn(
            "patch: the indexers will not learn until their parameters require gradients. "
            "Adapters such as LoRA freeze them",
            stacklevel=2,
        )

    for module, replacement in swaps.values():
        swap(module, replacement)
    stack.register_forward_pre_hook(_hooks.find_documents, with_kwargs=True)
    stack.tercet_training = IndexerTraining(kl_weight) if train_indexer else None
    if train_indexer:
        stack.register_forward_hook(_hooks.total_losses, with_kwargs=True)
        heads: list[Any] = [m for m in model.modules() if "lm_head" in dict(m.named_children())]
        for head in heads:
            head.loss_function = functools.partial(stack.tercet_training.loss, head.loss_function)
    else:
        for parameter in indexers.values():
            parameter.requires_grad_(False)
    swapped = {name: replacement.summary for name, (_, replacement) in swaps.items()}
    return Report(model_type, swapped, () if train_indexer else tuple(indexers))


def indexer_kl(model: nn.Module) -> Tensor:
    """The latest forward pass's KL(attention || indexer): a sum over layers of means over tokens.

    The model's own loss already includes it. Log it, or add it to a loss that you compute from the
    logits. Its gradient reaches only the indexers.
    """
    training = getattr(_find_stack("indexer_kl", model)[1], "tercet_training", None)
    if training is None:
        raise ValueError("indexer_kl: the model must be patched with train_indexer=True")
    if training.kl is None:
        raise ValueError("indexer_kl: the latest forward pass must have been in training mode")
    kl: Tensor = training.kl
    return kl


def _is_stock(cls: type, model_type: str) -> bool:
    return cls.__module__ == f"transformers.models.{model_type}.modeling_{model_type}"


def _find_stack(caller: str, model: nn.Module) -> tuple[str, Any]:
    types = {f"{prefix}Model": model_type for model_type, (prefix, _) in _MODELS.items()}
    found = [
        (types[cls.__name__], module)
        for module in model.modules()
        for cls in type(module).__mro__
        if cls.__name__ in types and _is_stock(cls, types[cls.__name__])
    ]
    if len(found) != 1:
        raise ValueError(
            f"{caller}: model must hold exactly one of transformers' own {', '.join(_MODELS)}, "
            f"got {len(found)} in {type(model).__module__}.{type(model).__name__}"
        )
    return found[0]


def _plan(
    model: nn.Module, model_type: str, stack: nn.Module
) -> dict[str, tuple[nn.Module, type[Replacement]]]:
    """Each module to swap and its replacement, by name, once none is known to be in the way."""
    prefix, own = _MODELS[model_type]
    replacements = {prefix + name: new for name, new in (_SHARED | own).items()}
    required = {name for name, new in replacements.items() if not new.optional}
    inside, swaps = set(stack.modules()), {}
    for name, module in model.named_modules():
        cls = type(module)
        if module not in inside:
            continue
        if _is_stock(cls, model_type) and cls.__name__ in replacements:
            obstacle = replacements[cls.__name__].obstacle(module)
            if obstacle and cls.__name__ not in required:
                continue
            swaps[name] = module, replacements[cls.__name__]
        elif name.endswith(".self_attn") or any(c.__name__ in required for c in cls.__mro__):
            obstacle = f"it must be transformers' own class, got {cls.__module__}.{cls.__name__}"
        else:
            continue
        if obstacle:
            raise ValueError(f"patch: cannot swap {name}: {obstacle}")
    return swaps
