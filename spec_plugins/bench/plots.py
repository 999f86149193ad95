"""The report's plots, each as SVG. They use no pyplot, and so no window and no global figure."""

import io
import textwrap
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from spec_plugins.bench import analysis
from spec_plugins.bench.results import PLAIN, Experiment
from spec_plugins.utils.terminal import printable

P = ParamSpec("P")

_STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser has glyphs for every script
    "svg.hashsalt": "",
    "text.parse_math": False,  # a name with dollar signs stays a name
}
_OURS = ("#0072b2", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#d55e00")
_THEIRS = ("#707070", "#b0b0b0", "#d8d8d8")
_PHASES = {
    "prompt": ("the prompt", "#707070"),
    "draft": ("drafting", "#e69f00"),
    "score": ("the target's passes", "#0072b2"),
    "verify": ("verifying", "#009e73"),
    "rest": ("the rest, not broken down", "#d0d0d0"),
}
_WIDTH = 9  # inches
_MAX_TASKS = 12
_MIN_SAMPLES = 5  # a depth in the draft with fewer samples is not plotted


def _svg(draw: Callable[P, Figure | None]) -> Callable[P, str | None]:
    @wraps(draw)
    def plot(*args: P.args, **kwargs: P.kwargs) -> str | None:
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure = draw(*args, **kwargs)
            if figure is None:
                return None
            text = io.StringIO()
            figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator")))
        return text.getvalue()

    return plot


@_svg
def speedup(experiment: Experiment) -> Figure:
    """A bar for each method and task, and a dot for each prompt."""
    tasks = analysis.tasks(experiment)
    groups: list[str | None] = [*tasks[:_MAX_TASKS]]
    if len(tasks) > 1:
        groups.append(None)  # all tasks together
    colours = _colours(experiment)
    figure, axes = _figure(3.8)
    width = 0.8 / len(colours)
    for index, (name, colour) in enumerate(colours.items()):
        places = [group + (index + 0.5) * width - 0.4 for group in range(len(groups))]
        pairs = [(experiment.of(name, task), experiment.of(PLAIN, task)) for task in groups]
        heights = [analysis.speedup(*pair) for pair in pairs]
        axes.bar(places, heights, width * 0.9, color=colour, label=_label(name))
        for place, pair in zip(places, pairs, strict=True):
            dots = analysis.speedups(*pair)
            axes.plot([place] * len(dots), dots, ".", color="black", markersize=3)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_xticks(range(len(groups)), [_label(task or "all tasks", 16) for task in groups], fontsize=9)
    axes.set_ylabel("speed-up over plain generate")
    axes.yaxis.set_major_formatter("{x:g}x")
    figure.legend(loc="outside lower center", ncols=2)
    return figure


@_svg
def acceptance(experiment: Experiment) -> Figure | None:
    figure, axes = _figure(3)
    for name, colour in _colours(experiment).items():
        shares = [
            accepted / reached
            for accepted, reached in analysis.accepted_by_position(experiment.of(name))
            if reached >= _MIN_SAMPLES
        ]
        if shares:
            axes.plot(range(1, len(shares) + 1), shares, ".-", color=colour, label=_label(name), clip_on=False)
    if not axes.lines:
        return None
    axes.set(xlabel="depth in the draft", ylabel="accepted", ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", ncols=2)
    return figure


@_svg
def phases(experiment: Experiment) -> Figure:
    names = experiment.listed
    figure, axes = _figure(1.1 + 0.38 * len(names))
    times = [analysis.time_by_phase(experiment.of(name)) for name in names]
    ends = [0.0] * len(names)
    for phase, (label, colour) in _PHASES.items():
        widths = [1e3 * seconds[phase] for seconds in times]
        bars = axes.barh(range(len(names)), widths, left=ends, color=colour, label=label)
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    axes.bar_label(bars, [f"{end:.0f}" if end >= 10 else f"{end:.1f}" for end in ends], padding=3)
    axes.set_yticks(range(len(names)), [_label(name, 36) for name in names])
    axes.set(xlabel="milliseconds for each new token", xlim=(0, 1.08 * max(ends)))
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=len(_PHASES))
    return figure


@_svg
def figure_1(sweep: analysis.Sweep) -> Figure:
    figure, panels = _figure(3.2, columns=3)
    values: dict[str, Callable[[analysis.Point], float]] = {
        f"seconds for {analysis.FIGURE_TOKENS} tokens": lambda point: point.total_seconds,
        "tokens a round, over K + 1": lambda point: point.efficiency,
        "milliseconds a round": lambda point: 1e3 * point.round_seconds,
    }
    lengths = [point.length for point in sweep.measured]
    for axes, (title, value) in zip(panels, values.items(), strict=True):
        axes.plot(lengths, list(map(value, sweep.predicted())), color=_THEIRS[0], label="predicted")
        axes.plot(lengths, list(map(value, sweep.measured)), "o", color=_OURS[0], label="measured")
        axes.set(xlabel="draft tokens, K", xticks=lengths, ylim=(0, 1.05 * axes.get_ylim()[1]))
        axes.set_title(title, fontsize=11)
    panels[0].legend()
    return figure


def _figure(height: float, columns: int = 1) -> tuple[Figure, Any]:
    figure = Figure((_WIDTH, height))
    return figure, figure.subplots(1, columns)


def _colours(experiment: Experiment) -> dict[str, str]:
    """The colour of each method but plain `generate`. Those of transformers get greys."""
    colours: dict[str, str] = {}
    for is_ours, palette in ((False, _THEIRS), (True, _OURS)):
        names = [
            name for name in experiment.listed if name != PLAIN and bool(experiment.methods[name].assistant) == is_ours
        ]
        colours |= {name: palette[index % len(palette)] for index, name in enumerate(names)}
    return colours


def _label(text: str, width: int = 50) -> str:
    return textwrap.fill(
        printable(text).encode(errors="backslashreplace").decode(), width, max_lines=2, placeholder="…"
    )
