"""Runs the ``cuda`` and ``sm90`` backends on CPU tensors. See docs/emulator.md."""

import re
import subprocess
from functools import partial
from pathlib import Path

import torch
import tvm_ffi

from tercet import _backends

LIBRARY = Path(__file__).with_name("libtercet_emulated.so")


def enable():
    """From now on, a call that forces a GPU backend runs that backend's kernels on the CPU."""
    if not LIBRARY.exists():
        raise FileNotFoundError(f"{LIBRARY} is not built; run `make emulate`")
    _backends._entry_point = partial(partial, _call, tvm_ffi.load_module(str(LIBRARY)))


def _call(emulated, operator, workspace, backend, *fields):
    if _backends._BACKENDS[backend] not in ("sm90", "cuda"):
        return _backends.native.get_function(operator)(workspace, backend, *fields)
    if any(isinstance(field, torch.Tensor) and field.is_cuda for field in fields):
        raise ValueError(f"{operator}: tensors must be on the CPU under the emulator")
    try:
        return emulated.get_function(operator)(workspace, backend, *fields)
    except RuntimeError as error:
        raise RuntimeError(re.sub(r"( @\d+)+", _source_lines, str(error))) from None


def _source_lines(trace):
    """The library's own lines among the frames of a trace, innermost first."""
    offsets = [hex(int(offset)) for offset in trace[0].split(" @")[1:]]
    command = ["addr2line", "--inlines", "--exe", LIBRARY, *offsets]
    frames = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return "".join(f"\n    at {line}" for line in re.findall(r"\bsrc/\S+:\d+", frames))
