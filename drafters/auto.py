"""The drafter behind `assistant=True`."""

from dataclasses import dataclass
from typing import Any

from spec_plugins import Call, Drafter, DraftState

from .model import ModelDrafter
from .ngram import NgramDrafter


@dataclass(frozen=True)
class AutoDrafter(Drafter):
    """`model` when it is given a model, else `ngram`."""

    model: Any = None

    def start(self, call: Call) -> DraftState:
        return (NgramDrafter() if self.model is None else ModelDrafter(self.model)).start(call)
