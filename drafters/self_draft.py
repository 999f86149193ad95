"""Draft with a quantized copy of the target."""

import warnings
from dataclasses import dataclass
from typing import Any, Literal

from spec_plugins import Call, Drafter, DraftRunner, DraftState, Team

from ._shared import Backend, LanguageModelState, cached_copy


@dataclass(frozen=True)
class SelfDrafter(Drafter):
    """A quantized copy of the target, which shares its embeddings, its norms and its cache."""

    bits: Literal["auto", 8, 4] = "auto"  # 8, or 4 on CUDA or for a target that has 8
    backend: Backend = "auto"

    def start(self, call: Call) -> DraftState | Team:
        copy = cached_copy(call, call.target, None if self.bits == "auto" else self.bits, self.backend)
        if copy is None:
            cause = f"{call.device} has no fast operator for its weights"
            warnings.warn(f"Drafting with 'ngram' in place of a quantized copy: {cause}.", stacklevel=1)
            return Team(["ngram"])
        return SelfState(call, copy)


class SelfState(LanguageModelState):
    """Each round starts from the target's own KV cache, so the copy needs no prefill and never drifts."""

    def __init__(self, call: Call, copy: Any) -> None:
        super().__init__(call, copy)
        self.expected_acceptance = 0.97 if copy.quantized_bits == 8 else 0.85
        self._call = call
        self._copy = copy

    def runner(self) -> DraftRunner:
        return self._call.fork(self._copy)
