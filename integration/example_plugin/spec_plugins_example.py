"""A drafter in a package of its own. Install it, then call `generate(..., assistant="example")`."""

from collections.abc import Callable
from dataclasses import dataclass

from spec_plugins import Call, Drafter, DraftRequest, DraftState, hookimpl


@dataclass
class Example(Drafter, DraftState):
    """Guesses that the last token is followed by what followed it the first time."""

    length: int = 3

    def start(self, call: Call) -> DraftState:
        return self  # it remembers nothing, so it can be its own state

    def propose(self, request: DraftRequest) -> list[int]:
        after = request.tokens.index(request.tokens[-1]) + 1
        return list(request.tokens[after : after + self.length])


@hookimpl
def register_drafters(register: Callable[..., None]) -> None:
    register("example", Example)
