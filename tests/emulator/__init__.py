"""Runs the ``cuda`` and ``sm90`` backends on CPU tensors. See docs/emulator.md."""

import re
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
import tvm_ffi

from emulator.guards import guarded
from tercet import _backends
from tercet.ops import _shortcut
from tercet.ops._common import aligned

LIBRARY = Path(__file__).with_name("libtercet_emulated.so")

_emulated_backends = ["sm90", "cuda"]


def enable():
    """From now on, a call that forces a GPU backend runs that backend's kernels on the CPU."""
    if not LIBRARY.exists():
        raise FileNotFoundError(f"{LIBRARY} is not built; run `make emulate`")
    library = tvm_ffi.load_module(str(LIBRARY))
    _backends._entry_point = lambda operator: partial(_call, library, operator)
    # A replay passes bare addresses, which cannot be guarded, as those of CPU tensors.
    _shortcut.replay_of = lambda kernel, *_: kernel
    for name, module in list(sys.modules.items()):
        if name.startswith("tercet.") and vars(module).get("aligned") is aligned:
            module.aligned = _aligned_as_on_a_gpu


@contextmanager
def by_default():
    """Inside the block, calls that leave the backend open are emulated too."""
    _emulated_backends.append(None)
    try:
        yield
    finally:
        _emulated_backends.pop()


class _OnGpu:
    is_cuda = True

    def __init__(self, tensor):
        self.tensor = tensor

    def __getattr__(self, name):
        return getattr(self.tensor, name)


def _aligned_as_on_a_gpu(tensor):
    result = None if tensor is None else aligned(_OnGpu(tensor))
    return tensor if isinstance(result, _OnGpu) else result


def _call(library, operator, workspace, backend, *fields):
    if _backends._BACKENDS[backend] not in _emulated_backends:
        return _backends.native.get_function(operator)(workspace, backend, *fields)
    if any(isinstance(field, torch.Tensor) and field.is_cuda for field in fields):
        raise ValueError(f"{operator}: tensors must be on the CPU under the emulator")
    function = library.get_function(operator)
    if isinstance(workspace, bool):  # only plan, so that the workspace gets guards too
        return function(False, backend, *fields)
    try:
        with guarded([workspace, backend, *fields]) as arguments:
            return function(*arguments)
    except RuntimeError as error:
        message = re.sub(r"( @\d+)+", _source_lines, str(error))
        raise RuntimeError(f"{operator}: {message}") from None


def _source_lines(trace):
    """The library's own lines among the frames of a trace, innermost first."""
    offsets = [hex(int(offset)) for offset in trace[0].split(" @")[1:]]
    command = ["addr2line", "--inlines", "--exe", LIBRARY, *offsets]
    frames = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return "".join(f"\n    at {line}" for line in re.findall(r"\bsrc/\S+:\d+", frames))
