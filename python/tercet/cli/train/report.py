"""What a run shows on the terminal and writes to its log."""

import json
import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from tercet._backends import Plan
from tercet.cli.errors import UserError

LOG_FORMAT = {"format": "tercet-train-log", "version": 1}

_ROW = "{:>7}  {:>13}  {:>10}  {:>11}  {:>9}"
_NAMES_WIDTH = 62


class Report:
    """Prints lines, with a progress bar under them on a terminal, and appends to a JSON log.

    Of several ranks, all but the first are ``silent``.
    """

    def __init__(self, log: Path | None, *, silent: bool = False) -> None:
        self._console = Console(soft_wrap=True, quiet=silent)
        self._log, self._has_header, self._stage = None if silent else log, False, ""
        self._bar = Progress(
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
        )

    def say(self, line: str, style: str = "") -> None:
        """Prints a line literally, escaping what a terminal would obey or could not show."""
        shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
        encoding = self._console.encoding
        shown = shown.encode(encoding, "backslashreplace").decode(encoding)
        self._console.print(Text(shown, style))

    def fact(self, label: str, value: str) -> None:
        self.say(f"{label:<11}{value}")

    def log(self, *records: dict[str, object]) -> None:
        if self._log is None:
            return
        lines = (json.dumps({k: _finite(v) for k, v in r.items()}) + "\n" for r in records)
        try:
            self._log.parent.mkdir(parents=True, exist_ok=True)
            with self._log.open("a", encoding="utf-8") as file:
                file.writelines(lines)
        except OSError as error:
            raise UserError(f"cannot write the log {self._log}: {error.strerror}") from None

    def stage(self, dense: bool, first: int, last: int) -> None:
        """Opens a stage, which has its own backends and its own table."""
        self._stage, self._has_header = "warm-up" if dense else "sparse", False
        keys = "every visible key" if dense else "the indexer's picks"
        self.say("")
        self.fact("stage", f"{self._stage}, steps {first} to {last}: attention takes {keys}")

    def steps(self, metrics: dict[int, dict[str, float]]) -> None:
        about = {"event": "step", "stage": self._stage}
        self.log(*({**about, "step": step, **values} for step, values in metrics.items()))

    def backends(self, plans: Sequence[Plan]) -> None:
        """Names the backend that each operator took. The reference launches none."""
        taken: dict[str, list[str]] = {}
        for backend, operator in dict.fromkeys((plan.backend, plan.operator) for plan in plans):
            taken.setdefault(backend, []).append(operator)
        for backend, operators in (taken or {"reference": ["plain PyTorch"]}).items():
            # A backward pass is named only if it left its forward pass's backend.
            implied = {f"{operator}_backward" for operator in operators}
            names = ", ".join(operator for operator in operators if operator not in implied)
            for line in textwrap.wrap(names, _NAMES_WIDTH):
                self.fact("backend", f"{backend}: {line}")
        self.log({"event": "backends", "stage": self._stage, "operators": taken})

    def evaluation(self, step: int, metrics: dict[str, float], speed: float | None) -> None:
        if not self._has_header:
            self._has_header = True
            self.say("")
            header = _ROW.format("step", "held-out loss", "indexer KL", "mass caught", "tokens/s")
            self.say(header, "bold")
        cells = f"{metrics['loss']:.4f}", f"{metrics['kl']:.4f}", f"{metrics['caught_mass']:.1%}"
        self.say(_ROW.format(step, *cells, f"{speed:,.0f}" if speed else "-"))
        self.log({"event": "eval", "step": step, **metrics, "tokens_per_second": speed})

    @contextmanager
    def progress(self, step: int, steps: int) -> Iterator[None]:
        self._task = self._bar.add_task("", total=steps, completed=step)
        if self._console.is_interactive:
            self._bar.start()
        try:
            yield
        finally:
            if self._console.is_interactive:
                self._bar.stop()

    def advance(self, step: int, loss: float, kl: float, speed: float) -> None:
        status = f"{self._stage}  loss {loss:.3f}  KL {kl:.3f}  {speed:,.0f} tokens/s"
        self._bar.update(self._task, completed=step, description=status)


def _finite(value: object) -> object:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
