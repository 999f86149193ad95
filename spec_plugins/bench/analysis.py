"""The arithmetic behind a report. A speed is tokens over seconds, each summed over the runs."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from spec_plugins.bench.results import PLAIN, Experiment, Results, Run, Sample

FIGURE_TOKENS = 128

# Student's t for a 95% interval, from so many degrees of freedom on.
_T = {1: 12.71, 2: 4.3, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 9: 2.26, 11: 2.2, 15: 2.13, 23: 2.07, 60: 2.0}


def speed(runs: Sequence[Run]) -> float:
    return sum(run.new_tokens for run in runs) / sum(run.seconds for run in runs)


def decode_speed(runs: Sequence[Run]) -> float:
    return sum(run.decode_tokens for run in runs) / sum(run.decode_seconds for run in runs)


def speedup(runs: Sequence[Run], plain: Sequence[Run]) -> float:
    """End to end. Where two outputs differ in length, the longer is timed up to the length of the shorter."""
    lengths = [min(run.new_tokens, reference.new_tokens) for run, reference in zip(runs, plain, strict=True)]
    return sum(map(_seconds_for, plain, lengths)) / sum(map(_seconds_for, runs, lengths))


def speedups(runs: Sequence[Run], plain: Sequence[Run]) -> list[float]:
    """On each prompt or batch."""
    return [speedup([run], [reference]) for run, reference in zip(runs, plain, strict=True)]


def _seconds_for(run: Run, tokens: int) -> float:
    """Else a method would gain by sampling a longer answer, over which to spread the prompt's pass."""
    surplus = min(run.new_tokens - tokens, run.decode_tokens)
    return run.seconds - (surplus and run.decode_seconds * surplus / run.decode_tokens)


def tasks(experiment: Experiment) -> list[str]:
    return list(dict.fromkeys(run.task for run in experiment.runs))


def samples(runs: Sequence[Run]) -> list[Sample]:
    return [sample for run in runs for sample in run.samples]


def interval(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and half the width of its 95% interval if there are values enough."""
    if len(values) < 2:
        return values[0], None
    t = _T[max(freedom for freedom in _T if freedom < len(values))]
    return statistics.fmean(values), t * statistics.stdev(values) / math.sqrt(len(values))


def accepted_by_position(runs: Sequence[Run]) -> list[tuple[int, int]]:
    """Return, for each depth of a draft, how often its token was accepted and how often all before it were."""
    counts: Counter[tuple[int, str]] = Counter()
    for run in runs:
        rows = [sample.origins or [] for sample in run.samples]
        for group in [rows] if run.in_step else [[row] for row in rows]:
            place = 0
            for column in zip_longest(*group):
                counts.update((place, origin) for origin in column)
                place = place + 1 if set(column) <= {"accepted", None} else 0
    places = max((place + 1 for place, origin in counts if origin in ("accepted", "recovered")), default=0)
    return [(counts[at, "accepted"], counts[at, "accepted"] + counts[at, "recovered"]) for at in range(places)]


def time_by_phase(runs: Sequence[Run]) -> dict[str, float]:
    """Seconds for each new token. Of transformers' methods, only the time to their first output is known."""
    seconds: dict[str, float] = dict.fromkeys(("prompt", "draft", "score", "verify"), 0.0)
    for run in runs:
        for phase in seconds:
            seconds[phase] += (run.phases or {"prompt": run.seconds - run.decode_seconds}).get(phase, 0.0)
    seconds["rest"] = sum(run.seconds for run in runs) - sum(seconds.values())
    return {phase: total / sum(run.new_tokens for run in runs) for phase, total in seconds.items()}


def fastest(results: Results) -> str:
    """Of plain decoding and this package's methods, over all the experiments."""
    first = results.begun[0]
    runs = {name: [run for each in results.begun for run in each.of(name)] for name in first.listed}
    names = [name for name in runs if name == PLAIN or first.methods[name].assistant]
    return max(names, key=lambda name: speedup(runs[name], runs[PLAIN]))


@dataclass(frozen=True)
class Point:
    """Of the paper's Figure 1."""

    length: int
    tokens_a_round: float
    round_seconds: float

    @property
    def efficiency(self) -> float:
        return self.tokens_a_round / (self.length + 1)

    @property
    def total_seconds(self) -> float:
        return FIGURE_TOKENS * self.round_seconds / self.tokens_a_round


@dataclass(frozen=True)
class Sweep:
    """What each draft length gave, and the four constants from which the paper's model predicts it."""

    measured: list[Point]
    acceptance: float  # of a token, given that all before it were accepted
    step: float  # seconds for a round with no draft
    draft_step: float  # seconds for each drafted token, with the draft's pass over the prompt shared out
    row: float  # seconds that each adds to scoring and verifying: the least-squares slope from `step`

    def predicted(self) -> Iterator[Point]:
        for length in (point.length for point in self.measured):
            tokens = sum(self.acceptance**count for count in range(length + 1))
            yield Point(length, tokens, self.step + length * (self.draft_step + self.row))


def sweep(experiment: Experiment) -> Sweep | None:
    """None for an experiment that has no range of draft lengths, or whose outputs were too short for a draft."""
    runs = {entry.length: experiment.of(name) for name, entry in experiment.methods.items() if entry.length is not None}
    rounds = {length: sum(run.target_passes - 1 for run in each) for length, each in runs.items()}
    drafting = [run for length, each in runs.items() if length for run in each]
    if len(runs) < 3 or not all(rounds.values()) or not (counts := accepted_by_position(drafting)):
        return None
    whole = {length: sum(run.decode_seconds for run in each) / rounds[length] for length, each in runs.items()}
    draft = {length: sum(run.phases.get("draft", 0) for run in each) / rounds[length] for length, each in runs.items()}
    measured = [Point(k, sum(run.decode_tokens for run in each) / rounds[k], whole[k]) for k, each in runs.items()]
    return Sweep(
        measured,
        acceptance=sum(accepted for accepted, _ in counts) / sum(reached for _, reached in counts),
        step=whole[0],
        draft_step=sum(run.phases.get("draft", 0) for run in drafting) / sum(run.drafted for run in drafting),
        row=sum(k * (whole[k] - draft[k] - whole[0]) for k in runs) / sum(k * k for k in runs),
    )
