"""Loads the compiled library."""

import platform
from pathlib import Path
from typing import Any

import torch  # noqa: F401  (first, so that both libraries share PyTorch's OpenMP runtime)
import tvm_ffi

import tercet

_FILE_NAME = "libtercet_python.so"


def _find() -> Path:
    # An editable install spreads the package over several folders.
    for folder in tercet.__path__:
        if (path := Path(folder, _FILE_NAME)).exists():
            return path
    raise ImportError(
        f"tercet: {_FILE_NAME} is not built for this {platform.machine()} machine; "
        "run `make install` in the checkout, or `pip install` it"
    )


path = _find()
native: Any = tvm_ffi.load_module(str(path))

__version__ = str(native.version())


def built_backends() -> tuple[str, ...]:
    """The backends compiled into this build: ``sm90`` and ``cuda`` need nvcc at build time."""
    return ("sm90", "cuda", "cpu") if native.cuda_version() else ("cpu",)
