"""Where the native library's binding gets its workspace, and what it refuses."""

import ctypes

import pytest
import torch
import tvm_ffi

import tercet
from support.backends import EMULATED
from support.operators import every_operator
from tercet import _backends

pytestmark = pytest.mark.own_workspace


@pytest.mark.skipif(EMULATED, reason="the emulator guards a workspace from Python")
@every_operator
def test_a_usual_call_takes_no_workspace_from_python(monkeypatch, backend, operator):
    monkeypatch.delattr(_backends, "_workspace")
    operator.check(backend, operator.make(backend.device, 70))


@pytest.mark.gpu
@pytest.mark.skipif(EMULATED, reason="needs PyTorch's allocator for GPUs")
def test_a_workspace_that_does_not_fit_raises_pytorchs_own_error():
    shapes = (2048, 1, 128), (32768, 128), (2048, 1)
    q, k, weights = (torch.ones(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
    needed = tercet.explain(tercet.index_topk, q, k, weights, 1).workspace_bytes
    torch.cuda.empty_cache()
    spare = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    if spare >= needed:
        pytest.skip("earlier tests left enough memory in PyTorch's cache")
    allowed = torch.cuda.memory_reserved() + needed // 2
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            tercet.index_topk(q, k, weights, 1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert not tercet.index_topk(q, k, weights, 1).any()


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
