"""The arithmetic behind a report. A speed is a throughput: the runs' total tokens over their total seconds."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from spec_plugins.bench.results import PLAIN, Experiment, Results, Run, Sample

FIGURE_TOKENS = 128

# Student's t for a 95% interval, by degrees of freedom. An entry also serves the degrees up to the next one.
_T = {1: 12.71, 2: 4.3, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 9: 2.26, 11: 2.2, 15: 2.13, 23: 2.07, 60: 2.0}


def speed(runs: Sequence[Run]) -> float:
    return sum(run.new_tokens for run in runs) / sum(run.seconds for run in runs)


def decode_speed(runs: Sequence[Run]) -> float:
    return sum(run.decode_tokens for run in runs) / sum(run.decode_seconds for run in runs)


def speedup(runs: Sequence[Run], plain: Sequence[Run]) -> float:
    """The end-to-end speed-up. Of two outputs that differ in length, the longer is timed up to the shorter's length."""
    lengths = [min(run.new_tokens, reference.new_tokens) for run, reference in zip(runs, plain, strict=True)]
    return sum(map(_seconds_for, plain, lengths)) / sum(map(_seconds_for, runs, lengths))


def speedups(runs: Sequence[Run], plain: Sequence[Run]) -> list[float]:
    """The end-to-end speed-up on each prompt or batch."""
    return [speedup([run], [reference]) for run, reference in zip(runs, plain, strict=True)]


def _seconds_for(run: Run, tokens: int) -> float:
    """The time that `run` took for its first `tokens` new tokens.

    Timing whole outputs would favour a method that sampled a longer answer, over which to spread its prefill.
    """
    surplus = min(run.new_tokens - tokens, run.decode_tokens)
    return run.seconds - (surplus and run.decode_seconds * surplus / run.decode_tokens)


def tasks(experiment: Experiment) -> list[str]:
    return list(dict.fromkeys(run.task for run in experiment.runs))


def samples(runs: Sequence[Run]) -> list[Sample]:
    return [sample for run in runs for sample in run.samples]


def interval(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and half the width of its 95% interval if there are at least two values."""
    if len(values) < 2:
        return values[0], None
    t = _T[max(freedom for freedom in _T if freedom < len(values))]
    return statistics.fmean(values), t * statistics.stdev(values) / math.sqrt(len(values))


def accepted_by_position(runs: Sequence[Run]) -> list[tuple[int, int]]:
    """Return, for each depth of a draft, how often its token was accepted and how often all before it were."""
    counts: Counter[tuple[int, str]] = Counter()
    for run in runs:
        rows = [sample.origins or [] for sample in run.samples]
        groups = [rows] if run.in_step else [[row] for row in rows]  # the rows of a group share their rounds
        for group in groups:
            depth = 0
            for column in zip_longest(*group):
                counts.update((depth, origin) for origin in column)
                depth = depth + 1 if set(column) <= {"accepted", None} else 0
    num_depths = max((depth + 1 for depth, origin in counts if origin in ("accepted", "recovered")), default=0)
    return [
        (counts[depth, "accepted"], counts[depth, "accepted"] + counts[depth, "recovered"])
        for depth in range(num_depths)
    ]


def time_by_phase(runs: Sequence[Run]) -> dict[str, float]:
    """Each phase's seconds per new token. For transformers' methods, only the time to the first output is known."""
    seconds: dict[str, float] = dict.fromkeys(("prompt", "draft", "score", "verify"), 0.0)
    for run in runs:
        for phase in seconds:
            seconds[phase] += (run.phases or {"prompt": run.seconds - run.decode_seconds}).get(phase, 0.0)
    seconds["rest"] = sum(run.seconds for run in runs) - sum(seconds.values())
    return {phase: total / sum(run.new_tokens for run in runs) for phase, total in seconds.items()}


def fastest(results: Results) -> str:
    """The name of the fastest method over all experiments, among plain decoding and this package's methods."""
    first = results.begun[0]
    runs = {name: [run for experiment in results.begun for run in experiment.of(name)] for name in first.listed}
    names = [name for name in runs if name == PLAIN or first.methods[name].assistant]
    return max(names, key=lambda name: speedup(runs[name], runs[PLAIN]))


@dataclass(frozen=True)
class Point:
    """One draft length's point in the paper's Figure 1."""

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
    acceptance: float  # the chance that a draft token is accepted, given that all before it were
    step: float  # seconds for a round with no draft
    draft_step: float  # seconds for each drafted token, including a share of the draft model's prefill
    row: float  # seconds that each drafted token adds to scoring and verifying: the least-squares slope from `step`

    def predicted(self) -> Iterator[Point]:
        for length in (point.length for point in self.measured):
            tokens = sum(self.acceptance**count for count in range(length + 1))
            yield Point(length, tokens, self.step + length * (self.draft_step + self.row))


def sweep(experiment: Experiment) -> Sweep | None:
    """Fit the paper's model. None if the experiment has no range of draft lengths, or outputs too short to draft."""
    by_length = {
        entry.length: experiment.of(name) for name, entry in experiment.methods.items() if entry.length is not None
    }
    rounds = {k: sum(run.target_passes - 1 for run in runs) for k, runs in by_length.items()}
    if len(by_length) < 3 or not all(rounds.values()):
        return None
    drafting = [run for k, runs in by_length.items() if k for run in runs]
    counts = accepted_by_position(drafting)
    if not counts:
        return None
    # Seconds a round at each draft length: for the whole round, and for its drafting alone.
    whole = {k: sum(run.decode_seconds for run in runs) / rounds[k] for k, runs in by_length.items()}
    draft = {k: sum(run.phases.get("draft", 0) for run in runs) / rounds[k] for k, runs in by_length.items()}
    measured = [Point(k, sum(run.decode_tokens for run in runs) / rounds[k], whole[k]) for k, runs in by_length.items()]
    return Sweep(
        measured,
        acceptance=sum(accepted for accepted, _ in counts) / sum(reached for _, reached in counts),
        step=whole[0],
        draft_step=sum(run.phases.get("draft", 0) for run in drafting) / sum(run.drafted for run in drafting),
        row=sum(k * (whole[k] - draft[k] - whole[0]) for k in by_length) / sum(k * k for k in by_length),
    )
