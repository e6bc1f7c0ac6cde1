"""Draws the headline cases of a saved run as SVG. It needs matplotlib."""

import io
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tercet.cli.bench.results import Result, Run
from tercet.cli.errors import UserError

_OURS = "tercet"
_STYLE = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": _OURS, "text.parse_math": False}
_COLUMNS = 3
_COLOURS = {
    _OURS: "#1f6fd0",
    "cuDNN": "#5a9e2f",
    "FlashMLA": "#d9822b",
    "FlashKDA": "#d9822b",
    "DeepGEMM": "#d9822b",
    "DeepGEMM's scores": "#edc39a",
    "FLA saving": "#b5b5b5",
    "TileLang": "#8e6bb8",
    "TileKernels": "#8e6bb8",
    "torch.compile": "#b5b5b5",
}
_OTHER_COLOUR = "#6b6b6b"


class _Rates(NamedTuple):
    """TFLOPS against context length, of the cases that begin with a prefix."""

    title: str
    prefix: str
    indexed_prefix: str | None = None


class _Times(NamedTuple):
    """Bars, with a label for each case that begins with a prefix."""

    title: str
    prefix: str
    labels: Mapping[str, str]


_CONTEXTS = ("8k", "32k", "128k")
_KDA_SHAPES = {
    "h96": "8K x 96",
    "h32": "8K x 32",
    "h32-slow": "8K x 32\nslow decay",
    "h8": "32K x 8",
    "h32-batch": "4 x 4K\nx 32",
}
_MHC_FORMS = {
    "separate-c4096": "pre, post",
    "through-c4096": "handed through",
    "fused-c4096": "fused",
}
_PANELS = (
    _Rates("Attention forward; 64 heads, 2048 picks", "forward-h64", "forward-indexed-h64"),
    _Rates("Attention backward; 64 heads, 2048 picks", "backward-h64", "backward-indexed-h64"),
    _Rates("FP8 scores and top-k; 64 heads", "indexer-fp8"),
    _Times("KDA forward; tokens x heads", "kda-forward", _KDA_SHAPES),
    _Times("KDA forward + backward", "kda-train", _KDA_SHAPES),
    _Times("mHC forward + backward; 8K x 4 x 4096", "mhc-train", _MHC_FORMS),
)


def svg(run: Run) -> str:
    """A panel for each kind of headline case that the run has."""
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError:
        raise UserError("--chart needs matplotlib: pip install matplotlib") from None
    if "cuda" not in run.ceilings:
        raise UserError("--chart needs a run with GPU cases")
    ceilings, results = run.ceilings["cuda"], {result.name: result for result in run.results}
    panels = [panel for panel in _PANELS if _cases(panel, results)]
    if not panels:
        prefixes = ", ".join(panel.prefix for panel in _PANELS)
        raise UserError(f"--chart needs a headline case; their names begin with {prefixes}")

    rows, columns = math.ceil(len(panels) / _COLUMNS), min(len(panels), _COLUMNS)
    with rc_context(_STYLE):
        figure = Figure(figsize=(4.2 * columns, 3.5 * rows), layout="constrained")
        for place, panel in enumerate(panels, start=1):
            axes = figure.add_subplot(rows, columns, place, title=panel.title)
            if isinstance(panel, _Rates):
                _draw_rates(axes, panel, results, ceilings.flops_per_second)
            else:
                _draw_times(axes, panel, results)
            axes.spines[["top", "right"]].set_visible(False)
            if axes.get_legend_handles_labels()[1]:
                axes.legend(frameon=False, fontsize=7, ncols=2, loc="upper center")
        figure.suptitle(ceilings.device)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def _cases(panel: _Rates | _Times, results: Mapping[str, Result]) -> dict[str, Result]:
    """A panel's results, by the ends of their names."""
    ends = _CONTEXTS if isinstance(panel, _Rates) else panel.labels
    return {end: results[name] for end in ends if (name := f"{panel.prefix}-{end}") in results}


def _seconds(result: Result) -> dict[str, float]:
    """Each contender's time in its fastest form that passed its check."""
    times: dict[str, float] = {}
    for each in result.measurements:
        if each.status == "ok" and each.seconds:
            times[each.name] = min(each.seconds, times.get(each.name, each.seconds))
    return times


def _colours(cases: Mapping[str, Result]) -> dict[str, str]:
    names = (name for case in cases.values() for name in _seconds(case))
    return {name: _COLOURS.get(name, _OTHER_COLOUR) for name in (_OURS, *names)}


def _draw_rates(axes: Any, panel: _Rates, results: Mapping[str, Result], ceiling: float) -> None:
    def line(cases: Mapping[str, Result], name: str, style: str, **options: str) -> None:
        points = {
            _CONTEXTS.index(context): flops / seconds / 1e12
            for context, case in cases.items()
            if (flops := case.measurements[0].flops) and (seconds := _seconds(case).get(name))
        }
        if points:
            axes.plot([*points], [*points.values()], style, markersize=4, **options)

    cases = _cases(panel, results)
    for name, colour in _colours(cases).items():
        line(cases, name, "o-", color=colour, label=name)
    if panel.indexed_prefix:
        indexed = _cases(panel._replace(prefix=panel.indexed_prefix), results)
        for name, colour in _colours(indexed).items():
            line(indexed, name, "s--", color=colour, label=f"{name}, indexer's picks")
    axes.axhline(ceiling / 1e12, color="black", linestyle=":", label="bf16 matmul")
    axes.set(xlabel="keys", ylabel="TFLOPS")
    axes.set_xticks(range(len(_CONTEXTS)), [context.upper() for context in _CONTEXTS])
    axes.set_ylim(0, 1.35 * axes.get_ylim()[1])  # with room for the legend


def _draw_times(axes: Any, panel: _Times, results: Mapping[str, Result]) -> None:
    cases = _cases(panel, results)
    colours, times = _colours(cases), [_seconds(case) for case in cases.values()]
    width = 0.85 / len(colours)
    for name, colour in colours.items():
        bars = {
            place + (list(case).index(name) - (len(case) - 1) / 2) * width: case[name] * 1e3
            for place, case in enumerate(times)
            if name in case
        }
        if bars:
            drawn = axes.bar([*bars], [*bars.values()], width, color=colour, label=name)
            axes.bar_label(drawn, fmt="%.2f", fontsize=6, rotation=90, padding=2)
    axes.set(ylabel="ms")
    axes.set_xticks(range(len(cases)), [panel.labels[end] for end in cases])
    axes.margins(y=0.35)  # for the legend
