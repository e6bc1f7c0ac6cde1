"""Memory between inaccessible pages, where a kernel that leaves its tensors faults."""

import ctypes
import mmap
from contextlib import contextmanager

import torch

_GUARD_BYTES = 1 << 26
_ALIGNMENT_BYTES = 16
_GARBAGE = 0x7F  # about 3e38 as a float, and far out of range as an index

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _GuardedCopy:
    """A storage that ends right before a guard. Garbage fills the rest of its first page."""

    def __init__(self, storage):
        self.storage, size = storage, storage.nbytes()
        open_bytes = (size // mmap.PAGESIZE + 2) * mmap.PAGESIZE
        self.memory = mmap.mmap(-1, open_bytes + 2 * _GUARD_BYTES, flags=mmap.MAP_PRIVATE)
        base = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        end = _GUARD_BYTES + open_bytes
        for guard in (base, base + end):
            _mprotect(guard, _GUARD_BYTES, 0)
        self.start = end - size - (end - size - storage.data_ptr()) % _ALIGNMENT_BYTES
        self.address = base + self.start
        self.margins = slice(_GUARD_BYTES, self.start), slice(self.start + size, end)
        ctypes.memset(base + _GUARD_BYTES, _GARBAGE, open_bytes)
        ctypes.memmove(self.address, storage.data_ptr(), size)

    def view_like(self, tensor):
        count = self.storage.nbytes() // tensor.element_size()
        flat = torch.frombuffer(self.memory, dtype=tensor.dtype, count=count, offset=self.start)
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def write_back(self):
        if any(self.memory[margin].strip(bytes([_GARBAGE])) for margin in self.margins):
            raise RuntimeError("emulator: a kernel wrote just outside a tensor")
        ctypes.memmove(self.storage.data_ptr(), self.address, self.storage.nbytes())


@contextmanager
def guarded(fields):
    """The fields with their tensors in guarded memory, from which changes are copied back."""
    copies = {}

    def guard(field):
        if not isinstance(field, torch.Tensor) or field.numel() == 0:
            return field
        storage = field.untyped_storage()
        if storage.data_ptr() not in copies:
            copies[storage.data_ptr()] = _GuardedCopy(storage)
        return copies[storage.data_ptr()].view_like(field)

    yield [guard(field) for field in fields]
    for copy in copies.values():
        copy.write_back()
