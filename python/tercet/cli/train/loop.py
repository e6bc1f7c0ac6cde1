"""The training loop: when to report, evaluate, save and stop."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from tercet._backends import record_backends
from tercet.cli.errors import UserError
from tercet.cli.train import checkpoint
from tercet.cli.train.report import Report
from tercet.cli.train.trainer import STEP_METRICS, Trainer
from tercet.cli.train.world import World

_STEPS_PER_SYNC = 10
_STEPS_PER_EVALUATION = 100
_SECONDS_PER_SAVE = 60


@dataclass
class _Stop:
    """The signal that asked this process to stop, or 0."""

    world: World | None
    signal: int = 0

    def requested(self) -> bool:
        """Whether any rank has had a signal. All must ask together, and get one answer."""
        agreed = _largest(self.world, self.signal)
        if agreed:
            self.signal = agreed
        return bool(agreed)


def train(trainer: Trainer, steps: int, path: Path | None, report: Report) -> None:
    """Trains until ``steps`` steps are done or a signal asks to stop, and saves to ``path``."""
    start, first = trainer.step, trainer.evaluate()
    last, saved_at = first, time.monotonic()
    with _stop_requests(trainer.world) as stop, report.progress(start, steps):
        while trainer.step < steps and not stop.requested():
            stage_start = trainer.step
            stage_end = min(trainer.settings.warm_up_steps, steps) if trainer.dense else steps
            report.stage(trainer.dense, stage_start + 1, stage_end)
            # A stage's first step loads kernels and fills allocators, so it stays out of the speed.
            with record_backends() as plans:
                _advance(trainer, stage_start + 1, stop, report)
            report.backends(plans)
            if stage_start == start:
                report.evaluation(start, first, None)
            seconds = 0.0
            while not stop.requested():
                if trainer.step < stage_end:
                    until = min((trainer.step // _STEPS_PER_SYNC + 1) * _STEPS_PER_SYNC, stage_end)
                    seconds += _advance(trainer, until, stop, report)
                if trainer.step == stage_end or trainer.step % _STEPS_PER_EVALUATION == 0:
                    last, tokens = (
                        trainer.evaluate(),
                        _tokens(trainer, trainer.step - stage_start - 1),
                    )
                    report.evaluation(trainer.step, last, tokens / seconds if seconds else None)
                if trainer.step == stage_end:
                    break
                if path and _largest(
                    trainer.world, time.monotonic() - saved_at > _SECONDS_PER_SAVE
                ):
                    checkpoint.save(path, trainer)
                    saved_at = time.monotonic()
        if path:
            checkpoint.save(path, trainer)
    report.say("")
    saved = f"Saved to {path}" if path else "Nothing is saved"
    if trainer.step < steps:
        hint = "; the same command continues" if path else ""
        report.say(f"Stopped after step {trainer.step} of {steps}. {saved}{hint}.")
    elif last is not first:
        report.say(
            f"Held-out loss {first['loss']:.3f} -> {last['loss']:.3f} nats per byte, "
            f"indexer KL {first['kl']:.3f} -> {last['kl']:.3f}. {saved}."
        )
    if stop.requested():  # which also waits for rank 0's save: torchrun ends all with the first
        signal.raise_signal(stop.signal)


def _advance(trainer: Trainer, until: int, stop: _Stop, report: Report) -> float:
    """Trains up to step ``until``, waits for the device once, and returns the seconds taken."""
    start, began = trainer.step, time.perf_counter()
    pending = [trainer.train_step()]
    while trainer.step < until and not stop.requested():
        pending.append(trainer.train_step())
    rows = torch.stack(pending).tolist()
    seconds = time.perf_counter() - began
    metrics = {start + i: dict(zip(STEP_METRICS, r, strict=True)) for i, r in enumerate(rows, 1)}
    report.steps(metrics)
    for step, values in metrics.items():
        for name, value in values.items():
            if not math.isfinite(value):
                raise UserError(
                    f"training diverged: {name} is {value} at step {step}, and these weights are "
                    "not saved; try a lower --learning-rate"
                )
    newest = metrics[trainer.step]
    speed = _tokens(trainer, len(rows)) / seconds
    report.advance(trainer.step, newest["loss"], newest["kl"], speed)
    return seconds


def _largest(world: World | None, value: int) -> int:
    return world.largest(int(value)) if world else value


def _tokens(trainer: Trainer, steps: int) -> int:
    return steps * trainer.settings.batch * trainer.settings.context


@contextmanager
def _stop_requests(world: World | None) -> Iterator[_Stop]:
    """Defers the first Ctrl-C or SIGTERM, so that no step is cut in half."""
    stop = _Stop(world)
    requested_at = 0.0
    on_main_thread = threading.current_thread() is threading.main_thread()
    watched = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    handlers = {number: signal.getsignal(number) for number in watched}
    previous = {number: h for number, h in handlers.items() if h not in (None, signal.SIG_IGN)}

    def defer(number: int, _frame: object) -> None:
        # Launchers such as make pass a signal on, so a repeat this soon is the same request.
        nonlocal requested_at
        if not requested_at:
            stop.signal, requested_at = number, time.monotonic()
        elif time.monotonic() - requested_at > 1:
            raise KeyboardInterrupt

    for number in previous:
        signal.signal(number, defer)
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
