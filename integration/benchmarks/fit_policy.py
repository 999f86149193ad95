"""Fit the numbers in spec_plugins/spec_decode/tuning.py, or switch the policy's mechanisms off one at a time.

    python integration/benchmarks/fit_policy.py recording.pt fit
    python integration/benchmarks/fit_policy.py recording.pt ablate

record_acceptance.py makes the recording. The fit uses every other prompt, and reports on the rest.
"""

import argparse
import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from replay import Output, Scenario, load, speedup

from spec_plugins.spec_decode import tuning
from spec_plugins.spec_decode.draft_step import DraftStep
from spec_plugins.spec_decode.drafter_slot import DrafterSlot

TEAM, WITH_COPY = ("ngram", "model"), ("ngram", "model", "self")
SCENARIOS = {
    "auto": Scenario("bfloat16", TEAM),
    "sampled": Scenario("bfloat16", TEAM, "random"),
    "coupled": Scenario("bfloat16", TEAM, "coupled"),
    "with copy": Scenario("float32", WITH_COPY),
    "with copy, sampled": Scenario("float32", WITH_COPY, "random"),
    "copy alone": Scenario("float32", ("ngram", "self")),
    "model alone": Scenario("float32", ("model",)),
    "lookup alone": Scenario("bfloat16", ("ngram",)),
    "small target": Scenario("bfloat16", ("ngram",), step_seconds=0.002),
    "poor draft": Scenario("bfloat16", ("poor",)),
    "useless draft": Scenario("bfloat16", ("useless",)),
    "batch 5": Scenario("bfloat16", TEAM, batch_size=5),
    "batch 10": Scenario("float32", TEAM, batch_size=10),
}
ABLATIONS: dict[str, list[tuple[Any, str, Any]]] = {
    "alternatives": [(tuning, "NUM_ALTERNATIVES", 0)],
    "all guesses": [
        (DraftStep, "guess", lambda *_: []),
        (DraftStep, "after_draw", lambda *_: None),
        (DrafterSlot, "costly_helper", None),
    ],
    "a model's guesses": [(DrafterSlot, "costly_helper", None)],
    "learning the bias": [(tuning, "LEARNING_RATE", 0)],
    "weighing the slowest": [(tuning, "BATCH_LAG", 1e9), (tuning, "BATCH_WORTH", 1)],
}
MIN_GAIN = 1.005  # a smaller one is within the replay's own noise
PASSES = 2


def speedups(tables: Mapping[str, Any], outputs: Sequence[Output], seeds: int) -> dict[str, float]:
    return {name: speedup(scenario, tables, outputs, seeds) for name, scenario in SCENARIOS.items()}


def neighbours(name: str) -> list[float]:
    """Return half and twice the present value. For a share near 1, that is of its distance from 1."""
    value = getattr(tuning, name)
    if name in ("DECAY", "GUESS_WORTH", "BATCH_WORTH"):
        return [round(1 - (1 - value) * factor, 4) for factor in (0.5, 2)]
    return [type(value)(value * factor) or value for factor in (0.5, 2)]


def fit(tables: Mapping[str, Any], outputs: Sequence[Output]) -> None:
    """Search one number at a time for the best geometric mean of the scenarios' speedups."""
    prompts = [outputs[index : index + 2] for index in range(0, len(outputs), 2)]  # greedy, then sampled
    train, held_out = ([each for pair in half for each in pair] for half in (prompts[::2], prompts[1::2]))

    def score(on: Sequence[Output]) -> float:
        return statistics.geometric_mean(speedups(tables, on, seeds=2).values())

    names, best, before = [name for name in vars(tuning) if name.isupper()], score(train), score(held_out)
    for _ in range(PASSES):
        start = best
        for name in names:
            for value in neighbours(name):
                with patch.object(tuning, name, value):
                    found = score(train)
                print(f"{name} = {value}: {found / best - 1:+.1%}", flush=True)
                if found > MIN_GAIN * best:
                    best = found
                    setattr(tuning, name, value)
                    break
        if best == start:
            break
    print("", *(f"{name} = {getattr(tuning, name)}" for name in names), sep="\n")
    print(f"On the other prompts: {before:.3f}x before, {score(held_out):.3f}x after.")


def ablate(tables: Mapping[str, Any], outputs: Sequence[Output]) -> None:
    columns = {"speedup": (base := speedups(tables, outputs, seeds=3))}
    for name, patches in ABLATIONS.items():
        with ExitStack() as stack:
            for each in patches:
                stack.enter_context(patch.object(*each))
            columns[f"without {name}"] = speedups(tables, outputs, seeds=3)
    print("| scenario |", " | ".join(columns), "|")
    for name, value in base.items():
        changes = (f"{column[name] / value - 1:+.1%}" for column in list(columns.values())[1:])
        print(f"| {name} | {value:.2f}x |", " | ".join(changes), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recording")
    parser.add_argument("task", choices=["fit", "ablate"])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    {"fit": fit, "ablate": ablate}[arguments.task](*load(arguments.recording))
