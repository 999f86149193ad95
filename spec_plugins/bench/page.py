"""A benchmark's results as one HTML page, with no script and nothing to fetch."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from spec_plugins.bench import analysis, plots, tables
from spec_plugins.bench.results import PLAIN, Experiment, Results
from spec_plugins.utils.terminal import printable

_MAX_SAMPLES = 12  # of each experiment
_TEMPLATE = Path(__file__).with_name("page.html")


def render(results: Results) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["data_url"] = lambda svg: f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    paper = tables.beside_the_paper(results)
    page = environment.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(
        setting=results.setting,
        heading=tables.heading(results),
        paper=paper,
        differences=paper and tables.differences(results),
        sections=[_section(experiment, results) for experiment in results.begun],
        fastest=analysis.fastest(results),
        snippet=tables.snippet(results),
    )
    return printable(page)


def _section(experiment: Experiment, results: Results) -> dict[str, Any]:
    sweep = analysis.sweep(experiment)
    plain = experiment.of(PLAIN)
    drafting = [name for name in experiment.listed if any(run.drafted for run in experiment.of(name))]
    shown = max(drafting, key=lambda name: analysis.speedup(experiment.of(name), plain), default=None)
    return {
        "name": experiment.name,
        "scope": tables.scope(experiment),
        "sampled": experiment.generation["do_sample"],
        "by_method": tables.by_method(experiment, results.peak_bytes),
        "by_task": tables.by_task(experiment),
        "speedup": plots.speedup(experiment),
        "acceptance": plots.acceptance(experiment),
        "phases": plots.phases(experiment),
        "sweep": sweep,
        "figure_1": sweep and plots.figure_1(sweep),
        "shown": shown,
        "samples": _samples(experiment, shown) if shown else [],
    }


def _samples(experiment: Experiment, method: str) -> list[dict[str, Any]]:
    """The outputs to show: the first of each task, then the second of each, and so on."""
    samples: list[dict[str, Any]] = []
    for task in analysis.tasks(experiment):
        pairs = zip(experiment.of(method, task), experiment.of(PLAIN, task), strict=True)
        for turn, (run, plain) in enumerate(pairs):
            sample = run.samples[0]
            speedup = analysis.speedup([run], [plain])
            marked = [(text, origin) for text, origin in zip(sample.pieces, sample.origins or (), strict=False) if text]
            samples.append({"turn": turn, "run": run, "speedup": speedup, "prompt": sample.prompt, "marked": marked})
    return sorted(samples, key=lambda sample: sample["turn"])[:_MAX_SAMPLES]
