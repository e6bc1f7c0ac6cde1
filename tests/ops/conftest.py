"""Every test here is seeded, and its operators find garbage in their outputs and workspace."""

import sys

import pytest
import torch

import tercet
from tercet import _backends

ALLOCATORS = [
    (module, name)
    for path, module in list(sys.modules.items())
    if path.startswith(f"{tercet.__name__}.")
    for name in vars(module)
    if name.startswith(("_allocate", "_workspace"))
]


def poisoned(allocate):
    """The garbage is NaN in every float type, and far out of range as an index."""

    def allocate_garbage(*args):
        buffers = allocate(*args)
        for buffer in buffers if isinstance(buffers, tuple) else [buffers]:
            if type(buffer) is torch.Tensor:  # not a fake one
                memory = buffer.new_empty(0, dtype=torch.uint8).set_(buffer.untyped_storage())
                pairs, odd = memory.tensor_split([len(memory) // 2 * 2])
                pairs.view(torch.int16).fill_(0x7FFF)
                odd.fill_(0x7F)
        return buffers

    return allocate_garbage


@pytest.fixture(autouse=True)
def _garbage_in_new_memory(monkeypatch):
    for module, name in ALLOCATORS:
        monkeypatch.setattr(module, name, poisoned(getattr(module, name)))


@pytest.fixture(autouse=True)
def _workspace_from_python(request, monkeypatch):
    """Where it can be filled with garbage. An entry point that only plans leaves it to Python."""

    def entry_point(name, real=_backends._entry_point):
        return lambda workspace, *rest: real(name)(workspace is not True and workspace, *rest)

    if not request.node.get_closest_marker("own_workspace"):
        monkeypatch.setattr(_backends, "_entry_point", entry_point)


@pytest.fixture(autouse=True)
def _known_state(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.delenv("TERCET_CHECK", raising=False)
