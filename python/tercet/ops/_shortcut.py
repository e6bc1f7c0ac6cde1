"""Lets plain eager calls go around PyTorch's dispatcher.

An op written in Python crosses the dispatcher twice, for its gradient and for its kernel, and each
crossing converts every argument and result both ways. That takes longer than the rest of a call. So
when the dispatcher would do nothing else, the op's functions are called directly. Calls that were
found plain are remembered by their layout, with a replay of their launch.
"""

import functools
from collections.abc import Callable
from itertools import compress
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tercet._backends import noting_launches
from tercet.ops._replay import Arguments, Kernel, replay_of

Function = Callable[..., Any]

_MAX_SETTINGS = 64  # for each op and each choice of optional tensors
_MAX_LAYOUTS = 8  # for each of those

_KEYS: Any = torch._C.DispatchKey
_TENSORS = frozenset({Tensor, torch.nn.Parameter})

# The types that a schema passes on unchanged.
_TYPES: dict[str, frozenset[type]] = {
    "Tensor": _TENSORS,
    **{kind.__name__: frozenset({kind}) for kind in (bool, int, float, str)},
}

# torch.compile's test that tensors have the types, dispatch keys, devices, shapes and strides of
# earlier ones. It fails if a tensor comes twice.
_Guards: Any = torch._C._dynamo.guards.TensorGuards

_function_mode_enabled = torch._C._is_torch_function_mode_enabled
_keys_of_thread = torch._C._dispatch_tls_local_include_set
_profiler_enabled = torch._C._autograd._profiler_enabled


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


class Shortcut:
    """An op's way around the dispatcher."""

    def __init__(self, op: Any, kernel: Function) -> None:
        self.op = op
        self.kernel: Kernel = lambda args: kernel(*args)
        self.node: Function | None = None  # the plain `apply` of its gradient's node
        self._schema = [str(argument.type) for argument in op._schema.arguments]
        self._replays = not op._schema.is_mutable
        self._forms: dict[tuple[type, ...], _Form | None] = {}

    def function(self, otherwise: Function) -> Function:
        """Takes the shortcut if the arguments allow it."""

        def call(*args: Any) -> Any:
            kernel = None if torch.compiler.is_compiling() else self.plain_kernel(args)
            if kernel is None:
                return otherwise(*args)
            if self.node and torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
                return self.node(*args, kernel)
            return kernel(args)

        return call

    def plain_kernel(self, args: Arguments) -> Kernel | None:
        """What computes the results, if the dispatcher would hand it these arguments unchanged."""
        types = tuple(map(type, args))
        try:
            form = self._forms[types]
        except KeyError:
            passes = len(types) == len(self._schema) and all(map(_passes, self._schema, types))
            form = self._forms[types] = _Form(types) if passes else None
        if form is None or _observed():
            return None

        tensors, settings = [*compress(args, form.tensors)], tuple(compress(args, form.settings))
        for matches, kernel in form.known.get(settings, ()):
            if matches(*tensors):
                return kernel
        if any(torch._C._dispatch_keys(x).raw_repr() & _UNUSUAL_KEYS for x in tensors):
            return None
        matches = _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        if not (self._replays and matches(*tensors)):
            return self.kernel

        def first_call(args: Arguments) -> Any:
            with noting_launches() as launches:
                results = self.kernel(args)
            form.remember(settings, matches, replay_of(self.kernel, args, launches, results))
            return results

        return first_call


class _Form:
    """The calls of an op whose arguments have the same Python types."""

    def __init__(self, types: tuple[type, ...]) -> None:
        self.tensors = [kind in _TENSORS for kind in types]
        self.settings = [kind not in _TENSORS and kind is not NoneType for kind in types]
        self.known: dict[Arguments, tuple[tuple[Function, Kernel], ...]] = {}

    def remember(self, settings: Arguments, matches: Function, kernel: Kernel) -> None:
        if len(self.known) >= _MAX_SETTINGS:
            self.known.clear()
        self.known[settings] = (matches, kernel), *self.known.get(settings, ())[: _MAX_LAYOUTS - 1]


def _observed() -> bool:
    """Whether a mode, a transform, a tracer, the profiler or forward-mode AD must see the op."""
    return bool(
        _function_mode_enabled()
        or _keys_of_thread().raw_repr() & _UNUSUAL_KEYS
        or _profiler_enabled()
        or forward_ad._current_level >= 0
    )


def _passes(schema_type: str, kind: type) -> bool:
    if schema_type.startswith("Optional["):
        return kind is NoneType or _passes(schema_type.removeprefix("Optional[")[:-1], kind)
    return kind in _TYPES.get(schema_type, ())
