"""The sentences and tables of a report, for the terminal and the page alike."""

from collections.abc import Sequence
from typing import NamedTuple

from spec_plugins.bench import analysis
from spec_plugins.bench.analysis import decode_speed, samples, speed, speedup
from spec_plugins.bench.paper import LENGTH
from spec_plugins.bench.results import PLAIN, Experiment, Results, Run

_UNUSUAL = {
    "batch_size": (1, "batches of {}"),
    "quantize": (None, "quantized with {}"),
    "disk_layers": (0, "{} layers on disk"),
    "processes": (1, "sharded over {} processes"),
}


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def heading(results: Results) -> str:
    setting = results.setting
    unusual = [text.format(setting[key]) for key, (usual, text) in _UNUSUAL.items() if setting[key] != usual]
    return ", ".join([setting["model"], setting["dtype"], setting["device"], *unusual])


def scope(experiment: Experiment) -> str:
    count = experiment.done
    generation = experiment.generation
    runs = f"{count} of {experiment.planned} runs" if count < experiment.planned else f"{count} run{'s' * (count > 1)}"
    shaping = [f"{key} {value}" for key, value in generation.items() if key not in ("do_sample", "max_new_tokens")]
    decoding = ", ".join(["sampled" if generation["do_sample"] else "greedy", *shaping])
    return f"{runs} of each method, {decoding}, up to {generation['max_new_tokens']} new tokens"


def by_method(experiment: Experiment, peaks: dict[str, int]) -> Table:
    plain = experiment.of(PLAIN)
    rows = []
    for name in experiment.listed:
        runs = experiment.of(name)
        drafted = sum(run.drafted for run in runs)
        spread = analysis.speedups(runs, plain)
        row = {
            "method": name,
            "tokens/s": f"{speed(runs):.2f}",
            "end to end": f"{speedup(runs, plain):.2f}x",
            "range": "-" if name == PLAIN else f"{min(spread):.2f}-{max(spread):.2f}",
            "decode only": _ratio(decode_speed(runs), decode_speed(plain)),
            "tokens/pass": f"{sum(run.new_tokens for run in runs) / sum(run.target_passes for run in runs):.2f}",
        }
        if any(len(run.samples) > 1 for run in runs):
            row["per row"] = f"{sum(run.new_tokens for run in runs) / sum(run.row_passes for run in runs):.2f}"
        row["accepted"] = f"{sum(run.accepted for run in runs) / drafted:.0%}" if drafted else "-"
        if peaks:
            row["peak MB"] = f"{peaks[name] / 1e6:.0f} ({peaks[name] / peaks[PLAIN] - 1:+.1%})"
        rows.append(row | _quality(runs, plain))
    return Table(list(rows[0]), [list(row.values()) for row in rows])


def by_task(experiment: Experiment) -> Table | None:
    tasks = analysis.tasks(experiment)
    rows = [
        [name, *(f"{speedup(experiment.of(name, task), experiment.of(PLAIN, task)):.2f}x" for task in tasks)]
        for name in experiment.listed
        if name != PLAIN
    ]
    return Table(["end to end, by task", *tasks], rows) if len(tasks) > 1 else None


def beside_the_paper(results: Results) -> Table | None:
    rows = []
    for experiment in results.begun:
        if experiment.paper_speedup:
            by_length = {entry.length: name for name, entry in experiment.methods.items() if entry.assistant}
            plain, no_draft, fixed, auto = map(experiment.of, (PLAIN, by_length[0], by_length[LENGTH], by_length[None]))
            pairs = ((fixed, plain), (fixed, no_draft), (auto, plain), (auto, no_draft))
            ratios = [_ratio(decode_speed(runs), decode_speed(reference)) for runs, reference in pairs]
            rows.append([experiment.name, f"{experiment.paper_speedup:.2f}x", *ratios])
    header = ["Table 1, decode only", "the paper", f"K={LENGTH}", "against K=0", "auto", "against K=0"]
    return Table(header, rows) if rows else None


def differences(results: Results) -> str:
    """A paragraph on how this run's setting differs from the paper's."""
    setting = results.setting
    draft = next(entry.assistant["model"] for entry in results.experiments[0].methods.values() if entry.assistant)
    count = setting["parameters"]
    size = f"{count / 1e9:.3g}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
    return (
        f"The paper ran a 70B target with a 4B draft on 16 TPU v4s, on XSum and HumanEval. This run has a "
        f"{size} target with the draft {draft} on {setting['device']}, on your prompts. "
        f"K={LENGTH} is the paper's algorithm, though on a CPU a draft of 20M parameters or more runs at 8 bits. auto "
        "adds lookups, trees, adaptive lengths and, where it pays, a copy of the target. Ratios are against plain "
        "generate, and then against K=0, which is this package's kernels with no draft: that leaves speculation's own "
        "share."
    )


def snippet(results: Results) -> str:
    """The line of Python that decodes with the fastest method."""
    assistant = results.begun[0].methods[analysis.fastest(results)].assistant or False
    return f"spec_plugins.enable(model).generate(**inputs, assistant={assistant!r})"


def _quality(runs: Sequence[Run], plain: Sequence[Run]) -> dict[str, str]:
    pairs = list(zip(samples(runs), samples(plain), strict=True))
    scores = [
        (ours.log_prob, theirs.log_prob)
        for ours, theirs in pairs
        if ours.log_prob is not None and theirs.log_prob is not None
    ]
    if not scores:
        return {"identical": f"{sum(ours.tokens == theirs.tokens for ours, theirs in pairs)}/{len(pairs)}"}
    gaps = "-" if runs[0].method == PLAIN else _interval([ours - theirs for ours, theirs in scores])
    return {"log-prob": _interval([ours for ours, _ in scores]), "against plain": gaps}


def _interval(values: Sequence[float]) -> str:
    mean, half = analysis.interval(values)
    return f"{mean:+.3f}" if half is None else f"{mean:+.3f} ± {half:.3f}"


def _ratio(speed: float, reference: float) -> str:
    return f"{speed / reference:.2f}x" if speed and reference else "-"
