"""The figures of one call, and `record` to collect them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

# A draft token; the target's own in place of a rejected one; its own after a whole draft; its own with no draft.
Origin = Literal["accepted", "recovered", "bonus", "plain"]


@dataclass
class Tally:
    """Drafted tokens, and how many of them were accepted."""

    drafted: int = 0
    accepted: int = 0

    @property
    def acceptance_rate(self) -> float:
        return self.accepted / self.drafted if self.drafted else 0.0


@dataclass
class Speculation(Tally):
    """What speculation did in one `generate` call."""

    new_tokens: int = 0
    target_passes: int = 0  # the prompt's included
    by_position: list[Tally] = field(default_factory=list)  # by depth in the draft
    by_drafter: dict[str, Tally] = field(default_factory=dict)
    origins: list[list[Origin]] = field(default_factory=list)  # of each new token, by row
    seconds: dict[str, float] = field(default_factory=dict)  # setup, prompt, draft, score, verify
    paths: dict[str, str] = field(default_factory=dict)  # how the target, the draft and verification ran
    reasons: dict[str, str] = field(default_factory=dict)  # for each of those, why no faster path did
    row_passes: list[int] = field(default_factory=list)  # by row, the passes in which it gained tokens
    cached_tokens: int = 0  # of the prompts, that came from the prefix cache

    @property
    def tokens_per_pass(self) -> float:
        return self.new_tokens / self.target_passes if self.target_passes else 0.0

    @property
    def tokens_per_pass_by_row(self) -> list[float]:
        return [len(origins) / passes for origins, passes in zip(self.origins, self.row_passes, strict=False)]


def count_token(stats: Speculation, drafter: str, position: int, accepted: bool) -> None:
    """Count one drafted token that was verified."""
    stats.by_position.extend(Tally() for _ in range(position + 1 - len(stats.by_position)))
    for tally in (stats, stats.by_drafter[drafter], stats.by_position[position]):
        tally.drafted += 1
        tally.accepted += accepted


def describe_paths(stats: Speculation) -> str:
    """Return a sentence on the target's runner and the drafters, and one on why the runner is no faster one."""
    runner = stats.paths["target"]
    drafters = f"drafts by {', '.join(stats.by_drafter)}" if stats.by_drafter and runner != "plain" else "no drafter"
    line = f"Decoding {'plainly' if runner == 'plain' else f'on the {runner} runner'}, with {drafters}."
    reason = stats.reasons.get("target")
    return f"{line} No faster runner takes it: {reason}." if reason else line


def note_path(stats: Speculation, part: str, path: str, reason: str | None) -> None:
    stats.paths[part] = path
    if reason:
        stats.reasons[part] = reason


@contextmanager
def timed(stats: Speculation, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    stats.seconds[phase] = stats.seconds.get(phase, 0.0) + time.perf_counter() - start


_recorders: ContextVar[tuple[list[Speculation], ...]] = ContextVar("spec_plugins.record", default=())


@contextmanager
def record() -> Iterator[list[Speculation]]:
    """Collect the `Speculation` of each call that this thread or task makes inside the block, from its start."""
    runs: list[Speculation] = []
    token = _recorders.set((*_recorders.get(), runs))
    try:
        yield runs
    finally:
        _recorders.reset(token)


def publish(stats: Speculation) -> None:
    for runs in _recorders.get():
        runs.append(stats)
