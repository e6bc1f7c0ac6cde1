"""Calls a PyTorch function from MindSpore, as one node of MindSpore's autograd.

The node keeps PyTorch's graph of the call, and its backward pass runs that graph. It holds copies
of the tensors, because neither framework would notice the other changing them in place.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import mindspore
import torch
from mindspore.graph._utils.check_jit_forbidden_api import jit_forbidden_register
from mindspore.graph.jit_context import jit_context
from mindspore.utils import dlpack
from torch import Tensor

__all__ = ["bridged"]

_DLPACK_TYPES = (
    *(mindspore.bfloat16, mindspore.float16, mindspore.float32, mindspore.float64),
    *(mindspore.int32, mindspore.int64),
)


def bridged(function: Callable[..., Any], operator: str | None = None) -> Callable[..., Any]:
    """``function`` with MindSpore's CPU tensors in place of PyTorch's."""
    operator = operator or function.__name__
    signature = inspect.signature(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        if jit_context() is not None:  # a trace would keep this call's results as constants
            raise RuntimeError(f"{operator}: must run in PyNative mode, got a trace")
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{operator}: {error}") from None
        tensors = {name: x for name, x in arguments.items() if _is_tensor(operator, name, x)}
        others = {name: x for name, x in arguments.items() if name not in tensors}
        job = _Job(operator, functools.partial(function, **others), list(tensors))
        *results, _ = _Forward.apply(job, *tensors.values())
        return results[0] if job.returns_one else tuple(results)

    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    vars(call)["__signature__"] = inspect.Signature(plain)
    call.__name__ = call.__qualname__ = operator
    call.__module__ = __package__
    call.__doc__ = f":func:`tercet.compat.hyper_parallel.{operator}` on MindSpore's CPU tensors."
    eager_only: Callable[..., Any] = jit_forbidden_register(call)
    return eager_only


class _Job:
    """One call in PyTorch's tensors, and its graph."""

    def __init__(self, operator: str, function: Callable[..., Any], names: Sequence[str]) -> None:
        self.operator, self._function, self._names = operator, function, names
        self.returns_one = False
        self._inputs: Sequence[Tensor] = ()
        self._results: Sequence[Tensor | None] = ()

    def forward(self, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        self._inputs = [x.clone() for x in inputs] if any(wanted) else inputs
        for x, needs_gradient in zip(self._inputs, wanted, strict=True):
            x.requires_grad_(needs_gradient and x.is_floating_point())
        with torch.enable_grad():
            results = self._function(**dict(zip(self._names, self._inputs, strict=True)))
        self.returns_one = isinstance(results, Tensor)
        self._results = (results,) if self.returns_one else results
        return self._results

    def backward(self, upstream: Sequence[Tensor | None]) -> list[Tensor | None]:
        """From a gradient or None for each result, the same for each input."""
        pairs = zip(self._results, upstream, strict=True)
        used = {x: d for x, d in pairs if x is not None and d is not None and x.requires_grad}
        leaves = [x for x in self._inputs if x.requires_grad]
        if not used:
            return [None] * len(self._inputs)
        found = torch.autograd.grad(
            list(used), leaves, list(used.values()), retain_graph=True, allow_unused=True
        )
        gradients = dict(zip(leaves, found, strict=True))
        return [gradients.get(x) for x in self._inputs]


class _Forward(mindspore._Function):  # type: ignore[misc]
    """Its last result is a token, by which :class:`_Backward` depends on the inputs."""

    @staticmethod
    def forward(ctx: Any, job: _Job, *tensors: Any) -> tuple[Any, ...]:
        results = job.forward([_to_torch(x) for x in tensors], ctx.needs_input_grad[1:])
        outputs = [_to_mindspore(x) for x in results]
        pairs = zip(results, outputs, strict=True)
        ctx.mark_non_differentiable(*(y for x, y in pairs if x is not None and not x.requires_grad))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(token := mindspore.Tensor(0.0))
        ctx.job = job
        return *outputs, token

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        return None, *_Backward.apply(ctx.job, *ctx.saved_tensors, *upstream[:-1])


class _Backward(mindspore._Function):  # type: ignore[misc]
    """A node of its own, without which a second derivative would silently be zero."""

    @staticmethod
    def forward(ctx: Any, job: _Job, _token: Any, *upstream: Any) -> tuple[Any, ...]:
        ctx.operator = job.operator
        gradients = job.backward([None if x is None else _to_torch(x) for x in upstream])
        return tuple(_to_mindspore(x) for x in gradients)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(f"{ctx.operator}: has no second derivative")


def _is_tensor(operator: str, name: str, value: object) -> bool:
    """Whether an argument is MindSpore's tensor.

    PyTorch's tensor would get no gradient, and hyper-parallel's DTensor would pass for its shard.
    """
    if isinstance(value, Tensor) or hasattr(value, "to_local"):
        kind = f"{type(value).__module__}.{type(value).__name__}"
        raise TypeError(f"{operator}: {name} must be a plain mindspore.Tensor, got {kind}")
    if not isinstance(value, mindspore.Tensor):
        return False
    if not value.device.startswith("CPU"):
        raise ValueError(f"{operator}: {name} must be on the CPU, got {value.device}")
    return True


def _to_torch(tensor: Any) -> Tensor:
    """The same memory, where MindSpore's DLPack has the type."""
    if tensor.dtype in _DLPACK_TYPES:
        return torch.utils.dlpack.from_dlpack(dlpack.to_dlpack(tensor))
    return torch.from_numpy(tensor.asnumpy())


def _to_mindspore(tensor: Tensor | None) -> Any:
    """A copy. What MindSpore takes by DLPack counts as a view, which ``ops.assign`` refuses."""
    if tensor is None:
        return None
    plain = tensor.detach().contiguous()
    if plain.dtype == torch.bfloat16:  # NumPy lacks it, and fp32 holds it exactly
        return mindspore.Tensor(plain.float().numpy(), mindspore.bfloat16)
    return mindspore.Tensor(plain.numpy())
