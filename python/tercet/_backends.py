"""Launches native operators, and reports which backend they take."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from tercet._library import native

# In the order of the C++ enum tercet::Backend.
_BACKENDS = (None, "sm90", "cuda", "cpu")


class BackendWarning(UserWarning):
    """A call on a Hopper card could not take the ``sm90`` kernels."""


@dataclass(frozen=True)
class Plan:
    """The backend that one operator call takes, why, and the scratch memory it needs."""

    operator: str
    backend: str
    reason: str
    workspace_bytes: int


class _Planned(Exception):
    """Carries a plan out of a call that :func:`explain` stops before it launches."""


# Backward passes run on autograd's threads, so recordings are per process.
_recordings: dict[int, list[Plan]] = {}
_explaining = ContextVar("explaining", default=False)

Launch = tuple[Any, ...]  # the arguments of `launch`
_launches: ContextVar[list[Launch] | None] = ContextVar("launches", default=None)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """Says which backend ``function(*args, **kwargs)`` would take and why, without running it.

    For a function that launches several operators, the answer is about the first.
    """
    token = _explaining.set(True)
    try:
        function(*args, **kwargs)
    except _Planned as stopped:
        plan: Plan = stopped.args[0]
        return plan
    finally:
        _explaining.reset(token)
    raise ValueError(f"explain: function must call a Tercet operator, got {function!r}")


@contextmanager
def record_backends() -> Iterator[list[Plan]]:
    """Collects the plan of every operator launched inside the block, backward passes included."""
    plans: list[Plan] = []
    _recordings[id(plans)] = plans
    try:
        yield plans
    finally:
        del _recordings[id(plans)]


@contextmanager
def noting_launches() -> Iterator[list[Launch]]:
    """Collects this thread's calls of :func:`launch` inside the block."""
    launches: list[Launch] = []
    token = _launches.set(launches)
    try:
        yield launches
    finally:
        _launches.reset(token)


@functools.cache
def _entry_point(operator: str) -> Any:
    return native.get_function(operator)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, BackendWarning, stacklevel=2)


def launch(
    operator: str, backend: str | None, device: torch.device, *fields: Any, run: bool = True
) -> None:
    """Checks, plans and runs a native operator; ``fields`` follow the order of its C++ struct.

    With ``run=False`` it stops after the plan.
    """
    if backend not in _BACKENDS:
        raise ValueError(
            f"{operator}: backend must be None, 'sm90', 'cuda' or 'cpu', got {backend!r}"
        )
    if (launches := _launches.get()) is not None:
        launches.append((operator, backend, device, *fields))
    call = _entry_point(operator)
    options = (
        _BACKENDS.index(backend),
        torch._C._get_deterministic_algorithms(),
        torch.get_num_threads(),
    )
    if _recordings or _explaining.get() or not run:
        plan, _ = _parse(operator, call(False, *options, *fields))
        if _explaining.get():
            raise _Planned(plan)
        for plans in list(_recordings.values()):
            plans.append(plan)
    # An answer means that the call has not run: it misses sm90, or found no memory.
    if run and (answer := call(True, *options, *fields)):
        plan, missed_sm90 = _parse(operator, answer)
        if missed_sm90:
            _warn_once(f"{operator} takes the slower cuda backend: {plan.reason}")
        call(_workspace(plan.workspace_bytes, device), *options, *fields)


def _parse(operator: str, answer: str) -> tuple[Plan, bool]:
    backend, reason, workspace_bytes, missed_sm90 = answer.split("\n")
    return Plan(operator, backend, reason, int(workspace_bytes)), bool(missed_sm90)


def _workspace(size_bytes: int, device: torch.device) -> torch.Tensor:
    return torch.empty(size_bytes, dtype=torch.uint8, device=device)
