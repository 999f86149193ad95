"""Run a model over a sequence that grows and is cut back. Target and draft use the same runner."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from spec_plugins import caches, compat
from spec_plugins.config import Kernels
from spec_plugins.errors import UnsupportedError
from spec_plugins.kernels.routing import routed

# Inputs with one entry a position, and what each holds for new positions, given its last entry and 1, 2, 3, ...
PER_POSITION_INPUTS = {
    "attention_mask": lambda last, steps: torch.ones_like(last + steps),
    "position_ids": lambda last, steps: last + steps,
    "token_type_ids": lambda last, steps: last + 0 * steps,
}


class Runner:
    """A model and its cache, for one sequence."""

    def __init__(self, model: Any, kernels: Kernels, ids: Tensor, inputs: dict[str, Any]) -> None:
        self._ids = ids  # [1, length]: what the cache holds
        self._inputs = inputs  # the model's other inputs, as they stand for the prompt
        self._prompt_length = self._floor = ids.shape[1]
        self._skipped = 0  # cached positions before the first of `ids`
        self._model, self._kernels = model, kernels
        self._routed = routed(model, kernels)
        self._keeps_some_logits = compat.keeps_some_logits(model)
        self._context = compat.context_length(model)

    @property
    def length(self) -> int:
        """How many tokens of the sequence the model has read."""
        return self._ids.shape[1]

    @property
    def room(self) -> int:
        """How many more tokens fit the model's context."""
        return self._context - self.length - self._skipped

    def extend(self, tokens: Sequence[int], keep: int = 1) -> Tensor:
        """Read `tokens` in one pass, and return the logits after each of the last `keep`: [keep, vocab]."""
        ids = torch.cat([self._ids, self._ids.new_tensor([tokens])], dim=1)
        inputs = dict(self._inputs)
        for name, continued in PER_POSITION_INPUTS.items():
            if (prompt := inputs.get(name)) is not None:
                steps = torch.arange(1, ids.shape[1] - self._prompt_length + 1, device=prompt.device)
                inputs[name] = torch.cat([prompt, continued(prompt[..., -1:], steps).to(prompt.dtype)], dim=-1)
        if self._keeps_some_logits:
            inputs["logits_to_keep"] = keep
        prepared = self._model.prepare_inputs_for_generation(ids, next_sequence_length=len(tokens), **inputs)
        with self._routed():
            logits = self._model(**prepared, return_dict=True).logits
        self._ids = ids
        if self._cache.get_seq_length() != self._skipped + self.length:
            raise UnsupportedError(
                f"{type(self._model).__name__} did not cache one position for each token, so it cannot be rolled back."
            )
        return logits[0, -keep:]

    def rewind(self, length: int) -> None:
        """Forget every token after the first `length`."""
        if not self._floor <= length <= self.length:
            raise ValueError(f"This runner can rewind to a length from {self._floor} to {self.length}, not {length}.")
        caches.cut(self._cache, self._skipped + length)
        self._ids = self._ids[:, :length]

    @property
    def _cache(self) -> Any:
        return self._inputs[compat.CACHE_KEY]


def draft_runner(model: Any, kernels: Kernels) -> Runner:
    """A runner that has read nothing yet."""
    if cause := caches.obstacle(model):
        raise UnsupportedError(f"A draft model cannot be run with {cause}.")
    ids = torch.zeros((1, 0), dtype=torch.long, device=model.device)
    runner = Runner(model, kernels, ids, {compat.CACHE_KEY: caches.empty(), "use_cache": True})
    runner._context = min(runner._context, compat.rope_switch(model)[1])
    return runner


class TargetRunner(Runner):
    """The target, on the inputs and the cache that `generate` prepared. Use it in a `with` block."""

    def __init__(self, model: Any, kernels: Kernels, ids: Tensor, inputs: dict[str, Any], config: Any) -> None:
        super().__init__(model, kernels, ids, inputs)
        self._config = config
        self._exit = ExitStack()
        self.passes = 0

    def __enter__(self) -> "TargetRunner":
        return self

    def __exit__(self, *error: object) -> None:
        self._exit.close()

    @property
    def room(self) -> int:
        """A block ends at the context's limit, since plain decoding may stop short of it. Past it there is none."""
        return super().room if super().room >= 0 else sys.maxsize

    def read_prompt(self) -> Tensor:
        """The logits after the prompt, [1, vocab]."""
        with self._routed():
            logits = compat.prefill(self._model, self._ids, self._config, self._inputs).logits
        self._skipped = self._cache.get_seq_length() - self.length
        self._exit.enter_context(caches.borrowed(self._cache))
        self.passes += 1
        return logits[0, -1:]

    def extend(self, tokens: Sequence[int], keep: int = 1) -> Tensor:
        self.passes += 1
        return super().extend(tokens, keep)

    def fork(self, model: Any) -> Runner:
        """A runner for `model`, a copy of the target, that starts from all that the target has read."""
        forked = Runner(model, self._kernels, self._ids, {**self._inputs, compat.CACHE_KEY: caches.fork(self._cache)})
        forked._prompt_length, forked._skipped = self._prompt_length, self._skipped
        return forked
