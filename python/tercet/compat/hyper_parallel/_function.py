"""The form in which hyper-parallel offers an operator as a class."""

from collections.abc import Callable
from typing import Any, ClassVar


class DFunction:
    """``class Name(DFunction, function=f)`` makes ``Name.apply`` call ``f``.

    ``apply`` takes the function's arguments by position or by name, so surplus, repeated, unknown
    and missing ones raise ``TypeError``. The gradient is that of the operators inside ``f``.
    """

    apply: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None) -> None:
        super().__init_subclass__()
        if function is not None:
            cls.apply = staticmethod(function)
