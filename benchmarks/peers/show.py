"""Results as a Markdown table, as figures against their target, and as a chart."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.peers.contenders import CONTENDERS
from benchmarks.peers.race import Result
from benchmarks.report import Figure

_OVER_FASTEST = 3
_HEADINGS = (
    "workload",
    "loader",
    "files",
    "1,000 rows/s",
    "first batch, s",
    "peak, MB",
    "groups a batch",
    "converting, s",
)


def median(result: Result, what: str = "rate") -> float:
    return statistics.median(run[what] for run in result.runs) if result.runs else 0


def is_ours(result: Result) -> bool:
    return CONTENDERS[result.contender].package == "gpuload"


def table(results: list[Result]) -> str:
    lines = ["| " + " | ".join(_HEADINGS) + " |", "| --- " * len(_HEADINGS) + "|"]
    for own in results:
        cells = ["", own.failure or "", "", "", "", ""]
        if own.runs:
            cells = [str(own.files), _spread(own, "rate", 1e-3), _spread(own, "first", 1)]
            cells += [f"{own.peak_bytes / 1e6:,.0f}", f"{median(own, 'groups'):.1f}"]
            cells.append(_short(own.convert_seconds) if own.convert_seconds else "")
        lines.append("| " + " | ".join([own.workload, own.contender, *cells]) + " |")
    return "\n".join(lines)


def figures(results: list[Result]) -> Iterator[Figure]:
    for ours in (own for own in results if is_ours(own) and own.runs):
        if peers := [own for own in results if own.workload == ours.workload and own.runs and not is_ours(own)]:
            best = max(peers, key=median)
            name = f"{ours.workload}: {ours.contender} over the fastest peer"
            yield Figure(name, median(ours) / median(best), "", best.contender, at_least=_OVER_FASTEST)


def chart(results: list[Result], path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure as Canvas

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gpuload", "font.size": 9})
    names = list(dict.fromkeys(own.workload for own in results))
    canvas = Canvas(figsize=(1.5 + 2.1 * len(names), 2.7), layout="constrained")
    for name, axes in zip(names, canvas.subplots(1, len(names), sharey=True, squeeze=False)[0], strict=True):
        own = [result for result in results if result.workload == name]
        rates, colours = list(map(median, own)), ["#1f6feb" if is_ours(result) else "#9aa4ae" for result in own]
        bars = axes.barh([result.contender for result in own], rates, color=colours)
        axes.bar_label(bars, [f"{_short(rate / 1e3)}k" if rate else "failed" for rate in rates], padding=3)
        axes.set(title=name, xticks=[], xlim=(0, 1.35 * max(*rates, 1)), ylim=(len(own) - 0.5, -0.5))
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    canvas.supxlabel("shuffled rows a second, on two CPU cores", fontsize=9)
    canvas.savefig(path, metadata={"Date": None, "Creator": None})


def _spread(result: Result, what: str, scale: float) -> str:
    values = [run[what] * scale for run in result.runs]
    return f"{_short(statistics.median(values))} ({_short(min(values))}-{_short(max(values))})"


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"
