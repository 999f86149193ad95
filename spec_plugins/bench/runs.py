"""Time every method on every prompt, interleaved, so that a machine's drift falls on all of them alike."""

from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from spec_plugins.bench.memory import peak_bytes
from spec_plugins.bench.plan import Plan, Trial
from spec_plugins.bench.results import Experiment, Results
from spec_plugins.bench.timing import Job
from spec_plugins.errors import ConfigError
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.quantized import DequantizingLinear
from spec_plugins.runner import calibration
from spec_plugins.runner.ranks import Ranks
from spec_plugins.workload.placement import is_first_process, processes

_WARM_UP_PROMPT = "Count from one to twenty: one, two, three, one, two,"
_WARM_UP_TOKENS = 6

_progress = partial(tqdm, smoothing=0)


@dataclass
class Bench:
    plan: Plan
    results: Results  # on the first process, what is measured so far
    path: Path
    _unquantized: Any = None  # the model of the unquantized baseline, once it is loaded

    def run(self) -> None:
        """Fill in what `results` lacks, and save it after each prompt."""
        trials = self.plan.trials
        experiments = self.results.experiments
        if self.plan.memory:  # first, while this process holds no model
            self._measure_memory(trials[0])
        model, tokenizer = trials[0].workload.load()
        jobs = [self._jobs(trial, model, tokenizer) for trial in trials]  # a prompt that is too long fails now
        self._note_setting(model)
        done = [experiment.done for experiment in experiments]
        if ranks := Ranks.of(model):
            done = ranks.share(done)
        total = sum(experiment.planned * len(experiment.methods) for experiment in experiments)
        initial = sum(len(experiment.runs) for experiment in experiments)
        with _progress(total=total, initial=initial, desc="timing", unit="run", disable=not is_first_process()) as bar:
            for trial, experiment, trial_jobs, num_done in zip(trials, experiments, jobs, done, strict=True):
                if num_done < len(trial_jobs):
                    self._time(trial, experiment, list(enumerate(trial_jobs))[num_done:], model, bar)

    def _jobs(self, trial: Trial, model: Any, tokenizer: Any) -> list[Job]:
        inputs = [trial.workload.batch_arguments(model, tokenizer, batch) for batch in trial.batches]
        return [
            Job(batch, arguments, tokenizer, index // len(inputs), self.plan.seed + index)
            for index, (batch, arguments) in enumerate([*zip(trial.batches, inputs, strict=True)] * self.plan.repeats)
        ]

    def _time(self, trial: Trial, experiment: Experiment, jobs: list[tuple[int, Job]], model: Any, bar: Any) -> None:
        tokenizer = jobs[0][1].tokenizer
        warm_up = trial.workload.arguments(model, tokenizer, [_WARM_UP_PROMPT]) | {"max_new_tokens": _WARM_UP_TOKENS}
        bar.set_postfix_str("warming up")
        lineup = []
        for method in trial.methods:
            with method.explaining_memory():
                if method.unquantized and self._unquantized is None:
                    self._unquantized = method.adapted(trial.workload).load()[0]
                target = self._unquantized if method.unquantized else model
                torch.manual_seed(self.plan.seed)  # or the ranks of a sharded target would sample different tokens
                lineup.append((method, target, method.first_run(target, tokenizer, warm_up)))
        bar.set_postfix_str(trial.name)
        for index, job in jobs:
            runs = {}
            turn = index % len(lineup)
            for method, target, extra in lineup[turn:] + lineup[:turn]:  # the methods take turns at going first
                if method.assistant and method.assistant.engine.is_static_on(ModelTraits(target).input_device):
                    job.run(method.name, target, extra, None)  # a warm-up, to capture or compile this job's shapes
                runs[method.name] = job.run(method.name, target, extra, model if method.listed else None)
                bar.update()
            experiment.runs += filter(None, map(runs.get, experiment.methods))
            if is_first_process():
                self.results.save(self.path)

    def _measure_memory(self, trial: Trial) -> None:
        longest = max(trial.batches, key=lambda batch: max(len(prompt.text) for prompt in batch))
        if methods := [method for method in trial.methods if method.name not in self.results.peak_bytes]:
            for method in _progress(methods, desc="memory", unit="method"):
                with method.explaining_memory():
                    self.results.peak_bytes[method.name] = peak_bytes(trial.workload, method, longest)

    def _note_setting(self, model: Any) -> None:
        trial = self.plan.trials[0]
        device = ModelTraits(model).input_device
        cpu = f"{calibration.cpu_name()}, {torch.get_num_threads()} threads"
        # Quantized layers hold their weights in buffers, which `num_parameters` does not count.
        quantized = (module for module in model.modules() if isinstance(module, DequantizingLinear))
        setting = {
            "model": trial.workload.model,
            "parameters": model.num_parameters() + sum(layer.in_features * layer.out_features for layer in quantized),
            "dtype": str(model.dtype).removeprefix("torch."),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device} ({cpu})",
            "quantize": trial.workload.placement.quantize,
            "disk_layers": trial.workload.placement.disk_layers,
            "processes": processes(),
            "raw": trial.workload.raw,
            "batch_size": len(trial.batches[0]),
            "seed": self.plan.seed,
            "versions": {name: version(name) for name in ("spec-plugins", "torch", "transformers")},
        }
        for key, earlier in self.results.setting.items():
            if setting[key] != earlier:
                raise ConfigError(
                    f"{self.path} was begun with {key} {earlier}, and now it is {setting[key]}. Pass --restart."
                )
        self.results.setting = setting
