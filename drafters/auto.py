"""The drafter behind `assistant=True`: a team, of which the draft policy takes what is profitable in each round."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from spec_plugins import Call, ConfigError, Drafter, Team, UnsupportedError

from ._shared import cached_copy, is_quantized
from .heads import mtp
from .model import ModelDrafter
from .ngram import NgramDrafter
from .prediction import PredictionDrafter

_MIN_PARAMETERS_FOR_A_COPY = 100e6
_EAGER_FACTOR = 3  # for each row: an eager copy's step is in Python, which only larger weights outweigh
_MAX_ROWS_FOR_A_COPY = 4  # past this, a step's time goes into arithmetic, which a copy does not save
_MEMORY_FOR_A_COPY = 2.5  # times the target's weights
_COPY_BITS = {torch.float32: 8, torch.bfloat16: 4, torch.float16: 4}  # by the target's dtype
_MIN_TOKENS_FOR_4_BITS = 64  # in which it saves the time that it takes to build
_MAX_HIDDEN_STATES = 0.1  # values, for each of the target's parameters


@dataclass(frozen=True)
class AutoDrafter(Drafter):
    """Lookups, a draft model or a head if there is one, and a quantized copy of the target where that pays."""

    model: Any = None
    copy: bool = True  # False never builds the copy
    memory: int = 0  # for `ngram`
    documents: Sequence[Any] = ()  # for `ngram`
    mtp: bool = True  # False never loads the target's multi-token prediction layers
    prediction: Any = None  # for `prediction`

    def __post_init__(self) -> None:
        NgramDrafter(memory=self.memory, documents=self.documents)  # a wrong option fails here, and not at a call
        PredictionDrafter(self.prediction)
        if self.model is not None:
            ModelDrafter(self.model)

    def start(self, call: Call) -> Team:
        lookups = [{"drafter": "ngram", "memory": self.memory, "documents": self.documents}, "recycle"]
        models = [] if self.model is None else [{"model": self.model}]
        if not models and self.mtp and _has_mtp_layers(call):
            models.append({"drafter": "mtp"})
        if bits := _bits_of_a_copy(call, has_draft=bool(models)) if self.copy else None:
            models.append({"drafter": "self", "bits": bits, "backend": "native"})
        # A CPU's pass has few rows to spare, and a model's guesses fill them better than recycled ones.
        # But a step of a 4-bit copy costs so much that they are worth having as its guesses.
        recycles = not models or bits == 4 or call.device.type != "cpu"
        predicted = [] if self.prediction is None else [{"drafter": "prediction", "prediction": self.prediction}]
        return Team([*predicted, *lookups[: 1 + recycles], *models])


def _has_mtp_layers(call: Call) -> bool:
    """The prompt's pass would hold every layer's hidden states, so they must be small beside the weights."""
    if not mtp.num_layers(call.target):
        return False
    config = call.target.config.get_text_config(decoder=True)
    states = call.expected_rows * call.prompt_length * config.num_hidden_layers * config.hidden_size
    if states > _MAX_HIDDEN_STATES * call.target.num_parameters():
        return False
    try:
        mtp.cached_layers(call, "auto")
    except UnsupportedError:
        return False
    return True


def _bits_of_a_copy(call: Call, has_draft: bool) -> int | None:
    """Build one if it reads a third of the bytes that the target does, fits with room to spare, and repays its making.

    Whether it is built already does not count, or one call could draft in two ways.
    """
    target, weights = call.target, list(call.target.parameters())
    bits = _COPY_BITS.get(target.dtype)
    if not bits or not all(each.is_cpu and each.dtype == target.dtype for each in weights) or is_quantized(target):
        return None
    count = sum(each.numel() for each in weights)
    smallest = _MIN_PARAMETERS_FOR_A_COPY * (1 if call.is_native else _EAGER_FACTOR * call.expected_rows)
    if count < smallest or call.expected_rows > _MAX_ROWS_FOR_A_COPY:
        return None
    if bits == 4 and (has_draft or call.max_new_tokens < _MIN_TOKENS_FOR_4_BITS):  # beside a draft it gains nothing
        return None
    if _MEMORY_FOR_A_COPY * target.dtype.itemsize * count > call.total_memory:
        return None
    try:
        cached_copy(call, target, bits, "native")
    except (ConfigError, UnsupportedError):
        return None
    return bits
