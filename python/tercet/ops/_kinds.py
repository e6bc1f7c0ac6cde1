"""Names a setting of the wrong kind once a call has failed on it, at no cost to other calls."""

import inspect
import re
import typing
from collections.abc import Callable
from types import NoneType
from typing import Any

from torch import Tensor

# For each annotation: what an error calls it, and a method of all that can stand for it.
_KINDS = {
    int: ("an integer", "__index__"),
    float: ("a number", "__float__"),
    bool: ("a bool", "__bool__"),
    str: ("a string", "casefold"),
}


def blame_a_setting(
    error: Exception, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Raises a clearer error in place of Python's or the dispatcher's, if there is one."""
    from_python = isinstance(error, TypeError) and not re.match(r"\w+: ", str(error))
    if not (from_python or str(error).startswith("tercet::")):
        return
    signature = inspect.signature(function)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError:
        return
    operator = "key_ranges" if function.__qualname__.startswith("KeyRanges.") else function.__name__
    for name, value in given.items():
        annotation = signature.parameters[name].annotation
        kind, *others = typing.get_args(annotation) or [annotation]
        if kind not in _KINDS or {*others} - {Tensor, NoneType} or type(value) in others:
            continue
        need, method = _KINDS[kind]
        if not hasattr(value, method):
            got = type(value).__name__
            raise TypeError(f"{operator}: {name} must be {need}, got {got}") from None
