"""Draft with a team of drafters that the user lists."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from spec_plugins import Call, ConfigError, Drafter, Team


@dataclass(frozen=True)
class CascadeDrafter(Drafter):
    """Several drafters, the cheapest first. Each guesses for the next, and each round takes what pays."""

    drafters: Sequence[Any]  # in any form that `assistant=` takes

    def __post_init__(self) -> None:
        if not isinstance(self.drafters, list | tuple) or not self.drafters:
            raise ConfigError(f"The option 'drafters' must be a list such as ['ngram', 'self'], not {self.drafters!r}.")

    def start(self, call: Call) -> Team:
        return Team(self.drafters)
