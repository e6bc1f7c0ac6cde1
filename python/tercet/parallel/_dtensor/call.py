"""A call of a public function, whose tensors are named by paths such as ``teacher.q``."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from tercet.ops.attention_target import Teacher
from tercet.ops.key_ranges import KeyRanges
from tercet.ops.sparse_attention import KeySet

_RECORDS = KeyRanges, KeySet, Teacher


@dataclass(frozen=True, eq=False)
class Call:
    """The function without its hook, and all its arguments by name."""

    function: Callable[..., Any]
    arguments: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return dict(_tensors("", self.arguments))

    def rank(self, path: str) -> int:
        """How many dimensions a tensor has; 0 for anything else."""
        return self.tensors[path].dim() if path in self.tensors else 0

    def given(self, **arguments: Any) -> "Call":
        return Call(self.function, self.arguments | arguments)

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Call":
        return Call(self.function, _replaced("", self.arguments, tensors))

    def run(self) -> Any:
        return self.function(**self.arguments)

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.function.__name__}: {message}")


Rule = Callable[[Call], Any]
RULES: dict[str, Rule] = {}


def rule(function: Rule) -> Rule:
    """Registers the rule of the public function with the same name."""
    RULES[function.__name__] = function
    return function


def within(record: str, layouts: dict[str, str]) -> dict[str, str]:
    """The layouts of a record's fields, by path."""
    return {f"{record}.{name}": layout for name, layout in layouts.items()}


def _tensors(prefix: str, values: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in values.items():
        if isinstance(value, Tensor):
            yield prefix + name, value
        elif isinstance(value, _RECORDS):
            yield from _tensors(f"{prefix}{name}.", vars(value))


def _replaced(prefix: str, values: dict[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {
        name: replace(value, **_replaced(f"{prefix}{name}.", vars(value), tensors))
        if isinstance(value, _RECORDS)
        else tensors.get(prefix + name, value)
        for name, value in values.items()
    }
