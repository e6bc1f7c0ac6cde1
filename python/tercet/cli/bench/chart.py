"""Draws the headline cases of a saved run as SVG. It needs matplotlib."""

import io
from collections.abc import Mapping
from typing import Any

from tercet.cli.bench.results import Result, Run
from tercet.cli.errors import UserError

_OURS = "tercet"
_PEER_COLOURS = ("#8c8c8c", "#c9c9c9")
_OUR_COLOUR = "#1f6fd0"
_STYLE = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": _OURS, "text.parse_math": False}

_CONTEXTS = ("8k", "32k", "128k")
_KDA_SHAPES = {"h96": "8K x 96", "h32": "8K x 32", "h8": "32K x 8", "h32-batch": "4 x 4K x 32"}
_BARS = {
    "KDA forward; tokens x heads": {f"kda-forward-{k}": v for k, v in _KDA_SHAPES.items()},
    "KDA forward + backward": {f"kda-train-{k}": v for k, v in _KDA_SHAPES.items()},
    "mHC forward + backward, 8K x 4 x 4096": {
        "mhc-train-separate-c4096": "pre, post",
        "mhc-train-through-c4096": "handed through",
        "mhc-train-fused-c4096": "fused",
    },
}


def svg(run: Run) -> str:
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError:
        raise UserError("--chart needs matplotlib: pip install matplotlib") from None
    if "cuda" not in run.ceilings:
        raise UserError("--chart needs a run with GPU cases")

    results = {result.name: result for result in run.results}
    bars = {title: cases for title, cases in _BARS.items() if cases.keys() & results.keys()}
    with rc_context(_STYLE):
        figure = Figure(figsize=(3.8 * (1 + len(bars)), 3.4), layout="constrained")
        attention, *others = figure.subplots(1, 1 + len(bars), squeeze=False).flat
        _draw_attention(attention, results, run.ceilings["cuda"].flops_per_second)
        for axes, (title, cases) in zip(others, bars.items(), strict=True):
            _draw_times(axes, title, {label: results.get(name) for name, label in cases.items()})
        for axes in figure.axes:
            axes.spines[["top", "right"]].set_visible(False)
            if axes.get_legend_handles_labels()[1]:
                axes.legend(frameon=False)
        figure.suptitle(run.ceilings["cuda"].device)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def _seconds(result: Result | None) -> dict[str, float]:
    """Each contender's time in its fastest form that passed its check."""
    times: dict[str, float] = {}
    for each in result.measurements if result else ():
        if each.status == "ok" and each.seconds:
            times[each.name] = min(each.seconds, times.get(each.name, each.seconds))
    return times


def _draw_attention(axes: Any, results: Mapping[str, Result], ceiling: float) -> None:
    axes.set(title="Sparse attention, 64 heads, 2048 picks", xlabel="keys", ylabel="TFLOPS")
    axes.axhline(ceiling / 1e12, color="black", linestyle=":", label="matmul")
    for direction, style in (("forward", "o-"), ("backward", "s--")):
        lines: dict[str, dict[int, float]] = {}
        for place, context in enumerate(_CONTEXTS):
            result = results.get(f"{direction}-h64-{context}")
            flops = result.measurements[0].flops if result else None
            for name, seconds in _seconds(result).items():
                if flops:
                    lines.setdefault(name, {})[place] = flops / seconds / 1e12
        for name, points in lines.items():
            colour = _OUR_COLOUR if name == _OURS else _PEER_COLOURS[0]
            axes.plot([*points], [*points.values()], style, c=colour, label=f"{name} {direction}")
    axes.set_xticks(range(len(_CONTEXTS)), [context.upper() for context in _CONTEXTS])
    axes.set_ylim(bottom=0)


def _draw_times(axes: Any, title: str, results: Mapping[str, Result | None]) -> None:
    axes.set(title=title, ylabel="ms")
    times = [_seconds(result) for result in results.values()]
    peers = sorted({name for case in times for name in case} - {_OURS})
    width = 0.8 / (1 + len(peers))
    for slot, name in enumerate([_OURS, *peers]):
        bars = {
            place + (slot - (len(case) - 1) / 2) * width: case[name] * 1e3
            for place, case in enumerate(times)
            if name in case
        }
        colour = _PEER_COLOURS[(slot - 1) % len(_PEER_COLOURS)] if slot else _OUR_COLOUR
        if bars:
            drawn = axes.bar([*bars], [*bars.values()], width, color=colour, label=name)
            axes.bar_label(drawn, fmt="%.2f", fontsize=6)
    axes.set_xticks(range(len(results)), [*results])
    axes.margins(y=0.3)  # for the legend
