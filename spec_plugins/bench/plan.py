"""What a benchmark is to measure, and how much of that a saved file already holds."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from spec_plugins.bench.methods import Method
from spec_plugins.bench.results import Experiment, Results
from spec_plugins.errors import ConfigError
from spec_plugins.hf import checkpoints
from spec_plugins.prompts import Prompt
from spec_plugins.workload import Workload

BUILT_IN_PROMPTS = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True)
class Trial:
    """An experiment that is yet to run."""

    name: str
    workload: Workload
    methods: list[Method]
    batches: list[list[Prompt]]
    paper_speedup: float | None = None


@dataclass(frozen=True)
class Plan:
    trials: Sequence[Trial]  # all on one model
    repeats: int
    seed: int
    memory: bool  # whether to measure peak memory

    @property
    def digest(self) -> str:
        """A hash of the flags and the prompts, by which a saved run is recognized."""
        trials = [
            {
                **asdict(replace(trial, methods=[])),
                "methods": {method.name: asdict(method.entry) for method in trial.methods},
            }
            for trial in self.trials
        ]
        drafts = [method.assistant_model for trial in self.trials for method in trial.methods]
        flags = json.dumps([trials, drafts, self.repeats, self.seed, self.memory], default=str)
        return hashlib.sha256(flags.encode()).hexdigest()[:8]

    @cached_property
    def checkpoints(self) -> str:
        """Digests of the models given as folders, since a folder keeps its name when its model is trained further."""
        assistants = [method.entry.assistant for trial in self.trials for method in trial.methods]
        names = {self.trials[0].workload.model, *_models_in(assistants)}
        return " ".join(
            str(checkpoints.digest(name)) for name in sorted(names) if os.path.exists(os.path.expanduser(name))
        )

    def blank(self) -> Results:
        experiments = []
        for trial in self.trials:
            methods = {method.name: method.entry for method in trial.methods}
            planned = len(trial.batches) * self.repeats
            experiments.append(Experiment(trial.name, trial.workload.settings, methods, planned, trial.paper_speedup))
        return Results(self.digest, experiments, checkpoints=self.checkpoints)

    def start(self, path: Path) -> Results:
        """This plan's results in `path`, or blank ones if it holds no runs."""
        if not path.is_file() or not path.stat().st_size:
            return self.blank()
        advice = "Choose another --json, or pass --restart to write over it."
        try:
            saved = Results.load(path)
        except ConfigError as error:
            raise ConfigError(f"{error} {advice}") from error
        if saved.begun and saved.plan != self.digest:
            raise ConfigError(f"{path} holds a run with other flags or prompts, which --from reports on. {advice}")
        if saved.begun and saved.checkpoints not in (None, self.checkpoints):
            raise ConfigError(f"{path} holds a run from before a model's files changed. {advice}")
        return saved if saved.begun else self.blank()


def _models_in(setting: Any) -> Iterator[str]:
    """Yield each string in a nested `assistant=` setting, since any may name a draft model."""
    if isinstance(setting, str | PurePath):
        yield str(setting)
    elif isinstance(setting, Mapping | list | tuple):
        parts = setting.values() if isinstance(setting, Mapping) else setting
        for part in parts:
            yield from _models_in(part)
