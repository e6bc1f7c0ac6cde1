"""Checks and times one contender on one case."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor

from tercet import record_backends
from tercet.cli.bench import host, meters
from tercet.cli.bench.case import Case
from tercet.cli.bench.contenders import Contender
from tercet.cli.bench.problem import Check, Passes, Problem
from tercet.cli.bench.results import Measurement

_ROUNDING_LIMIT = 5e-2

_problems: dict[object, Problem] = {}  # the latest, which a case's contenders share


def measure(case: Case, contender: Contender) -> Measurement:
    try:
        problem = _problem(case)
        forward = contender.prepare(problem)
    except ImportError as error:
        reason = "not installed" if isinstance(error, ModuleNotFoundError) else "not usable"
        return Measurement(contender.name, contender.form, "missing", f"{reason}: {error}")
    if case.whole_model:
        torch.cuda.empty_cache()  # blocks that were cut to others' sizes
    try:
        return _measure(case, contender, problem, forward)
    except torch.OutOfMemoryError:
        if not case.whole_model or contender == case.contenders[0]:
            raise
    gc.collect()  # the broken step's tensors
    return Measurement(contender.name, contender.form, "out of memory")


def _measure(
    case: Case, contender: Contender, problem: Problem, forward: Callable[[], Tensor]
) -> Measurement:
    device = torch.device(case.device)
    with torch.set_grad_enabled(case.passes != "forward"):
        with record_backends() as plans:
            checks = _check(problem, forward, contender)
        with _determinism(contender):
            call = _timed_call(problem, forward, case.passes)
            unqueued = with_autograd = None
            if case.whole_model:
                seconds, peak_bytes = meters.step_cost(call, device)
            elif case.host_time:
                peak_bytes = meters.peak_bytes(call, device)
                seconds, with_autograd = host.seconds(forward, call, case.passes, device)
            else:
                peak_bytes = meters.peak_bytes(call, device)
                seconds = meters.median_seconds(call, device)
                if device.type == "cuda":
                    unqueued = meters.median_seconds(call, device, queued=False)
            repeats = not contender.deterministic or all(map(torch.equal, call(), call()))

    faults = [
        f"{name} is off by {error:.1e}, over the limit of {limit:.1e}"
        for name, (error, limit) in checks.items()
        if not error <= limit
    ]
    if not repeats:
        faults.append("two runs gave different bits")
    return Measurement(
        contender.name,
        contender.form,
        "failed" if faults else "ok",
        "; ".join(faults),
        backend="+".join(dict.fromkeys(plan.backend for plan in plans)),
        errors={
            name: error if math.isfinite(error) else None for name, (error, _) in checks.items()
        },
        seconds=seconds,
        unqueued_seconds=unqueued,
        peak_bytes=peak_bytes,
        flops=None if case.host_time else problem.flops(case.passes),
        traffic_bytes=None if case.host_time else problem.traffic_bytes(case.passes),
        overlap=problem.overlap,
        autograd_seconds=with_autograd,
    )


def _problem(case: Case) -> Problem:
    key = case.shape, case.device
    if key not in _problems:
        _problems.clear()
        torch.manual_seed(0)
        _problems[key] = case.shape.build(torch.device(case.device))
    return _problems[key]


def _check(
    problem: Problem, forward: Callable[[], Tensor], contender: Contender
) -> dict[str, Check]:
    with _determinism(contender):
        out = forward()
        if contender.finish:
            out = contender.finish(problem, out)
        checks = {"out": problem.check_output(out)}
        if torch.is_grad_enabled():
            checks |= problem.check_gradients(out)
    if contender.rounds and not problem.is_fp32:
        return {
            name: Check(error, math.inf if name in problem.excused else _ROUNDING_LIMIT)
            for name, (error, _) in checks.items()
        }
    return checks


def _timed_call(
    problem: Problem, forward: Callable[[], Tensor], passes: Passes
) -> Callable[[], tuple[Tensor, ...]]:
    if passes == "forward":
        return lambda: (forward(),)
    out = forward()
    upstream = torch.randn(out.shape, dtype=out.dtype, device=out.device)
    if passes == "backward":
        return lambda: torch.autograd.grad(out, problem.leaves, upstream, retain_graph=True)
    return lambda: torch.autograd.grad(forward(), problem.leaves, upstream)


@contextmanager
def _determinism(contender: Contender) -> Iterator[None]:
    """PyTorch's deterministic mode, without the NaN fill that it gives every new tensor."""
    if not contender.deterministic:
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)  # the reference need not comply
    settings: Any = torch.utils.deterministic
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        settings.fill_uninitialized_memory = True
        torch.use_deterministic_algorithms(False)
