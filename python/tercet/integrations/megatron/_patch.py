"""Finds the modules to swap, and swaps them. Megatron is imported by the first call."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

# The seams are private, and move between releases.
_RELEASE = 0, 21


@dataclass(frozen=True)
class Report:
    """What :func:`patch` changed. Print it for a summary.

    Attributes:
        swapped: What each swapped module now runs, by the module's name. In a list of chunks, a
            name starts with the index of its chunk.
    """

    swapped: dict[str, str]

    def __str__(self) -> str:
        lines = [f"{count} x {what}" for what, count in Counter(self.swapped.values()).items()]
        return "\n  ".join(["Tercet patched Megatron-Core:", *(lines or ["nothing in this stage"])])


def patch(
    model: nn.Module | Sequence[nn.Module], *, attention: bool = True, mhc: bool = True
) -> Report:
    """Makes a Megatron-Core model run on Tercet's kernels, in place.

    Parameters, checkpoints and the config stay as they are. Call it on every rank, before CUDA
    graphs are captured.

    Args:
        model: A model or any part of one, or a pipeline stage's list of chunks.
        attention: Whether to swap each ``DSAttention``: top-k, attention and the indexer's loss.
        mhc: Whether to swap each ``HyperConnectionModule``.

    Raises:
        ValueError: With the reason, if the model cannot be patched. It is then left unchanged.
    """
    if isinstance(model, Sequence) and all(isinstance(chunk, nn.Module) for chunk in model):
        model = nn.ModuleList(model)
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"patch: model must be a torch.nn.Module or a list of them, got {type(model).__name__}"
        )
    _check_release()
    from tercet.integrations.megatron import _attention, _streams

    kinds: list[Any] = [_attention.SparseAttention] * attention + [_streams.HyperConnection] * mhc
    swaps = {}
    for name, module in model.named_modules():
        if attention and (reason := _attention.other_kind(module)):
            raise ValueError(
                f"patch: cannot swap {name or 'the model'}: {reason}; attention=False leaves it"
            )
        for kind in kinds:
            if isinstance(module, kind.__base__):
                if reason := _obstacle(module, kind):
                    raise ValueError(f"patch: cannot swap {name or 'the model'}: {reason}")
                swaps[name] = module, kind
    if not swaps and not _is_pipeline_stage(model):
        wanted = " or ".join(kind.__base__.__name__ for kind in kinds)
        raise ValueError(f"patch: model must hold a {wanted or 'kind of module to swap'}, got none")

    for module, kind in swaps.values():
        module.__class__ = kind
    if mhc:
        _streams.hand_streams_through(model)
    return Report({name: kind.summary for name, (_, kind) in swaps.items()})


def _check_release() -> None:
    from megatron.core import package_info

    if package_info.VERSION[:2] != _RELEASE:
        raise ValueError(
            f"patch: megatron-core must be {_RELEASE[0]}.{_RELEASE[1]}, "
            f"got {package_info.__version__}"
        )


def _obstacle(module: nn.Module, kind: Any) -> str | None:
    cls = type(module)
    if cls is kind:
        return "it is already patched"
    if cls is not kind.__base__:
        return f"it must be Megatron's own class, got {cls.__module__}.{cls.__name__}"
    if "forward" in vars(module):
        return "its forward is already replaced"
    reason: str | None = kind.obstacle(module)
    return reason


def _is_pipeline_stage(model: nn.Module) -> bool:
    """A stage may hold only the embedding, or only layers of other kinds."""
    configs = (getattr(module, "config", None) for module in model.modules())
    return any(getattr(config, "pipeline_model_parallel_size", 1) > 1 for config in configs)
