"""Print the tables of a result that `race.py` saved, and draw its plot beside it: `race_report.py RESULT.json`."""

import json
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

PLAIN, NO_DRAFTER, AUTO, LLAMA_PLAIN = "Plain `generate`", "No drafter", "`auto`", "llama.cpp"
SETS = {"humaneval": "code", "spec_bench": "mix"}


class Rates(NamedTuple):
    """Tokens a second."""

    end_to_end: float
    decoding: float
    prompt: float


def runs_of(case: dict[str, Any], method: str, prompt_set: str | None = None) -> list[dict[str, Any]]:
    return [run for run in case["runs"] if run["method"] == method and prompt_set in (None, run["set"])]


def rates(runs: list[dict[str, Any]]) -> Rates:
    seconds, reading, read = (sum(run[key] for run in runs) for key in ("seconds", "prompt_seconds", "prompt_tokens"))
    outputs = [output for run in runs for output in run["outputs"]]
    tokens = sum(map(len, outputs))
    return Rates(tokens / seconds, (tokens - len(outputs)) / (seconds - reading), read / reading)


def listed(case: dict[str, Any], key: str) -> list[str]:
    return list(dict.fromkeys(run[key] for run in case["runs"]))


def headline(results: dict[str, Any]) -> str:
    """Return `auto`'s three ratios, end to end."""
    rows = [["`auto`", "against plain `generate`", "speculation's own share", "against llama.cpp at its best"]]
    for name, case in results["cases"].items():
        methods = listed(case, "method")
        peers = [[each for each in methods if each.startswith(kind)] for kind in (PLAIN, NO_DRAFTER, LLAMA_PLAIN)]
        if AUTO in methods:
            rows.append([name, *(", ".join(_ratios(case, each)) for each in peers)])
    return _table(rows)


def details(results: dict[str, Any]) -> str:
    """Return each method's rates on each set, and how many of its outputs equal those of no drafter."""
    sets = listed(next(iter(results["cases"].values())), "set")
    columns = [f"{SETS.get(each, each)}: {rate}" for each, rate in product(sets, ("end to end", "decoding", "prompt"))]
    rows = [["case", "method", *columns, "identical", "GB/s"]]
    for name, case in results["cases"].items():
        for method in listed(case, "method"):
            cells = [f"{rate:.3g}" for each in sets for rate in rates(runs_of(case, method, each))]
            own, reference = ([out for run in runs_of(case, m) for out in run["outputs"]] for m in (method, NO_DRAFTER))
            same = "" if method == NO_DRAFTER else f"{sum(map(list.__eq__, own, reference))} of {len(own)}"
            steps = method != AUTO and " with " not in method and len(own) == len(runs_of(case, method))
            read = f"{case['weight_bytes'] * rates(runs_of(case, method)).decoding / 1e9:.1f}" if steps else ""
            rows.append([name if method == case["runs"][0]["method"] else "", method, *cells, same, read])
    return _table(rows)


def rounds(results: dict[str, Any]) -> str:
    """Return where the time of `auto`'s rounds goes, in milliseconds, beside one read of the target's weights."""
    phases = "draft", "score", "verify"
    rows = [["case", "set", "tokens", "drafted", *phases, "a plain step", "one read"]]
    for (name, case), prompt_set in product(results["cases"].items(), SETS):
        runs = [run for run in runs_of(case, AUTO, prompt_set) if "phases" in run]
        if num_rounds := sum(run["passes"] - 1 for run in runs):
            totals = [sum(len(run["outputs"][0]) - 1 for run in runs), sum(run["drafted"] for run in runs)]
            totals += [1e3 * sum(run["phases"][phase] for run in runs) for phase in phases]
            step = 1 / rates(runs_of(case, NO_DRAFTER, prompt_set)).decoding
            read = case["weight_bytes"] / results["bytes_a_second"]
            cells = [*(total / num_rounds for total in totals), 1e3 * step, 1e3 * read]
            rows.append([name, SETS[prompt_set], *(f"{cell:.1f}" for cell in cells)])
    return _table(rows)


def plot(results: dict[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    cases = {name: case for name, case in results["cases"].items() if len(listed(case, "method")) > 3}
    sets = listed(next(iter(cases.values())), "set")
    figure = Figure(figsize=(9, 2.2 * len(cases)), layout="constrained")
    grid = figure.subplots(len(cases), len(sets), sharey="row", sharex="row", squeeze=False)
    for axes, ((name, case), prompt_set) in zip(grid.flat, product(cases.items(), sets), strict=True):
        speeds = {each: rates(runs_of(case, each, prompt_set)).end_to_end for each in listed(case, "method")}
        order = sorted(speeds, key=lambda each: each in (NO_DRAFTER, AUTO))[::-1]
        colors = ["#2a6fb0" if each in (NO_DRAFTER, AUTO) else "#a0a0a0" for each in order]
        bars = axes.barh([each.replace("`", "") for each in order], [speeds[each] for each in order], color=colors)
        axes.bar_label(bars, fmt="%.1f", padding=2)
        axes.set_title(f"{name}: {SETS.get(prompt_set, prompt_set)}", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Tokens a second, end to end", fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "race"}):
        figure.savefig(path, metadata={"Date": None})


def report(path: Path) -> None:
    results = json.loads(path.read_text(encoding="utf-8"))
    print(f"{results['cpu']}, where PyTorch reads at most {results['bytes_a_second'] / 1e9:.1f} GB/s")
    print(headline(results), details(results), rounds(results), sep="\n\n")
    if any(len(listed(case, "method")) > 3 for case in results["cases"].values()):
        plot(results, path.with_suffix(".svg"))


def _ratios(case: dict[str, Any], peers: list[str]) -> Iterator[str]:
    for each in listed(case, "set") if peers else ():
        best = max(rates(runs_of(case, peer, each)).end_to_end for peer in peers)
        yield f"{rates(runs_of(case, AUTO, each)).end_to_end / best:.2f}x"


def _table(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


if __name__ == "__main__":
    report(Path(sys.argv[1]))
