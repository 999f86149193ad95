"""The drafter behind `assistant=True`: a team, from which the draft policy picks the drafters that pay each round."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from spec_plugins import Call, ConfigError, Drafter, Team, UnsupportedError

from ._shared import cached_copy, is_quantized, num_weights
from .heads import mtp
from .model import ModelDrafter
from .ngram import NgramDrafter
from .prediction import PredictionDrafter

_MIN_PARAMETERS_FOR_A_COPY = 100e6
# Without the native runner, a copy's step has Python overhead that only larger weights outweigh.
_EAGER_FACTOR = 3  # multiplies the minimum above, as does the batch size
_MAX_ROWS_FOR_A_COPY = 4  # a larger batch is compute-bound, and a quantized copy saves no compute
_MEMORY_FOR_A_COPY = 2.5  # times the target's weights
_COPY_BITS = {torch.float32: 8, torch.bfloat16: 4, torch.float16: 4}  # by the target's dtype
_MIN_TOKENS_FOR_4_BITS = 64  # a shorter output does not repay the time to build a 4-bit copy
_MAX_HIDDEN_STATES = 0.1  # values in the prefill's hidden states, as a share of the target's parameter count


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
        # Build the members once, so that a wrong option fails here and not in a call.
        NgramDrafter(memory=self.memory, documents=self.documents)
        PredictionDrafter(self.prediction)
        if self.model is not None:
            ModelDrafter(self.model)

    def start(self, call: Call) -> Team:
        models = [] if self.model is None else [{"model": self.model}]
        if not models and self.mtp and _has_mtp_layers(call):
            models.append({"drafter": "mtp"})
        bits = _bits_of_a_copy(call, has_draft=bool(models)) if self.copy else None
        if bits:
            models.append({"drafter": "self", "bits": bits, "backend": "native"})
        lookups: list[Any] = []
        if self.prediction is not None:
            lookups.append({"drafter": "prediction", "prediction": self.prediction})
        lookups.append({"drafter": "ngram", "memory": self.memory, "documents": self.documents})
        # A CPU verifies only a few tokens cheaply in one pass, and a model's drafts use them better than `recycle`'s.
        # But a step of a 4-bit copy costs so much that `recycle` pays by guessing ahead for it.
        if not models or bits == 4 or call.device.type != "cpu":
            lookups.append("recycle")
        return Team([*lookups, *models])


def _has_mtp_layers(call: Call) -> bool:
    """Return whether the target has multi-token prediction layers that load and are affordable.

    With them, the prefill holds every layer's hidden states, so those must be small beside the weights.
    """
    if not mtp.num_layers(call.target):
        return False
    config = call.target.config.get_text_config(decoder=True)
    num_values = call.expected_rows * call.prompt_length * config.num_hidden_layers * config.hidden_size
    if num_values > _MAX_HIDDEN_STATES * num_weights(call.target):
        return False
    try:
        mtp.cached_layers(call, "auto")
    except UnsupportedError:
        return False
    return True


def _bits_of_a_copy(call: Call, has_draft: bool) -> int | None:
    """Build a quantized copy of the target and return its bits, or return None where a copy does not pay.

    The copy must read a third of the bytes that the target does, fit with room to spare, and repay its build time.
    Whether it is built already does not count, or the same call could draft in two ways.
    """
    target = call.target
    weights = list(target.parameters())
    bits = _COPY_BITS.get(target.dtype)
    if not bits or not all(weight.is_cpu and weight.dtype == target.dtype for weight in weights):
        return None
    if is_quantized(target):
        return None
    num_parameters = sum(weight.numel() for weight in weights)
    min_parameters = _MIN_PARAMETERS_FOR_A_COPY * (1 if call.is_native else _EAGER_FACTOR * call.expected_rows)
    if num_parameters < min_parameters or call.expected_rows > _MAX_ROWS_FOR_A_COPY:
        return None
    # Beside a draft model or a head, a 4-bit copy gains nothing.
    if bits == 4 and (has_draft or call.max_new_tokens < _MIN_TOKENS_FOR_4_BITS):
        return None
    if _MEMORY_FOR_A_COPY * target.dtype.itemsize * num_parameters > call.total_memory:
        return None
    try:
        cached_copy(call, target, bits, "native")
    except (ConfigError, UnsupportedError):
        return None
    return bits
