"""One run: measure, let the target answer, train, and measure again. Each stage goes on from what is saved."""

import shutil
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import broadcast_object_list
from safetensors import SafetensorError

from spec_plugins.errors import ConfigError, UnsupportedError
from spec_plugins.hf import checkpoints
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.prompts import Prompt
from spec_plugins.stats import record
from spec_plugins.training import examples
from spec_plugins.training.budget import Budget
from spec_plugins.training.folder import Job, RunFolder, Score
from spec_plugins.training.student import Student
from spec_plugins.training.trainer import Trainer
from spec_plugins.utils.terminal import say
from spec_plugins.workload.placement import processes

MEASURING_SHARE = 0.07  # of the budget, before training and again after it
MAX_ANSWERS = 8  # to each prompt
VARIED = {"do_sample": True, "temperature": 0.7, "top_k": examples.TOP_K}  # for a greedy run's answers after the first
GREEDY_TEMPERATURE = 0.5  # for the labels of a greedy run, which accepts only the likeliest token


class Distillation:
    def __init__(self, job: Job, folder: RunFolder, seconds: float, batch_size: int | None) -> None:
        self._job = job
        self._folder = folder
        self._budget = Budget(seconds, folder)
        self._training, self._held_out = job.split()
        placement = job.workload.placement
        self._accelerator = Accelerator(
            cpu=placement.device == "cpu" or not torch.cuda.is_available(),
            mixed_precision="no",  # the trainer chooses it by the device
            device_placement=False,
            kwargs_handlers=[
                # The processes run no collective while the target answers, so one may wait long for another.
                InitProcessGroupKwargs(timeout=timedelta(seconds=seconds, hours=1)),
                DistributedDataParallelKwargs(find_unused_parameters=True),
            ],
        )
        if processes() > 1:
            placement = replace(placement, device=str(self._accelerator.device).replace("cpu:0", "cpu"))
        self._target, self._tokenizer = replace(job.workload, placement=placement).load(whole=True)
        self._device = ModelTraits(self._target).input_device
        self._batch_size = batch_size or (16 if self._device.type == "cpu" else 64)

    def run(self) -> None:
        state = self._folder.state
        is_main = self._accelerator.is_main_process
        student = self._student()
        self._check_prompts(student)
        self._check_models()
        if is_main and state.seconds:
            say(f"Going on with the run in {self._folder.path}, which has had {state.seconds / 60:.1f} minutes.")
        with self._budget.shown():
            if is_main and state.before is None:
                state.before = self._measure(student.baseline, self._held_out, MEASURING_SHARE * self._budget.total)
                self._budget.save()
            (state.before,) = broadcast_object_list([state.before])
            if state.stage == "answering":
                self._answer(student)
            if state.stage == "training":
                self._train(student)
            if is_main and state.before:
                self._folder.publish_drafter()
                self._folder.remove_working_files()
                trained = {"drafter": "model", "model": self._folder.path}
                state.after = self._measure(trained, self._held_out[: state.before.prompts], float("inf"))
                self._budget.save()

    def _student(self) -> Student:
        torch.manual_seed(self._job.seed)
        if self._job.draft:
            from spec_plugins.training.adapter import AdapterStudent  # only this needs peft

            return AdapterStudent(self._job.draft, self._target, self._tokenizer, self._device)
        from spec_plugins.training.eagle3 import Eagle3Student

        return Eagle3Student(self._target, self._job.draft_tokens, self._device)

    def _arguments(self, prompts: list[Prompt]) -> dict[str, Any]:
        return self._job.workload.batch_arguments(self._target, self._tokenizer, prompts)

    def _check_prompts(self, student: Student) -> None:
        """Refuse an overlong prompt at the start, and not midway through the run."""
        for prompt in self._job.prompts:
            arguments = self._arguments([prompt])
            prompt_length = arguments["input_ids"].shape[1]
            new_tokens = arguments["max_new_tokens"]
            has_encoder = self._target.config.is_encoder_decoder
            length = max(prompt_length, new_tokens) if has_encoder else prompt_length + new_tokens
            if length > student.context_length:
                limit = f"the draft's context holds {student.context_length}"
                raise ConfigError(
                    f"Line {prompt.line}: With its answer the prompt may have {length} tokens, and {limit}."
                )

    def _check_models(self) -> None:
        """Refuse to go on from another model's answers, or from an adapter for another draft."""
        folder = self._folder
        names = {"model": self._job.workload.model}
        if self._job.draft:
            names["draft"] = self._job.draft
        digests = {flag: checkpoints.digest(name) for flag, name in names.items()}
        changed = [flag for flag in names if folder.checkpoints.get(flag, digests[flag]) != digests[flag]]
        if not folder.checkpoints and not all(examples.is_from(self._target, path) for path in self._saved()[:4]):
            changed = ["model"]  # a run with no digests has only its answers to go by
        if changed:
            cause = f"{names[changed[0]]} has changed since it began"
            raise ConfigError(f"Cannot go on with the run in {folder.path}: {cause}. Give a new --out.")
        folder.checkpoints = digests

    def _measure(self, assistant: dict[str, Any], prompts: list[Prompt], seconds: float) -> Score:
        """Score `assistant` on one prompt at a time. Stop after the prompt during which `seconds` run out."""
        start = self._budget.spent
        with record() as runs:
            for index, prompt in enumerate(prompts):
                self._budget.show(f"measuring on held-out prompt {index + 1}")
                torch.manual_seed(self._job.seed + index)
                setting = {"draft_tokens": self._job.draft_tokens} | assistant
                self._target.generate(**self._arguments([prompt]), assistant=setting)
                if self._budget.spent - start >= seconds:
                    break
        if runs[0].paths["target"] == "plain":
            raise UnsupportedError(f"No drafter can serve this target: {runs[0].reasons['target']}.")
        tokens = sum(run.new_tokens for run in runs)
        passes = sum(run.target_passes for run in runs)
        return Score(len(runs), tokens, passes, self._budget.spent - start)

    def _answer(self, student: Student) -> None:
        """Answer each prompt once as the user will, and then again with sampling, while the stage has time."""
        accelerator = self._accelerator
        budget = self._budget
        folder = self._folder
        count = len(self._training)
        folder.examples.mkdir(0o700, exist_ok=True)
        reserved = budget.total - budget.spent - budget.left  # the seconds that one measurement takes
        deadline = reserved + student.answering_share * (budget.total - 2 * reserved)
        saved = {int(path.stem) for path in self._saved()}
        min_free = shutil.disk_usage(folder.path).free / 2
        accelerator.wait_for_everyone()
        batches = []
        for first in range(0, MAX_ANSWERS * count, count):
            missing = [index for index in range(first, first + count) if index not in saved]
            batches += [missing[start : start + self._batch_size] for start in range(0, len(missing), self._batch_size)]
        done = len(saved)
        for batch in batches[accelerator.process_index :: accelerator.num_processes]:
            if done and (budget.spent >= deadline or shutil.disk_usage(folder.path).free < min_free):
                break
            budget.show(f"the target has given {done} answers to {count} prompts")
            arguments = self._arguments([self._training[index % count] for index in batch])
            if batch[0] >= count and not arguments["do_sample"]:
                arguments |= VARIED
            torch.manual_seed(self._job.seed + batch[0])
            answers = examples.answer(self._target, arguments, student.target_layers)
            for index, example in zip(batch, answers, strict=True):
                example.save(folder.examples / f"{index}.safetensors")
            done += len(batch) * accelerator.num_processes
            budget.save()
        accelerator.wait_for_everyone()
        folder.state.stage = "training"
        folder.state.answers = len(self._saved())
        budget.save()

    def _train(self, student: Student) -> None:
        lengths: dict[Path, int] = {}
        for path in self._saved():
            try:
                length, labelled = examples.sizes(path)
            except SafetensorError as error:
                raise ConfigError(f"Cannot read {path}: {error}. Remove it to go on without it.") from error
            if labelled:
                lengths[path] = length
        if not lengths:
            raise ConfigError("No answer of the target has more than two tokens, so there is nothing to draft.")
        torch.manual_seed(self._job.seed)
        student.prepare(list(lengths))
        temperature = 1.0 if self._job.workload.settings["do_sample"] else GREEDY_TEMPERATURE
        Trainer(student, self._accelerator, self._folder, self._budget).train(lengths, temperature, self._job.seed)
        if self._accelerator.is_main_process:
            self._folder.staged.mkdir(exist_ok=True)
            student.save(self._folder.staged)
        self._folder.state.stage = "trained"
        self._budget.save()

    def _saved(self) -> list[Path]:
        return sorted(self._folder.examples.glob("[0-9]*.safetensors"), key=lambda path: int(path.stem))
