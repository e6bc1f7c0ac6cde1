"""Measures time, memory, and the most that a device can do."""

import itertools
import math
import os
import statistics
import time
from collections.abc import Callable

import torch

from tercet.cli.bench.inputs import normal
from tercet.cli.bench.results import Ceilings
from tercet.cli.machine import describe

Call = Callable[[], object]

_BUDGET_SECONDS = {"cuda": 0.15, "cpu": 0.3}  # for the timed calls; warming up takes a fifth more
_MIN_REPEATS, _MAX_REPEATS = 3, 200
_STEP_BUDGET_SECONDS, _MAX_STEPS = 0.5, 3
_CLOCKS_PER_SECOND = 2e9
_FLUSH_BYTES = 2**28  # several times any card's L2


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def median_seconds(
    call: Call, device: torch.device, *, host: bool = False, queued: bool = True
) -> float:
    """The median time of a call that has run before: on the device or, if ``host``, to return.

    A ``queued`` call is issued while the GPU is still busy, so it never waits for the host.
    """
    start = time.perf_counter()
    issue_seconds = _host_seconds(call, device)
    estimate = time.perf_counter() - start
    repeats = math.ceil(_BUDGET_SECONDS[device.type] / estimate)
    repeats = min(max(repeats, _MIN_REPEATS), _MAX_REPEATS)
    for _ in range(repeats // 5):
        call()
    if device.type == "cuda" and not host:
        return statistics.median(_event_seconds(call, repeats, 2 * issue_seconds * queued))
    synchronize(device)
    return statistics.median(_host_seconds(call, device) for _ in range(repeats))


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most memory that a call holds at once, its results included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated() - before
    # PyTorch keeps no statistics for the CPU, but tells its profiler of every allocation.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs every start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes: list[int] = [event.nbytes() for event in events if event.name() == "[memory]"]
    return max(itertools.accumulate(changes, initial=0))


def step_cost(call: Call, device: torch.device) -> tuple[float, int]:
    """The median wall-clock time and the peak memory of a slow call that has run before."""
    times: list[float] = []
    while not times or (sum(times) < _STEP_BUDGET_SECONDS and len(times) < _MAX_STEPS):
        synchronize(device)
        start = time.perf_counter()
        peak = peak_bytes(call, device)
        times.append(time.perf_counter() - start)
    return statistics.median(times), peak


def ceilings(device_type: str) -> Ceilings:
    """The rates of a large matrix product and of a copy that no cache can hold."""
    device = torch.device(device_type)
    on_gpu = device.type == "cuda"
    side, copy_bytes = (8192, 2**30) if on_gpu else (1024, 2**27)
    a, b = normal(device, 2, side, side)
    source, destination = torch.ones(2, copy_bytes // torch.float32.itemsize, device=device)

    def rate(amount: int, call: Call) -> float:
        call()
        synchronize(device)
        return amount / median_seconds(call, device)

    return Ceilings(
        describe(device),
        flops_per_second=rate(2 * side**3, lambda: a @ b.mT),
        bytes_per_second=rate(2 * copy_bytes, lambda: destination.copy_(source)),
    )


def _host_seconds(call: Call, device: torch.device) -> float:
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    synchronize(device)
    return seconds


def _event_seconds(call: Call, repeats: int, lead_seconds: float) -> list[float]:
    cache = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        if lead_seconds:
            torch.cuda._sleep(int(lead_seconds * _CLOCKS_PER_SECOND))
        cache.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in events]
