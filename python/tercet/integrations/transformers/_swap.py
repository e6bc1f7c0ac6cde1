"""Gives a stock module a new ``forward``, and leaves its parameters and children as they are."""

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

_CLASSES: dict[tuple[type, type], type[nn.Module]] = {}


class Replacement(nn.Module):
    """Methods that :func:`swap` puts in front of a stock class, whose attributes they read.

    Attributes:
        summary: What the module then runs, for the report.
        optional: Whether it only saves time, so that a module it cannot replace is left as it is.
    """

    summary: ClassVar[str]
    optional: ClassVar[bool] = False

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        """Why this class cannot stand in for ``module``, if it cannot."""
        if "forward" in vars(module):
            return "its forward is already replaced, as a device map or a hub kernel does"
        if dropout := getattr(module, "attention_dropout", 0):
            return f"attention_dropout must be 0, got {dropout}"
        for name, parameter in module.named_parameters():
            if hasattr(parameter, "placements") and not name.startswith("mlp."):
                return (
                    f"{name} must be a whole tensor, got a DTensor; patch before FSDP, and keep "
                    "attention out of tensor parallelism"
                )
        return None

    def check(self, obstacle: str | None) -> None:
        """Stops a call if a wrapper has been added since the swap."""
        if obstacle:
            raise ValueError(f"patched {type(self).__name__}: {obstacle}")

    def extra_repr(self) -> str:
        return f"Tercet: {self.summary}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, vars(self)


def swap(module: nn.Module, replacement: type[Replacement]) -> None:
    module.__class__ = _combined(replacement, type(module))


def wrapped(module: nn.Module, name: str, plain: type[nn.Module]) -> str | None:
    """Why reading a child's weight is not the same as calling the child, if it is not."""
    child = getattr(module, name)
    need = f"{name} must be a plain {plain.__name__}, because its weight is read directly"
    advice = "keep it out of LoRA and quantisation"
    if type(child) is not plain:
        return f"{need}, got {type(child).__module__}.{type(child).__name__}; {advice}"
    weight: Any = child.weight
    if weight.dtype == torch.float64:
        return f"{name} must be bfloat16, float16 or float32, got float64"
    floats = torch.float32, torch.bfloat16, torch.float16
    if type(weight) not in (nn.Parameter, Tensor) or weight.dtype not in floats:
        return f"{need}, got a {type(weight).__name__} of {weight.dtype}; {advice}"
    return None


def _combined(replacement: type[Replacement], stock: type[nn.Module]) -> type[nn.Module]:
    bases = replacement, stock
    if bases not in _CLASSES:
        # FSDP's wrapping policies find layers by the name of their class.
        _CLASSES[bases] = type(stock.__name__, bases, {"__module__": replacement.__module__})
    return _CLASSES[bases]


def _blank(replacement: type[Replacement], stock: type[nn.Module]) -> nn.Module:
    return object.__new__(_combined(replacement, stock))
