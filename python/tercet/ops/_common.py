"""What the operators' front ends share: registration, and tensors as the C++ API takes them."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tercet.ops._replay import ALIGNMENT_BYTES, Arguments, Kernel
from tercet.ops._shortcut import Function, Shortcut

_LIBRARY = torch.library.Library("tercet", "DEF")

_Function = TypeVar("_Function", bound=Callable[..., Any])
_HALVES = frozenset({torch.bfloat16, torch.float16})

_shortcuts: dict[str, Shortcut] = {}


def register(
    name: str, schema: str | None = None, *, fake: Callable[..., Any]
) -> Callable[[_Function], _Function]:
    """Registers the kernel of ``torch.ops.tercet.<name>``; annotations give the default schema.

    The function is replaced by one that calls the op. A ``Tensor?`` result may be None.
    """

    def decorate(kernel: _Function) -> _Function:
        signature = schema or torch.library.infer_schema(kernel, mutates_args=())
        _LIBRARY.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
        for key in ("CPU", "CUDA"):
            _LIBRARY.impl(name, kernel, key)
        torch.library.register_fake(f"tercet::{name}", _unless_mixed(name, fake), lib=_LIBRARY)
        op = getattr(torch.ops.tercet, name).default
        shortcut = _shortcuts[name] = Shortcut(op, kernel)
        return cast(_Function, shortcut.function(otherwise=op))

    return decorate


def _unless_mixed(name: str, fake: Function) -> Function:
    """One meta tensor sends a call to the fake, whose results would pass for real ones."""

    def checked(*args: Any) -> Any:
        devices = {str(x.device) for x in args if isinstance(x, Tensor)}
        if "meta" in devices and len(devices) > 1:
            found = " and ".join(sorted(devices))
            raise ValueError(f"{name}: tensors must be on one device, got {found}")
        return fake(*args)

    return checked


def register_gradient(
    name: str, gradient: Callable[..., Any] | None, save: Callable[..., None] | None = None
) -> None:
    """Gives an op its gradient, or with None declares that its results are constants.

    The two functions are as for ``torch.library.register_autograd``, whose handling of defaults
    takes more host time than the rest of a call.
    """
    _register_autograd(name, _shortcuts[name], gradient, save)


def _register_autograd(
    name: str, shortcut: Shortcut, gradient: Function | None, save: Function | None = None
) -> None:
    def below_autograd(args: Arguments) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return shortcut.op(*args)

    # Compiled graphs call the op itself, and so save only the second crossing.
    _LIBRARY.impl(name, with_gradient(name, shortcut, below_autograd, gradient, save), "Autograd")


def with_gradient(
    name: str,
    shortcut: Shortcut,
    dispatched: Kernel,
    gradient: Function | None,
    save: Function | None,
) -> Function:
    """A function that records an autograd node around the shortcut, or else ``dispatched``."""
    if gradient is None:
        return shortcut.function(otherwise=lambda *args: dispatched(args))

    def forward(ctx: Any, *args_and_kernel: Any) -> Any:
        args, kernel = args_and_kernel[:-1], args_and_kernel[-1]
        output = kernel(args)
        if save:
            save(ctx, args, output)
        return output

    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return *gradient(ctx, *upstream), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    node: Any = type(f"tercet_{name}", (torch.autograd.Function,), methods)
    # Function.apply would first search the arguments for transforms, of which plain ones have none.
    shortcut.node = super(torch.autograd.Function, node).apply

    def record(*args: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, args)):
            raise RuntimeError(f"{name} has no forward-mode derivative")  # rather than one of zero
        needed = torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
        return node.apply(*args, dispatched) if needed else dispatched(args)

    return shortcut.function(otherwise=record)


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def _refusal(message: str) -> Function:
    """A gradient that is an error. Without one, PyTorch would take the result as zero."""

    def refuse(*_: Any) -> None:
        raise RuntimeError(message)

    return refuse


def register_last_derivative(operator: str) -> None:
    """Makes differentiating an op's backward an error."""
    register_gradient(f"{operator}_backward", _refusal(f"{operator} has no second derivative"))


def register_inference_only(name: str, operator: str) -> None:
    """For an op that ``operator`` calls only when it sees no need for a gradient.

    An exported graph or a transform may still need one. Direct calls are spared the test.
    """
    message = f"{operator} has no gradient unless its inputs needed one when it was traced"
    _register_autograd(name, copy.copy(_shortcuts[name]), _refusal(message))


def mark_constant(ctx: Any, *results: Tensor | None) -> None:
    """Says that these results of an op have no gradient, and that the others' may be None."""
    ctx.mark_non_differentiable(*[result for result in results if result is not None])
    ctx.set_materialize_grads(False)


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd records a call on these tensors."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def unit_stride(tensor: Tensor | None) -> Tensor | None:
    """The tensor, copied if its last dimension is strided."""
    if tensor is None or tensor.is_contiguous() or tensor.stride(-1) == 1:
        return tensor
    return tensor.contiguous()


def aligned(tensor: Tensor | None) -> Tensor | None:
    """Like :func:`unit_stride`, and on a GPU also copied if that makes rows start on 16 bytes."""
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT_BYTES == 0):
        return tensor
    step = ALIGNMENT_BYTES // tensor.element_size()
    if tensor.dim() == 0 or not tensor.is_cuda or tensor.shape[-1] % step:
        return unit_stride(tensor)
    *outer, last = tensor.stride()
    starts_well = tensor.data_ptr() % ALIGNMENT_BYTES == 0
    if starts_well and last == 1 and all(stride % step == 0 for stride in outer):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@overload
def empty_like(tensor: Tensor) -> Tensor: ...
@overload
def empty_like(tensor: None) -> None: ...
def empty_like(tensor: Tensor | None) -> Tensor | None:
    """A contiguous buffer for a result in the shape and type of this tensor, if there is one."""
    if tensor is None:
        return None
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def check_tensor(operator: str, name: str, value: object, ranks: tuple[int, ...] = ()) -> None:
    """Checks what Python needs to shape the outputs; the C++ API checks the rest."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{operator}: {name} must be a tensor, got {type(value).__name__}")
    if ranks and value.dim() not in ranks:
        raise ValueError(
            f"{operator}: {name} must have {ranks[0]} dimensions (packed) or {ranks[1]} (batched), "
            f"got {list(value.shape)}"
        )


def check_optional(operator: str, name: str, value: object, ranks: tuple[int, ...] = ()) -> None:
    if value is not None:
        check_tensor(operator, name, value, ranks)


@overload
def autocast(tensor: Tensor) -> Tensor: ...
@overload
def autocast(tensor: None) -> None: ...
def autocast(tensor: Tensor | None) -> Tensor | None:
    """Casts an operand of a matrix product as autocast would. Statistics and weights stay fp32."""
    if tensor is None or not torch._C._is_any_autocast_enabled():
        return tensor
    device = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if eligible and device != "meta" and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def widened(tensor: Tensor) -> Tensor:
    """16-bit floats as fp32. Other types pass, for the C++ API to accept or name."""
    return tensor.float() if tensor.dtype in _HALVES else tensor
