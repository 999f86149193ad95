"""Draft with a smaller language model (Chen et al. 2023, arXiv 2302.01318)."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from spec_plugins import Call, ConfigError, Drafter, DraftRequest, DraftRunner, DraftState, Features, Team

from ._bridge import Bridge, BridgedRunner, find_bridge
from ._loading import load_whole, takes_images
from ._shared import (
    Bits,
    LanguageModelState,
    cached_copy,
    check_device,
    for_drafting,
    quantized_draft,
)
from .heads.checkpoint import Checkpoint, head_kind

_WINDOW = 256  # tokens that the draft reads of a long prompt
_OPENING = 64  # of those, the prompt's first ones, which often state the task
_WHOLE_GAIN = 0.12  # target steps that each new token takes less, if the draft has read the whole prompt
_LIKELY_LENGTH = 256  # tokens that an answer is taken to have, at most


@dataclass(frozen=True)
class ModelDrafter(Drafter):
    """A small language model, best with the target's tokenizer. A trained head goes to its own drafter."""

    model: Any  # what `load_model` takes, or a loaded model
    bits: Bits = "auto"
    device: str | None = None  # for a model that is given by name; by default the target's
    tokenizer: Any = None  # the draft's, if it is not where the model came from: a hub id, a folder or a loaded one
    whole_prompt: bool = False  # True reads all of a long prompt, whatever that costs

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike) and not (
            hasattr(self.model, "generate") or _kind_of_loaded(self.model)
        ):
            raise ConfigError(
                f"The option 'model' must be a hub id, a folder or a loaded model, not {type(self.model).__name__}."
            )
        if self.device and not isinstance(self.model, str | os.PathLike):
            raise ConfigError(
                "The option 'device' is for a model that is given by name. A loaded one stays where it is."
            )

    def start(self, call: Call) -> DraftState | Team:
        if kind := self._head_kind(call):
            if self.tokenizer is not None:
                raise ConfigError("A head takes no option 'tokenizer': it has the target's.")
            return Team([{"drafter": kind, "model": self.model, "bits": self.bits, "device": self.device}])
        if isinstance(self.model, str | os.PathLike):
            device = self.device or str(call.device)
            draft = call.cached(("model", os.fspath(self.model), self.bits, device), lambda: self._load(call, device))
            _head_kinds(call)[os.fspath(self.model)] = None
        else:
            draft = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
            draft = quantized_draft(draft, self.bits, partial(cached_copy, call)) or draft
        return ModelState(call, draft, find_bridge(call, draft, self.tokenizer), self.whole_prompt)

    def _head_kind(self, call: Call) -> str | None:
        if not isinstance(self.model, str | os.PathLike):
            return _kind_of_loaded(self.model)
        kinds = _head_kinds(call)
        if (name := os.fspath(self.model)) not in kinds:
            try:
                kinds[name] = head_kind(Checkpoint(name).config)
            except ConfigError:  # an adapter has no config, and `load_model` explains any other failure
                return None
        return kinds[name]

    def _load(self, call: Call, device: str) -> Any:
        check_device(device)
        return for_drafting(load_whole(self.model, device, takes_images(call.target)), self.bits)


class ModelState(LanguageModelState):
    """Of a prompt that would take too long to read, the draft reads only the start and the end."""

    looks_ahead = True

    def __init__(self, call: Call, draft: Any, bridge: Bridge | None, whole_prompt: bool) -> None:
        takes_media = takes_images(draft) or hasattr(draft.config, "audio_config")
        self._max_whole = math.inf if whole_prompt or takes_media else _longest_worth_reading(call, draft)
        self._num_skipped: dict[int, int] = {}  # by row
        num_read = call.prompt_length if call.prompt_length <= self._max_whole else _WINDOW
        super().__init__(call, draft, num_read)
        self.start_cost = call.cost(draft, num_read, num_read)
        if bridge is not None:
            self.guess_cost = self.cost  # a bridged runner reads no guesses, so price them out
        runner = call.runner(draft)
        self._runner: DraftRunner = runner if bridge is None else BridgedRunner(runner, bridge)

    def runner(self) -> DraftRunner:
        return self._runner

    def on_prefill(self, features: Features) -> None:
        length = len(features.tokens)
        self._num_skipped[features.row] = length - _WINDOW if length > self._max_whole else 0

    def propose_batch(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        return super().propose_batch(list(map(self._shortened, requests)))

    def _shortened(self, request: DraftRequest) -> DraftRequest:
        if not (num_skipped := self._num_skipped.get(request.row)):
            return request
        return replace(request, tokens=[*request.tokens[:_OPENING], *request.tokens[_OPENING + num_skipped :]])


def _longest_worth_reading(call: Call, draft: Any) -> float:
    """Return the length up to which the better drafts from a whole prompt repay its reading."""
    token_cost = call.cost(draft, _WINDOW, _WINDOW) / _WINDOW
    return max(2 * _WINDOW, _WINDOW + _WHOLE_GAIN * min(call.max_new_tokens, _LIKELY_LENGTH) / token_cost)


def _head_kinds(call: Call) -> dict[str, str | None]:
    """Return the cached kind of head by model name (None for a draft model), so later calls skip the disk and hub."""
    return call.cached("kinds of head", dict)


def _kind_of_loaded(model: Any) -> str | None:
    if not hasattr(model, "config"):
        return None
    return head_kind(
        {"model_type": getattr(model.config, "model_type", None)}
        | vars(model.config)
        | {"architectures": [type(model).__name__]}
    )
