"""Runs the public functions on DTensors. See docs/dtensor.md.

A rule is a function, named after its operator, that says which axis each dimension of each tensor
lies along. :class:`Shards` does the rest. Rules wrap the public functions, not the registered ops,
because masks, dropout and means depend on where a shard lies, which an op's sharding cannot say.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from tercet.parallel._dtensor import dsa, hyper_parallel, kda, mhc, rope
from tercet.parallel._dtensor.call import RULES, Call

__all__ = ["dispatch", "dsa", "hyper_parallel", "kda", "mhc", "rope"]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def dispatch(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """``function(*args, **kwargs)``, by its rule."""
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{function.__name__}: {error}") from None
    bound.apply_defaults()
    return RULES[function.__name__](Call(function, bound.arguments))
