"""Runs flash-linear-attention's (FLA) ``chunk_kda`` on Tercet's kernels, for all its callers."""

import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tercet.compat.fla import chunk_kda

__all__ = ["disable", "enable", "is_enabled"]

_NEED = "fla.enable: needs fla-core 0.5.2 to 0.6.2"


class _Backend:
    """What FLA's ``BaseBackend`` lacks.

    It has no verifier. FLA answers a verifier's refusal or exception with its own kernels, while an
    exception from the operator itself reaches the caller.
    """

    backend_type = "tercet"
    priority = -1  # ahead of all of FLA's own
    enabled = False  # FLA cannot unregister a backend

    @classmethod
    def is_enabled(cls) -> bool:
        return _Backend.enabled

    def chunk_kda(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        # FLA's results are contiguous, and its callers may hand them to kernels that assume so.
        return tuple(x if x is None else x.contiguous() for x in chunk_kda(*args, **kwargs))


def enable() -> None:
    """Sends every later call of ``fla.ops.kda.chunk_kda`` in this process to Tercet.

    That includes layers and models that already exist. A call that Tercet cannot serve raises an
    error; none goes back to FLA's kernels. See :func:`tercet.compat.fla.chunk_kda` for the options.

    Raises:
        ImportError: FLA is not installed.
        RuntimeError: This FLA has other options, or has been told to ignore its backends.
    """
    try:
        version = importlib.import_module("fla").__version__
        theirs = importlib.import_module("fla.ops.kda").chunk_kda
    except ImportError as error:
        raise ImportError(f"{_NEED}, as in the extra tercet[fla], but: {error}") from error
    names = _parameters(theirs)
    if names != _parameters(chunk_kda)[: len(names)] or "cp_context" not in names:
        raise RuntimeError(f"{_NEED}, got {version}, whose chunk_kda takes {', '.join(names)}")

    dispatcher, register = _seam(version, theirs)
    if dispatcher._DISPATCH_DISABLED:
        raise RuntimeError(
            "fla.enable: FLA must use its backends, but was imported with "
            "FLA_DISABLE_BACKEND_DISPATCH=1"
        )
    register(type("TercetBackend", (_Backend, dispatcher.BaseBackend), {}))
    _Backend.enabled = True


def disable() -> None:
    """Gives later calls back to FLA. Earlier calls' backward passes still run on Tercet."""
    _Backend.enabled = False


def is_enabled() -> bool:
    """Whether FLA's ``chunk_kda`` runs on Tercet now."""
    return _Backend.enabled


def _parameters(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind != each.VAR_KEYWORD]


def _seam(version: str, theirs: Callable[..., Any]) -> tuple[ModuleType, Callable[[type], object]]:
    """FLA's dispatcher, and how to give it a backend class. A second one replaces the first."""
    if version.startswith("0.5."):  # one registry serves all of KDA's functions
        registry = importlib.import_module("fla.ops.kda.backends").kda_registry
        return importlib.import_module("fla.ops.backends"), lambda kind: registry.register(kind())
    dispatcher = importlib.import_module("fla.backends")
    return dispatcher, dispatcher.register(theirs)
