"""Repeats a kernel's launch, without its Python, for arguments laid out like an earlier call's.

A model calls an op again and again with the same shapes. Working out the results' shapes, checking
strides and allocating through the dispatcher then take longer than the launch itself.

So a kernel that launches once, on nothing but its arguments and results, must leave those results
to the launch. A replay would skip anything else that it did to them.
"""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from tercet._backends import Launch, launch
from tercet._library import native

Arguments = tuple[Any, ...]
Kernel = Callable[[Arguments], Any]

ALIGNMENT_BYTES = 16

# What torch.compile's own code allocates with. They know only the current device.
_INDUCTOR: Any = torch._C._dynamo.guards
_ALLOCATORS = {"cpu": _INDUCTOR._empty_strided_cpu, "cuda": _INDUCTOR._empty_strided_cuda}

_freeze = native.get_function("freeze")
_address = Tensor.data_ptr


def replay_of(kernel: Kernel, args: Arguments, launches: list[Launch], results: Any) -> Kernel:
    """A quicker form of a call that has just run, or else ``kernel``. It holds no tensor.

    The call's tensors must be distinct.
    """
    outputs = (results,) if isinstance(results, Tensor) else results
    buffers = [output for output in outputs if output is not None]
    if len(launches) != 1 or not buffers:
        return kernel
    operator, backend, device, *fields = launches[0]
    places = {id(x): place for place, x in enumerate((*args, *buffers)) if isinstance(x, Tensor)}
    used = [id(field) for field in fields if isinstance(field, Tensor)]
    if not set(map(id, buffers)) <= set(used) <= places.keys():  # it made copies or views
        return kernel

    frozen = _freeze(*fields)
    tensors_in = itemgetter(*[places[tensor] for tensor in used])
    results_in = itemgetter(*[-1 if x is None else places[id(x)] for x in outputs])
    layouts = [*zip(*[(tuple(x.shape), x.stride(), x.dtype) for x in buffers], strict=True)]
    allocator, gpu = _ALLOCATORS[device.type], device.index

    def replay(args: Arguments) -> Any:
        if gpu is not None and gpu != torch._C._cuda_getDevice():
            return kernel(args)
        values = *args, *_allocate(allocator, *layouts), None
        addresses = [*map(_address, tensors_in(values))]
        if math.gcd(ALIGNMENT_BYTES, *addresses) != ALIGNMENT_BYTES:
            del values  # the kernel may copy an argument, and allocates again
            return kernel(args)
        launch(operator, backend, device, frozen, values[-2], *addresses)
        return results_in(values)

    return replay


def _allocate(allocator: Callable[..., Tensor], *layouts: tuple[Any, ...]) -> tuple[Tensor, ...]:
    return tuple(map(allocator, *layouts))
