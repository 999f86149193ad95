"""Time a round against a plain step. The weights are random, so the costs are true and the acceptance is not."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from spec_plugins.conformance.device.exactness import sixteen_bit_dtype
from spec_plugins.conformance.device.models import Sizes, llama, save_head
from spec_plugins.hook import enable
from spec_plugins.stats import record

DRAFTERS = ("a head", "a draft model")

_LARGE = Sizes(128256, 2048, 8192, 16, 32, 8), Sizes(128256, 512, 2048, 4, 8, 2)  # a target and its draft model
_SMALL = Sizes(32000, 768, 3072, 8, 12, 4), Sizes(32000, 256, 1024, 2, 4, 2)
_MEMORY_FOR_LARGE = 6 << 30
_PROMPT_LENGTH = 64
_SHORT = 8  # new tokens of the short call
_LONG = 24  # new tokens of the long call
_REPEATS = 2
_DRAFT_TOKENS = 4


class _Step(NamedTuple):
    seconds: float
    waits: float  # how often the host synchronizes with the device; only CUDA counts this


class Timer:
    def __init__(self, device: torch.device, folder: Path) -> None:
        self._device = device
        self._folder = folder
        self._dtype = sixteen_bit_dtype(device)
        is_large = device.type == "cuda" and torch.cuda.mem_get_info(device)[0] >= _MEMORY_FOR_LARGE
        self._sizes = _LARGE if is_large else _SMALL
        self._own_steps: dict[str, _Step] = {}  # this package's step with no draft, by the `engine` setting

    def describe(self) -> str:
        sizes = f"{self._target.num_parameters() / 1e6:,.0f}M and {self._drafters[1].num_parameters() / 1e6:,.0f}M"
        dtype = str(self._dtype).removeprefix("torch.")
        return f"{sizes} in {dtype}, K={_DRAFT_TOKENS}; plain generate takes {self._plain.seconds * 1e3:.2f} ms a step"

    def round(self, drafter: str, engine: dict[str, Any]) -> str:
        if str(engine) not in self._own_steps:
            self._own_steps[str(engine)] = self._step({"draft_tokens": 0, "engine": engine})
        model = self._drafters[DRAFTERS.index(drafter)]
        seconds, waits = self._step({"model": model, "draft_tokens": _DRAFT_TOKENS, "engine": engine})
        plain = seconds / self._plain.seconds
        own = seconds / self._own_steps[str(engine)].seconds
        counted = f", {waits:.1f} waits" if self._device.type == "cuda" else ""
        return f"{seconds * 1e3:.2f} ms: {plain:.2f} plain steps, {own:.2f} steps of this path{counted}"

    @cached_property
    def _target(self) -> Any:
        return enable(llama(self._sizes[0], self._device, self._dtype, tie_word_embeddings=True))

    @cached_property
    def _drafters(self) -> tuple[str, Any]:
        draft = llama(self._sizes[1], self._device, self._dtype, tie_word_embeddings=True)
        return save_head(self._sizes[0], self._dtype, self._folder), draft

    @cached_property
    def _plain(self) -> _Step:
        return self._step(False)

    def _step(self, assistant: Any) -> _Step:
        """Return the cost of one more pass of the target: the difference of a long call and a short one."""
        ids = torch.arange(1, 1 + _PROMPT_LENGTH, device=self._device)[None]

        def call(length: int) -> tuple[float, int, int]:
            with record() as runs, counting_waits(self._device) as waits:
                start = time.perf_counter()
                self._target.generate(
                    ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, assistant=assistant
                ).cpu()
                return time.perf_counter() - start, waits(), runs[0].target_passes if runs else length

        call(_LONG)  # a warm-up, which loads the drafter, probes the target and captures graphs
        short, long = (min(call(length) for _ in range(_REPEATS)) for length in (_SHORT, _LONG))
        seconds, waits, passes = (after - before for before, after in zip(short, long, strict=True))
        return _Step(seconds / passes, waits / passes)


@contextmanager
def counting_waits(device: torch.device) -> Iterator[Callable[[], int]]:
    """Yield a function that returns how often the host has waited so far. On any device but CUDA that stays 0."""
    if device.type != "cuda":
        yield int
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("called a synchronizing" in str(warning.message) for warning in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")
