"""Fixtures that run a test on each backend or device, and the meaning of the markers."""

import os

import pytest
import torch

import emulator
import tercet
from support.backends import EMULATED, Backend, why_unavailable

CPU = pytest.param("cpu")
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
SM90 = pytest.param("sm90", marks=pytest.mark.gpu)

BACKEND_FIXTURES = {"backend", "general_backend", "gpu_backend"}
NOT_EMULATED = "needs a real GPU"
BROKE_THE_GPU = pytest.StashKey[str]()


def pytest_configure():
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    torch.set_num_threads(max(torch.get_num_threads() // workers, 1))
    if EMULATED:
        emulator.enable()


def can_be_emulated(item):
    return not item.get_closest_marker("large") and BACKEND_FIXTURES.intersection(item.fixturenames)


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if EMULATED and not can_be_emulated(item):
        pytest.skip(NOT_EMULATED)
    if reason := why_unavailable("cuda"):
        pytest.skip(reason)
    if culprit := item.config.stash.get(BROKE_THE_GPU, None):
        pytest.skip(f"this process lost its CUDA context in {culprit}")


@pytest.fixture(autouse=True)
def _emulation(request, monkeypatch):
    """An emulated test builds its masks with the GPU kernel, and skips if it turns to CUDA."""
    if not (EMULATED and request.node.get_closest_marker("gpu")):
        yield
        return
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.skip(NOT_EMULATED))
    with emulator.by_default():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Holds a test to the backend that it was given, and to the GPU faults that it causes."""
    given = {value.name for value in item.funcargs.values() if isinstance(value, Backend)}
    try:
        if not given:
            return (yield)
        with tercet.record_backends() as plans:
            result = yield
        ran = {plan.backend for plan in plans if plan.operator != "key_ranges"}
        assert ran == given, "the backends that ran are not the one under test"
        return result
    finally:
        if item.get_closest_marker("gpu") and not EMULATED:
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                item.config.stash[BROKE_THE_GPU] = item.nodeid
                raise


def available(name):
    if reason := why_unavailable(name):
        pytest.skip(reason)
    return Backend(name)


@pytest.fixture(params=[CPU, CUDA, SM90])
def backend(request):
    return available(request.param)


@pytest.fixture(params=[CPU, CUDA])
def general_backend(request):
    """The backends that take any width, and fp32."""
    return available(request.param)


@pytest.fixture(params=[CUDA, SM90])
def gpu_backend(request):
    return available(request.param)


@pytest.fixture(params=[CPU, CUDA])
def device(request):
    """For tests that leave the choice of backend to the library."""
    return torch.device(request.param)
