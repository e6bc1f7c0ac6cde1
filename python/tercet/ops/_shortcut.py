"""Lets plain eager calls go around PyTorch's dispatcher.

An op written in Python crosses the dispatcher twice, for its gradient and for its kernel, and each
crossing converts every argument and result both ways. That takes longer than the rest of a call. So
when the dispatcher would do nothing else, the op's functions are called directly.
"""

import functools
from collections.abc import Callable
from types import NoneType
from typing import Any

import torch

Function = Callable[..., Any]

_KEYS: Any = torch._C.DispatchKey
_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})

# The types that a schema passes on unchanged.
_TYPES: dict[str, frozenset[type]] = {
    "Tensor": _TENSORS,
    **{kind.__name__: frozenset({kind}) for kind in (bool, int, float, str)},
}


def _bits(*names: str) -> int:
    """A set of dispatch keys as the dispatcher keeps it."""
    sets = (torch._C.DispatchKeySet(getattr(_KEYS, name)) for name in names)
    bits: int = functools.reduce(lambda a, b: a | b, sets).raw_repr()
    return bits


# All but the keys of dense tensors and of a thread without modes, transforms or tracers.
_UNUSUAL_KEYS = ~_bits(
    *(layer + device for layer in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA")),
    "ADInplaceOrView",
    "BackendSelect",
)


def plainness(op: Any) -> Callable[[tuple[Any, ...]], bool]:
    """A test of whether dispatching ``op`` would hand these arguments straight to its functions."""
    schema = [str(argument.type) for argument in op._schema.arguments]

    @functools.cache
    def tensor_places(types: tuple[type, ...]) -> list[int] | None:
        if len(types) != len(schema) or not all(map(_passes, schema, types)):
            return None
        return [place for place, kind in enumerate(types) if kind in _TENSORS]

    def is_plain(args: tuple[Any, ...]) -> bool:
        places = tensor_places(tuple(map(type, args)))
        if not places or torch._C._is_torch_function_mode_enabled():
            return False
        keys = torch._C._dispatch_tls_local_include_set().raw_repr()
        for place in places:
            keys |= torch._C._dispatch_keys(args[place]).raw_repr()
        return not (keys & _UNUSUAL_KEYS or torch._C._autograd._profiler_enabled())

    return is_plain


def with_shortcut(op: Function, direct: Function) -> Function:
    """A function that calls ``op``, or for plain arguments ``direct``."""
    is_plain = plainness(op)

    def call(*args: Any) -> Any:
        return op(*args) if torch.compiler.is_compiling() or not is_plain(args) else direct(*args)

    return call


def plain_apply(node: Any) -> Function:
    """An ``autograd.Function``'s ``apply``, less the search of its arguments for transforms."""
    apply: Function = super(torch.autograd.Function, node).apply
    return apply


def _passes(schema_type: str, kind: type) -> bool:
    if schema_type.startswith("Optional["):
        return kind is NoneType or _passes(schema_type.removeprefix("Optional[")[:-1], kind)
    return kind in _TYPES.get(schema_type, ())
