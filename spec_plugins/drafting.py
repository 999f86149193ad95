"""The boundary between the loop and a drafter: whatever the drafter does, the loop gets a sound draft."""

import operator
from collections.abc import Sequence
from itertools import islice
from typing import Any

from spec_plugins.errors import PluginError
from spec_plugins.output import Output
from spec_plugins.planner import Planner
from spec_plugins.protocols import Draft, DraftRequest, DraftState, Feedback
from spec_plugins.sampler import Candidate, Sampler


class Drafting:
    """One call's drafter, with the planner that sets the length of its drafts."""

    def __init__(self, name: str, state: DraftState, planner: Planner, output: Output) -> None:
        self.name = name
        self._state, self._planner, self._output = state, planner, output
        self._tokens: list[int] = output.ids[0].tolist()  # the drafter's own copy

    def draft(self, room: int) -> list[Candidate]:
        """Up to `room` tokens: the drafter's draws, then any further ids that it returned."""
        limit = min(room, self._planner.limit())
        if limit <= 0:
            return []
        draft: list[Candidate] = []
        sampler = Sampler(draft, self._output, self._planner, limit)
        proposal = self._state.propose(DraftRequest(tokens=self._tokens, max_tokens=limit, sampler=sampler))
        returned = self._read(proposal, limit)
        draws = len(draft)
        if _ids(returned[:draws]) == _ids(draft):
            for candidate in returned[draws:]:
                ended = draft and draft[-1].token in self._output.eos_tokens
                if ended or not 0 <= candidate.token < self._output.vocab_size:
                    break
                draft.append(candidate)
        del draft[limit:]
        return draft[: self._planner.worth_scoring([candidate.confidence for candidate in draft], at_least=draws)]

    def observe(self, draft: list[Candidate], accepted: int) -> None:
        self._tokens += self._output.ids[0, -(accepted + 1) :].tolist()
        self._planner.observe([candidate.confidence for candidate in draft], accepted)
        self._state.observe(Feedback(tokens=self._tokens, drafted=len(draft), accepted=accepted))

    def _read(self, proposal: Any, limit: int) -> list[Candidate]:
        draft = proposal if isinstance(proposal, Draft) else Draft(proposal)
        try:
            tokens = [operator.index(token) for token in islice(draft.tokens, limit)]
            stated = [] if draft.confidence is None else [float(value) for value in islice(draft.confidence, limit)]
        except (TypeError, ValueError) as error:
            raise PluginError(
                f"The drafter {self.name!r} must propose a list of token ids or a Draft: {error}"
            ) from error
        confidence = [value if 0 <= value <= 1 else None for value in stated] + [None] * len(tokens)
        return list(map(Candidate, tokens, confidence))


def _ids(candidates: Sequence[Candidate]) -> list[int]:
    return [candidate.token for candidate in candidates]
