"""The hook through which a public function takes DTensors."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from tercet.ops._kinds import blame_a_setting

_Function = TypeVar("_Function", bound=Callable[..., Any])


def distributable(function: _Function) -> _Function:
    """Sends calls with a DTensor to the rule of this name in ``tercet.parallel._dtensor``.

    As it is around every public function, it also names a setting of the wrong kind.
    """

    def hook(*args: Any, **kwargs: Any) -> Any:
        for x in (*args, *kwargs.values()) if kwargs else args:
            # Importing the class would add a second to `import tercet`.
            if type(x) is not Tensor and isinstance(x, Tensor) and hasattr(x, "device_mesh"):
                from tercet.parallel._dtensor import dispatch

                return dispatch(function, args, kwargs)
        try:
            return function(*args, **kwargs)
        except (TypeError, RuntimeError) as error:
            if not torch.compiler.is_compiling():
                blame_a_setting(error, function, args, kwargs)
            raise

    # torch.compile limits the graphs of a code object, which the hooks must therefore not share.
    hook.__code__ = hook.__code__.replace(co_name=function.__name__)
    return cast(_Function, functools.wraps(function)(hook))
