"""Draft with a smaller language model (Chen et al. 2023, arXiv 2302.01318)."""

import os
import warnings
from dataclasses import dataclass
from typing import Any, Literal

import torch

from spec_plugins import (
    Call,
    ConfigError,
    Drafter,
    DraftRequest,
    DraftState,
    Feedback,
    UnsupportedError,
    load_model,
    quantized_copy,
)

from ._shared import cached_copy, draw_draft, vocab_size

_MIN_PARAMETERS_TO_QUANTIZE = 20e6  # below this, a step's time is not in reading weights


@dataclass(frozen=True)
class ModelDrafter(Drafter):
    """A small language model that shares the target's tokenizer."""

    model: Any  # a hub id, a folder or a loaded model
    bits: Literal["auto", "none", 8, 4] = "auto"

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike) and not hasattr(self.model, "generate"):
            raise ConfigError(
                f"The option 'model' must be a hub id, a folder or a loaded model, not {type(self.model).__name__}."
            )

    def start(self, call: Call) -> DraftState:
        if isinstance(self.model, str | os.PathLike):
            key = ("model", os.fspath(self.model), self.bits, str(call.target.device))
            draft = call.cached(key, lambda: self._load(call.target))
        else:
            draft = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
            if draft.config.is_encoder_decoder:
                raise UnsupportedError(f"A draft model must be decoder-only, and {type(draft).__name__} is not.")
            if bits := self._bits(draft):
                draft = cached_copy(call, draft, bits, "auto", _compute_dtype(draft))
        _warn_of_another_tokenizer(draft, call.target)
        return ModelState(call, draft)

    def _load(self, target: Any) -> Any:
        draft = load_model(self.model).to("cpu" if target.device.type == "meta" else target.device)
        if bits := self._bits(draft):
            return quantized_copy(draft, bits, dtype=_compute_dtype(draft))  # and the float weights are freed
        return draft

    def _bits(self, draft: Any) -> int | None:
        if self.bits != "auto":
            return None if self.bits == "none" else self.bits
        floats_on_cpu = not getattr(draft, "is_quantized", False) and all(p.is_cpu for p in draft.parameters())
        return 8 if floats_on_cpu and draft.num_parameters() >= _MIN_PARAMETERS_TO_QUANTIZE else None


class ModelState(DraftState):
    def __init__(self, call: Call, draft: Any) -> None:
        self.cost = call.cost(draft)
        self._runner, self._vocab_size = call.runner(draft), vocab_size(draft)

    def propose(self, request: DraftRequest) -> list[int]:
        return draw_draft(request, self._runner, self._vocab_size)

    def observe(self, feedback: Feedback) -> None:
        self._runner.rewind(min(self._runner.length, len(feedback.tokens) - 1))


def _compute_dtype(draft: Any) -> torch.dtype | None:
    """On a CPU, 16-bit activations only add conversions."""
    return torch.float32 if draft.device.type == "cpu" else None


def _warn_of_another_tokenizer(draft: Any, target: Any) -> None:
    """Sizes alone prove nothing, since models of one family pad their vocabularies differently."""
    sizes = vocab_size(draft), vocab_size(target)
    ends = [model.generation_config.eos_token_id for model in (draft, target)]
    if sizes[0] != sizes[1] and None not in ends and not torch.isin(*map(torch.tensor, ends)).any():
        warnings.warn(
            f"The draft model seems to have another tokenizer than the target ({sizes[0]} tokens against {sizes[1]}). "
            "The output stays exact, but few drafts will be accepted.",
            stacklevel=1,
        )
