"""Shows results as plain text, a row at a time, or as Markdown."""

import itertools
import math
import textwrap
from collections.abc import Iterable, Iterator

from tercet.cli.bench import model
from tercet.cli.bench.contenders import PLAIN
from tercet.cli.bench.results import Ceilings, Measurement, Result, Run

_LINE_WIDTH = 100
_COLUMNS = {
    "case": "<27",
    "backend": "<7",
    "time": ">8",
    "unqueued": ">8",
    "TFLOPS": ">6",
    "GB/s": ">6",
    "ceiling": ">7",
    "memory": ">8",
    "error": ">5",
    "speed-up": "",
}


def versions_line(run: Run) -> str:
    return ", ".join(f"{name} {version}" for name, version in run.versions.items())


def ceilings_line(ceilings: Ceilings) -> str:
    return (
        f"{ceilings.device}: matmul {_figure(ceilings.flops_per_second / 1e12)} TFLOPS, "
        f"copy {_figure(ceilings.bytes_per_second / 1e9)} GB/s"
    )


def heading(title: str) -> str:
    return f"\n{title}\n{_aligned(_COLUMNS)}"


def row(result: Result, ceilings: Ceilings | None) -> str:
    """A case's line, and below it its notes."""
    notes = (
        textwrap.fill(note, _LINE_WIDTH, initial_indent="    ", subsequent_indent="      ")
        for note in _notes(result)
    )
    return "\n".join([_aligned(_cells(result, ceilings)), *notes])


def missing_peers(run: Run) -> list[str]:
    reasons = (reason for result in run.results for reason in _reasons(result, "missing"))
    return list(dict.fromkeys(reasons))


def markdown(run: Run) -> str:
    facts = [run.date, versions_line(run), *map(ceilings_line, run.ceilings.values())]
    lines = [f"- {_escaped(fact)}" for fact in facts + missing_peers(run)]
    for title, members in itertools.groupby(run.results, lambda result: result.title):
        results = list(members)
        lines += ["", f"**{_escaped(title)}**", "", _piped(_COLUMNS)]
        lines.append(_piped("--:" if ">" in layout else "---" for layout in _COLUMNS.values()))
        lines += [_piped(_cells(result, run.ceilings.get(result.device))) for result in results]
        notes = [f"{result.name}: {note}" for result in results for note in _notes(result)]
        lines += [""] * bool(notes) + [f"- {_escaped(note)}" for note in notes]
    return "\n".join(lines)


def _cells(result: Result, ceilings: Ceilings | None) -> list[str]:
    ours, *peers = result.measurements
    cells = dict.fromkeys(_COLUMNS, "-") | {"case": result.name, "backend": ours.backend or "-"}
    for column, seconds in (("time", ours.seconds), ("unqueued", ours.unqueued_seconds)):
        if seconds:
            cells[column] = _time(seconds)
    if ours.seconds and ours.flops and ours.traffic_bytes:
        flop_rate, byte_rate = ours.flops / ours.seconds, ours.traffic_bytes / ours.seconds
        cells["TFLOPS"], cells["GB/s"] = _figure(flop_rate / 1e12), _figure(byte_rate / 1e9)
        if ceilings:
            shares = flop_rate / ceilings.flops_per_second, byte_rate / ceilings.bytes_per_second
            cells["ceiling"] = f"{max(shares):.0%}"
    if ours.peak_bytes:
        cells["memory"] = _memory(ours.peak_bytes)
    if ours.errors:
        worst = max(math.inf if error is None else error for error in ours.errors.values())
        cells["error"] = f"{worst:.0e}" if worst else "0"
    by_name = itertools.groupby(peers, lambda peer: peer.name)
    verdicts = ", ".join(_verdict(ours, list(forms)) for _, forms in by_name)
    cells["speed-up"] = {"ok": verdicts or "-", "missing": "missing"}.get(ours.status, "FAILED")
    return list(cells.values())


def _verdict(ours: Measurement, forms: list[Measurement]) -> str:
    """How Tercet compares with the fastest form of one peer."""
    name = forms[0].name
    if any(form.status == "failed" for form in forms):
        return f"{name} FAILED"
    if all(form.status == "out of memory" for form in forms):
        return f"{name} does not fit"
    times = [form.seconds for form in forms if form.seconds]
    if not (times and ours.seconds):
        return f"{name} missing"
    if name == PLAIN.name:
        return f"{ours.seconds / min(times):.2f}x plain's time"
    return f"{min(times) / ours.seconds:.2f}x {name}"


def _notes(result: Result) -> Iterator[str]:
    if (overlap := result.measurements[0].overlap) is not None:
        yield f"neighbouring queries share {overlap:.0%} of their picks"
    if seconds := result.measurements[0].autograd_seconds:
        yield f"{_time(seconds)} with autograd"
    if result.name.partition("-")[0] in model.GROUPS:
        yield from _costs(result.measurements[1:])
    yield from _reasons(result, "failed")


def _costs(peers: list[Measurement]) -> Iterator[str]:
    """The time and memory of each peer's fastest form."""
    for _, forms in itertools.groupby(peers, lambda peer: peer.name):
        timed = [(f.seconds, f.peak_bytes, _label(f)) for f in forms if f.seconds and f.peak_bytes]
        if timed:
            seconds, peak_bytes, label = min(timed)
            yield f"{label} takes {_time(seconds)} and {_memory(peak_bytes)}"


def _reasons(result: Result, status: str) -> Iterator[str]:
    for measurement in result.measurements:
        if measurement.status == status:
            yield f"{_label(measurement)}: {measurement.message}"


def _label(measurement: Measurement) -> str:
    return f"{measurement.name} ({measurement.form})" if measurement.form else measurement.name


def _time(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ("us", "ms", "s"))


def _memory(size_bytes: int) -> str:
    return _scaled(size_bytes / 1024, 1024, ("KiB", "MiB", "GiB"))


def _figure(value: float) -> str:
    """Three significant digits, at most four decimals, and no exponent."""
    decimals = 2 - math.floor(math.log10(float(f"{value:.3g}") or 1))
    return f"{value:.{min(max(decimals, 0), 4)}f}"


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    if value < 999.5 or len(units) == 1:
        return f"{_figure(value)} {units[0]}"
    return _scaled(value / step, step, units[1:])


def _aligned(cells: Iterable[str]) -> str:
    return " ".join(map(format, cells, _COLUMNS.values()))


def _piped(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(_escaped, cells))} |"


def _escaped(text: str) -> str:
    return "".join(f"\\{c}" if c in "\\|*<[`" else c for c in " ".join(text.split()))
