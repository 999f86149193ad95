"""Train a student until its time or its epochs are over, on every process that accelerate has launched."""

import random
from collections.abc import Mapping
from itertools import count, islice
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from spec_plugins.errors import ConfigError, describe
from spec_plugins.training.budget import Budget
from spec_plugins.training.examples import Example
from spec_plugins.training.folder import RunFolder
from spec_plugins.training.student import Student, has_bfloat16_units
from spec_plugins.utils import files
from spec_plugins.utils.signals import deferred_interrupt

# The tokens of a training step on each process, padding included.
CPU_STEP_TOKENS = 768
GPU_STEP_TOKENS = 4096
WARMUP = 0.03  # of the schedule
SAVE_SECONDS = 30.0
# Each step has new lengths, and cuDNN's attention would build a plan for each.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Trainer:
    def __init__(self, student: Student, accelerator: Any, folder: RunFolder, budget: Budget) -> None:
        self._accelerator = accelerator
        self._folder = folder
        self._budget = budget
        self._student = student
        self._weights = {name: weight for name, weight in student.named_parameters() if weight.requires_grad}
        weights = list(self._weights.values())
        self._device = weights[0].device
        groups = [
            {"params": [weight for weight in weights if weight.dim() > 1], "weight_decay": student.weight_decay},
            {"params": [weight for weight in weights if weight.dim() == 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        self._progress = 0.0  # the share of the schedule that is done
        self._batches = 0  # over all processes
        self._steps = 0
        if folder.checkpoint.exists():
            self._restore()

    def train(self, lengths: Mapping[Path, int], temperature: float, seed: int) -> None:
        """`lengths` has the tokens of each example. Ctrl-C ends the step, saves, and raises KeyboardInterrupt."""
        accelerator = self._accelerator
        budget = self._budget
        model = accelerator.prepare(self._student)
        step_tokens = CPU_STEP_TOKENS if self._device.type == "cpu" else GPU_STEP_TOKENS
        max_batches = self._student.max_epochs * len(epoch(lengths, step_tokens, seed))
        stream = (batch for number in count(seed) for batch in epoch(lengths, step_tokens, number))
        own_batches = islice(stream, self._batches + accelerator.process_index, None, accelerator.num_processes)
        saved_at = budget.spent
        with deferred_interrupt(terminate=True) as interrupted:
            while self._progress < 1:
                start = budget.spent
                left = budget.left
                loss = self._step(model, next(own_batches), temperature)
                self._batches += accelerator.num_processes
                self._steps += 1
                # The rest of the schedule is spread over the time that is left, so --minutes may change on the way.
                share, stops = self._agreed((budget.spent - start) / max(left, 1e-9), interrupted.is_set())
                self._progress = max(self._progress + (1 - self._progress) * share, self._batches / max_batches)
                budget.show(f"training, step {self._steps}, loss {loss:.3f}")
                if stops or self._progress >= 1 or budget.spent - saved_at >= SAVE_SECONDS:
                    self._save()
                    saved_at = budget.spent
                if stops:
                    raise KeyboardInterrupt
        self._folder.state.steps = self._steps

    def _step(self, model: Any, paths: list[Path], temperature: float) -> float:
        for group in self._optimizer.param_groups:  # a linear warmup, and a linear decay to zero
            group["lr"] = self._student.learning_rate * min(1, 0.1 + self._progress / WARMUP) * (1 - self._progress)
        device = self._device
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16_units(device)), sdpa_kernel(ATTENTION):
            loss = model([Example.load(path, device) for path in paths], temperature)
        self._accelerator.backward(loss)
        if self._accelerator.clip_grad_norm_(self._weights.values(), 1.0).isfinite():
            self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.item()

    def _agreed(self, *values: float) -> list[float]:
        """Return the largest of each value over the processes, which must take the same steps."""
        own_values = torch.tensor([values], dtype=torch.float32, device=self._accelerator.device)
        return self._accelerator.gather(own_values).amax(0).tolist()

    def _save(self) -> None:
        if self._accelerator.is_main_process:
            position = self._progress, self._batches, self._steps
            state = {"weights": self._weights, "optimizer": self._optimizer.state_dict(), "position": position}
            files.replace(self._folder.checkpoint, lambda path: torch.save(state, path))
        self._budget.save()

    @torch.no_grad()
    def _restore(self) -> None:
        path = self._folder.checkpoint
        try:
            state = torch.load(path, "cpu", weights_only=True)
            for name, weight in self._weights.items():
                weight.copy_(state["weights"][name])
            self._optimizer.load_state_dict(state["optimizer"])
            self._progress, self._batches, self._steps = state["position"]
        except (EOFError, KeyError, RuntimeError, UnpicklingError, ValueError) as error:
            raise ConfigError(f"Cannot read {path} ({describe(error)}). Remove it to train anew.") from error


def epoch(lengths: Mapping[Path, int], step_tokens: int, seed: int) -> list[list[Path]]:
    """Return every example once, in shuffled batches of like lengths. Only a lone example exceeds `step_tokens`."""
    generator = random.Random(seed)
    batches: list[list[Path]] = []
    longest = 0
    for path in sorted(lengths, key=lambda path: lengths[path] * generator.uniform(1, 1.1)):
        if not batches or (len(batches[-1]) + 1) * max(longest, lengths[path]) > step_tokens:
            batches.append([])
            longest = 0
        batches[-1].append(path)
        longest = max(longest, lengths[path])
    return generator.sample(batches, len(batches))
