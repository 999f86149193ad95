"""What a benchmark measured, and the JSON file that holds it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from spec_plugins.errors import ConfigError
from spec_plugins.stats import Origin
from spec_plugins.utils.files import read_text, write

FORMAT = 1
PLAIN = "plain generate"


@dataclass(frozen=True)
class Sample:
    """One row's output."""

    prompt: str
    tokens: list[int]  # the new tokens, without padding
    pieces: list[str]  # the text that each token adds
    origins: list[Origin] | None = None  # only this package's methods report them
    log_prob: float | None = None  # the target's mean log-probability of a sampled output's tokens, at temperature 1
    passes: int | None = None  # target passes in which this row gained tokens; only this package's methods report it


@dataclass(frozen=True)
class Run:
    """One method on one prompt, or on one batch."""

    method: str
    task: str
    line: int  # of the first prompt, in its file
    repeat: int
    prompt_tokens: int
    samples: list[Sample]
    seconds: float
    decode_tokens: int  # the new tokens after those of the target's first pass
    decode_seconds: float
    target_passes: int
    drafted: int = 0  # `drafted`, `accepted` and `phases` stay empty for transformers' methods
    accepted: int = 0
    phases: dict[str, float] = field(default_factory=dict)  # seconds
    in_step: bool = False  # whether a rejection in one row ended the round for the whole batch

    @property
    def new_tokens(self) -> int:
        return sum(len(sample.tokens) for sample in self.samples)

    @property
    def row_passes(self) -> int:
        """Target passes, summed over the rows. A row with no count of its own counts in every pass it could be in."""
        return sum(sample.passes or min(len(sample.tokens), self.target_passes) for sample in self.samples)


@dataclass(frozen=True)
class Entry:
    """A method, as the results describe it."""

    assistant: dict[str, Any] | None = None  # for this package's methods
    length: int | None = None  # K, for a point of the paper's Figure 1
    listed: bool = True  # False for a method that is only a point of Figure 1


@dataclass
class Experiment:
    """Some methods on the same prompts, under one setting of `generate`."""

    name: str
    generation: dict[str, Any]
    methods: dict[str, Entry]
    planned: int  # runs of each method
    paper_speedup: float | None = None
    runs: list[Run] = field(default_factory=list)  # of the prompts that every method has finished

    @property
    def done(self) -> int:
        return len(self.runs) // len(self.methods)

    @property
    def listed(self) -> list[str]:
        return [name for name, entry in self.methods.items() if entry.listed]

    def of(self, method: str, task: str | None = None) -> list[Run]:
        return [run for run in self.runs if run.method == method and task in (None, run.task)]


@dataclass
class Results:
    plan: str  # a digest of the flags and the prompts
    experiments: list[Experiment]
    setting: dict[str, Any] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)  # by method
    checkpoints: str | None = None  # a digest of the files of the models that are given as folders

    @property
    def begun(self) -> list[Experiment]:
        return [experiment for experiment in self.experiments if experiment.runs]

    @property
    def finished(self) -> bool:
        return all(experiment.done == experiment.planned for experiment in self.experiments)

    def save(self, path: Path) -> None:
        write(path, json.dumps({"format": FORMAT, **asdict(self, dict_factory=_as_saved)}, default=str) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        text = read_text(path)
        try:
            fields = dict(json.loads(text))
            version = fields.pop("format")
            if version == FORMAT:
                return cls(experiments=list(map(_experiment, fields.pop("experiments"))), **fields)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise ConfigError(f"{path} does not hold the results of spec-plugins bench: {error}") from error
        raise ConfigError(f"{path} has format {version}, and this version reads format {FORMAT}. Upgrade spec-plugins.")


def _as_saved(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Leave out `passes` and `checkpoints` when unknown, so that a file without them is saved back unchanged."""
    return {name: value for name, value in fields if value is not None or name not in ("passes", "checkpoints")}


def _experiment(fields: dict[str, Any]) -> Experiment:
    methods = {name: Entry(**entry) for name, entry in fields.pop("methods").items()}
    runs = [Run(samples=[Sample(**sample) for sample in run.pop("samples")], **run) for run in fields.pop("runs")]
    return Experiment(methods=methods, runs=runs, **fields)
