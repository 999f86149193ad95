"""The boundary between the loop and a drafter: whatever the drafter does, the loop gets a sound draft for each row."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from spec_plugins.config import MAX_DRAFT_TOKENS
from spec_plugins.errors import PluginError
from spec_plugins.output import Output, Row
from spec_plugins.planner import Planner
from spec_plugins.protocols import Draft, DraftRequest, DraftState, Feedback
from spec_plugins.sampler import Candidate, Sampler
from spec_plugins.stats import Speculation, count_round


@dataclass
class Lane:
    """What a drafter has of one row. The lists are its own copies."""

    state: DraftState
    tokens: list[int]  # the prompt without its padding, and the output
    source: list[int]  # an encoder's input
    known: int = 0  # how many new tokens are among `tokens`

    def catch_up(self, row: Row) -> None:
        self.tokens += row.new[self.known :]
        self.known = len(row.new)


class Drafting:
    """One call's drafter, with the planner that sets the length of its drafts. No draft holds a `barred` token."""

    def __init__(
        self, name: str, lanes: list[Lane], planner: Planner, output: Output, barred: frozenset[int], stats: Speculation
    ) -> None:
        self._name, self._lanes, self._planner, self._output = name, lanes, planner, output
        self._barred, self._stats = barred, stats
        self._drafts: dict[Row, list[Candidate]] = {}  # this round's, for the rows that have not stopped
        for lane, row in zip(lanes, output.rows, strict=True):
            lane.catch_up(row)

    def draft(self, rows: Sequence[Row], room: int) -> dict[Row, list[Candidate]]:
        """Up to `room` tokens for each row. That of a row that has stopped is the padding that it is sure to get."""
        output = self._output
        limits = {row: max(0, min(room, output.limit - len(row.new) - 1)) for row in rows}
        drafts = self._drafts = {row: [] for row in rows if not row.padding}
        if drafts:
            self._propose({row: min(limits[row], self._planner.limit()) for row in drafts})
        longest = max(len(row.new) for row in output.rows if not row.padding)
        width = max(map(len, drafts.values()), default=MAX_DRAFT_TOKENS)
        padding = {
            row: [Candidate(output.pad_token)]
            * min(limits[row], width if drafts else min(width, longest - len(row.new) - 1))
            for row in rows
            if row.padding
        }
        return drafts | padding

    def observe(self, verdicts: Mapping[Row, list[bool]]) -> None:
        """`verdicts` says, of each token that a row gained in the round, whether it was the draft's."""
        if not self._drafts:
            return
        self._planner.observe(self._confidences(), [verdicts[row] for row in self._drafts])
        for row, draft in self._drafts.items():
            lane, accepted = self._lanes[row.index], sum(verdicts[row][: len(draft)])
            count_round(self._stats, self._name, len(draft), accepted)
            if not row.padding and not self._output.finished:
                lane.catch_up(row)
                lane.state.observe(Feedback(tokens=lane.tokens, drafted=len(draft), accepted=accepted, row=row.index))

    def _propose(self, limits: Mapping[Row, int]) -> None:
        """Fill in the drafts: the drafter's draws, then any further ids that it returned."""
        drafts, in_step = self._drafts, self._output.in_step
        asked = {row: self._request(row, limit) for row, limit in limits.items() if limit}
        proposals = self._ask(list(asked.values())) if asked else []
        draws = {row: min(len(draft), limits[row]) for row, draft in drafts.items()}
        for row, proposal in zip(asked, proposals, strict=True):
            self._extend(drafts[row], self._read(proposal, limits[row]))
            del drafts[row][limits[row] :]
        width = self._planner.worth_scoring(self._confidences(), at_least=max(draws.values()))
        if in_step:  # the round ends with the shortest draft
            width = min(width, *map(len, drafts.values()))
        for draft in drafts.values():
            del draft[width:]

    def _request(self, row: Row, limit: int) -> DraftRequest:
        lane = self._lanes[row.index]
        sampler = Sampler(self._drafts[row], self._output, row, limit, self._pays, self._barred)
        return DraftRequest(tokens=lane.tokens, max_tokens=limit, sampler=sampler, row=row.index, source=lane.source)

    def _pays(self, drawn: int) -> bool:
        return self._planner.wants_more(self._confidences(), drawn)

    def _ask(self, requests: list[DraftRequest]) -> list[Any]:
        shared = self._lanes[0].state
        if not shared.supports_batches:
            return [self._lanes[request.row].state.propose(request) for request in requests]
        proposals = shared.propose_batch(requests)
        if not isinstance(proposals, Sequence) or len(proposals) != len(requests):
            raise PluginError(f"The drafter {self._name!r} must return a list with a proposal for each request.")
        return list(proposals)

    def _extend(self, drawn: list[Candidate], returned: list[Candidate]) -> None:
        if [c.token for c in returned[: len(drawn)]] != [c.token for c in drawn]:
            return
        for candidate in returned[len(drawn) :]:
            ended = drawn and drawn[-1].token in self._output.eos_tokens
            if ended or candidate.token in self._barred or not 0 <= candidate.token < self._output.vocab_size:
                return
            drawn.append(candidate)

    def _read(self, proposal: Any, limit: int) -> list[Candidate]:
        draft = proposal if isinstance(proposal, Draft) else Draft(proposal)
        try:
            tokens = [operator.index(token) for token in islice(draft.tokens, limit)]
            stated = [] if draft.confidence is None else [float(value) for value in islice(draft.confidence, limit)]
        except (TypeError, ValueError) as error:
            raise PluginError(
                f"The drafter {self._name!r} must propose a list of token ids or a Draft: {error}"
            ) from error
        confidence = [value if 0 <= value <= 1 else None for value in stated] + [None] * len(tokens)
        return list(map(Candidate, tokens, confidence))

    def _confidences(self) -> list[list[float | None]]:
        return [[candidate.confidence for candidate in draft] for draft in self._drafts.values()]
