"""A backend as an object with the same functions as ``tercet``."""

import os
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

import tercet

# The GPU backends run on CPU tensors. See docs/emulator.md.
EMULATED = os.environ.get("TERCET_EMULATE", "0") not in ("", "0")


@dataclass(frozen=True)
class Backend:
    name: str

    @property
    def device(self):
        return torch.device("cpu" if self.name == "cpu" or EMULATED else "cuda")

    def __getattr__(self, operator):
        if operator not in tercet.__all__:
            raise AttributeError(operator)
        return partial(getattr(tercet, operator), backend=self.name)


def why_unavailable(name):
    """Why this machine or build cannot run a backend, or None if it can."""
    if name == "cpu" or EMULATED:
        return None
    if not torch.cuda.is_available():
        return "needs a GPU"
    if name not in tercet.built_backends():
        return "needs a build with CUDA"
    capability = torch.cuda.get_device_capability()
    if capability < (8, 0):
        return "needs a GPU of sm_80 or later"
    return "needs a Hopper GPU" if name == "sm90" and capability != (9, 0) else None


@contextmanager
def deterministic(enabled=True):
    """Sets the flag of ``torch.use_deterministic_algorithms`` inside the block."""
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error" if enabled else "default")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous)


@contextmanager
def host_threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
