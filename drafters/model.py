"""Draft with a smaller language model (Chen et al. 2023, arXiv 2302.01318)."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from spec_plugins import Call, ConfigError, Drafter, DraftRunner, DraftState, load_model, quantized_copy

from ._bridge import Bridge, BridgedRunner, find_bridge
from ._shared import LanguageModelState, cached_copy, is_quantized

_MIN_PARAMETERS_TO_QUANTIZE = 20e6  # below this, a step's time is not in reading weights


@dataclass(frozen=True)
class ModelDrafter(Drafter):
    """A small language model, best with the target's tokenizer."""

    model: Any  # a hub id, a folder or a loaded model
    bits: Literal["auto", "none", 8, 4] = "auto"
    device: str | None = None  # for a model that is given by name; by default the target's
    tokenizer: Any = None  # the draft's, if it is not where the model came from: a hub id, a folder or a loaded one

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike) and not hasattr(self.model, "generate"):
            raise ConfigError(
                f"The option 'model' must be a hub id, a folder or a loaded model, not {type(self.model).__name__}."
            )
        if self.device and not isinstance(self.model, str | os.PathLike):
            raise ConfigError(
                "The option 'device' is for a model that is given by name. A loaded one stays where it is."
            )

    def start(self, call: Call) -> DraftState:
        if isinstance(self.model, str | os.PathLike):
            device = self.device or str(call.device)
            draft = call.cached(("model", os.fspath(self.model), self.bits, device), lambda: self._load(device))
        else:
            draft = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
            draft = self._quantized(draft, partial(cached_copy, call)) or draft
        return ModelState(call, draft, find_bridge(call, draft, self.tokenizer))

    def _load(self, device: str) -> Any:
        try:
            torch.zeros(1, device=device).item()
        except (AssertionError, ImportError, RuntimeError) as error:
            raise ConfigError(f"The draft cannot use the device {device!r}: {str(error).splitlines()[0]}") from error
        draft = load_model(self.model).to(device)
        if copy := self._quantized(draft, partial(quantized_copy, round_inputs=True)):
            return copy  # and the float weights are freed
        return draft.float() if self.bits == "auto" and _is_bound_by_its_weights(draft) else draft

    def _quantized(self, draft: Any, make_copy: Callable[..., Any]) -> Any:
        """Return the copy that `bits` asks for, or None."""
        dtype = torch.float32 if draft.device.type == "cpu" else None  # there, 16-bit activations only add conversions
        if self.bits in (8, 4):
            return make_copy(draft, self.bits, "auto", dtype)
        if self.bits == "auto" and _is_bound_by_its_weights(draft):
            with suppress(ConfigError):  # without the native kernel, 8 bits may be many times slower than float32
                return make_copy(draft, 8, "native", dtype)
        return None


class ModelState(LanguageModelState):
    looks_ahead = True

    def __init__(self, call: Call, draft: Any, bridge: Bridge | None) -> None:
        super().__init__(call, draft)
        self.start_cost = call.cost(draft, call.prompt_length)
        if bridge is not None:
            self.guess_cost = self.cost  # so it is given none
        runner = call.runner(draft)
        self._runner: DraftRunner = runner if bridge is None else BridgedRunner(runner, bridge)

    def runner(self) -> DraftRunner:
        return self._runner


def _is_bound_by_its_weights(draft: Any) -> bool:
    floats_on_cpu = not is_quantized(draft) and all(weight.is_cpu for weight in draft.parameters())
    return floats_on_cpu and draft.num_parameters() >= _MIN_PARAMETERS_TO_QUANTIZE
