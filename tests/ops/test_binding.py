"""What the native library's binding refuses, and how."""

import ctypes

import pytest
import torch
import tvm_ffi

import tercet
from tercet import _backends


def test_refusals_collect_no_native_backtrace():
    """The first one would take seconds, to read the symbols of every loaded library."""
    with pytest.raises(ValueError, match="kv must be float32") as refusal:
        tercet.sparse_attention(torch.zeros(2, 1, 4), torch.zeros(2, 5), scale=1.0)
    assert refusal.value.__tvm_ffi_error__.backtrace == ""


def test_another_vendors_gpu_is_not_taken_for_the_cpu():
    rocm = 10
    capsule = torch.utils.dlpack.to_dlpack(torch.zeros(2, 1, 4))
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int32.from_address(tensor + ctypes.sizeof(ctypes.c_void_p)).value = rocm
    with pytest.raises(ValueError, match="CPU or an NVIDIA GPU, got DLPack's device type 10"):
        _backends.launch("quantize_fp8", None, torch.device("cpu"), tvm_ffi.from_dlpack(capsule))
