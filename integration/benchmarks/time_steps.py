"""Milliseconds for a step of the 135M draft, and for a pass of the 1.7B target by the tokens that it reads."""

import statistics
import time
from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch

import spec_plugins

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXTS, WIDTHS, REPEATS = (100, 800), (1, 4, 8, 16), 3


class Stepper(spec_plugins.Drafter, spec_plugins.DraftState):
    """Times the steps of a draft model, and proposes nothing."""

    def __init__(self, model: Any, seconds: list[float]) -> None:
        self._model, self._seconds = model, seconds

    def start(self, call: spec_plugins.Call) -> spec_plugins.DraftState:
        self._runner = call.runner(self._model)
        return self

    def propose(self, request: spec_plugins.DraftRequest) -> list[int]:
        tokens = list(request.tokens)
        self._runner.next_logits({0: tokens})  # the prompt
        for token in range(100, 120):
            tokens.append(token)
            start = time.perf_counter()
            self._runner.next_logits({0: tokens})
            self._seconds.append(time.perf_counter() - start)
        return []


class Wrong(spec_plugins.Drafter, spec_plugins.DraftState):
    """Fills every pass, and notes when each round ends."""

    def start(self, call: spec_plugins.Call) -> spec_plugins.DraftState:
        self.times: list[float] = []
        return self

    def propose(self, request: spec_plugins.DraftRequest) -> list[int]:
        return [3] * request.max_tokens

    def observe(self, feedback: spec_plugins.Feedback) -> None:
        self.times.append(time.perf_counter())


def run(model: Any, context: int, assistant: dict[str, Any], new_tokens: int, **settings: Any) -> None:
    ids = torch.arange(1000, 1000 + context)[None]
    model.generate(ids, attention_mask=torch.ones_like(ids), assistant=assistant, max_new_tokens=new_tokens, **settings)


def show(heading: str, columns: tuple[int, ...], seconds: dict[tuple[str, int], list[float]]) -> None:
    print(heading.ljust(24), *(f"{column:6}" for column in columns))
    for name in dict.fromkeys(name for name, _ in seconds):
        print(name.ljust(24), *(f"{statistics.median(seconds[name, column]) * 1e3:6.1f}" for column in columns))


def draft_steps() -> None:
    model = spec_plugins.enable(spec_plugins.load_model(DRAFT, dtype="float32"))
    copy = spec_plugins.quantized_copy(model, 8, round_inputs=True)
    cases = {"8 bits, eager": (copy, False), "8 bits, native": (copy, True)}
    seconds: dict[tuple[str, int], list[float]] = defaultdict(list)
    for context in CONTEXTS * REPEATS:
        for name, (draft, fused) in cases.items():
            stepper = Stepper(draft, seconds[name, context])
            run(model, context, {"drafter": stepper, "draft_tokens": 1, "engine": {"fused": fused}}, 3)
    show("a draft step, by context", CONTEXTS, seconds)


def target_passes() -> None:
    seconds: dict[tuple[str, int], list[float]] = defaultdict(list)
    model, drafter = spec_plugins.enable(spec_plugins.load_model(TARGET)), Wrong()
    enough = [lambda ids, scores: torch.tensor([ids.shape[1] >= 16 + 4])]
    for dtype in ("bfloat16", "8 bits"):
        model = model if dtype == "bfloat16" else spec_plugins.quantize(model)
        for width in WIDTHS * 2:
            for runner in ("eager", "native"):
                assistant = {"drafter": drafter, "draft_tokens": width - 1, "engine": {"fused": runner == "native"}}
                run(model, 16, assistant, 64, stopping_criteria=enough, suppress_tokens=[2, 3])
                seconds[f"{dtype}, {runner}", width] += [b - a for a, b in pairwise(drafter.times)]
    show("a round, by tokens read", WIDTHS, seconds)


if __name__ == "__main__":
    draft_steps()
    target_passes()
