"""The rows being generated, and all that watches them grow: processors, stopping criteria and the streamer.

A row may run ahead of the others. A column is settled when every row has reached it, and only then do the criteria
and the streamer hear of it, so they get the calls that plain decoding would make. A processor that may keep state
gets those calls too, because with one the rows advance in step.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from spec_plugins import compat
from spec_plugins.noise import MAX_LEAD, Noise
from spec_plugins.processors import apply_to_draft, for_row, is_blind, is_stateless
from spec_plugins.stats import Origin
from spec_plugins.transfers import can_overlap, upload

_FORESEEN = {transformers.EosTokenCriteria, transformers.MaxLengthCriteria}
_HOST_CRITERIA = {*_FORESEEN, transformers.MaxTimeCriteria}


@dataclass(eq=False)
class Row:
    index: int
    new: list[int] = field(default_factory=list)  # its tokens after the prompt, settled or not
    origins: list[Origin] = field(default_factory=list)  # of those in `new` that are not padding
    passes: int = 0  # of the target, in which it gained a token that is not padding
    stopped: bool = False  # by a criterion, in a settled column
    padding: bool = False  # it has stopped, and plain decoding fills it with the pad token
    unsettled: deque[tuple[Tensor, Tensor]] = field(default_factory=deque)  # scores and logits, if they are returned


class Output:
    """For each group of rows, `process` and `commit` alternate, once for each new token."""

    def __init__(
        self, ids: Tensor, config: Any, processors: Any, criteria: Any, streamer: Any, cache_is_returned: bool
    ) -> None:
        self.ids = ids  # [batch, length]: the prompt and the settled columns
        self.rows = [Row(index) for index in range(len(ids))]
        self.settled = 0  # columns after the prompt
        self.new_tokens = 0  # in them, without padding
        self.limit: int = criteria.max_length - ids.shape[1]
        self.device, self.sampling = ids.device, bool(config.do_sample)
        self.eos_tokens = compat.eos_tokens(config)
        self.pad_token = compat.pad_token(config) or 0
        self._pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)  # plain decoding's own test
        self.vocab_size = 0  # known from the first logits
        self.finished = False
        self._processors, self._criteria, self._streamer = processors, criteria, streamer
        stateless = list(filter(is_stateless, processors))
        self._stateless = [[for_row(processor, row.index) for processor in stateless] for row in self.rows]
        self.stateful = [type(processor).__name__ for processor in processors if not is_stateless(processor)]
        self.in_step = len(ids) == 1 or bool(self.stateful)
        self.noise: Noise | None = None  # for a verifier that shares it
        self.on_device = False  # whether rounds are verified there
        keep = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if keep and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if keep and config.output_logits else None
        self._cache_is_returned = cache_is_returned

    @property
    def passes_per_token(self) -> int:
        """Passes that the processors make through the target themselves, for classifier-free guidance."""
        guidance = transformers.UnbatchedClassifierFreeGuidanceLogitsProcessor
        return sum(isinstance(processor, guidance) for processor in self._processors)

    @property
    def rows_wait(self) -> bool:
        """Whether a round of a batch ends at the first refusal in any row."""
        return self.in_step and len(self.rows) > 1

    @property
    def step_obstacle(self) -> str | None:
        """`rows_wait`, as a reason."""
        return "the rows advance in step" if self.rows_wait else None

    def share_noise(self) -> None:
        """A column's noise must not be drawn before a criterion could end the call, or use the generator itself."""
        self.noise = Noise(len(self.rows), self.device)
        self.in_step = self.in_step or self._streamer is not None or not set(map(type, self._criteria)) <= _FORESEEN

    def room_for(self, row: Row) -> int:
        """The deepest draft of which all can be used."""
        end = min(self.limit, self.settled + MAX_LEAD) if self.noise else self.limit
        return end - len(row.new) - 1

    def verify_on_device(self) -> None:
        """The ids then move to the host, unless a criterion may expect them where plain decoding has them."""
        self.on_device = True
        if all(type(criterion) in _HOST_CRITERIA for criterion in self._criteria):
            self.ids = self.ids.cpu()

    def is_open(self, row: Row) -> bool:
        """Whether the target is to score more of `row`. One that has ended ahead of the others waits for them."""
        if self.finished or (row.padding and not self._scores_padding):
            return False
        ended = len(row.new) >= self.limit or (not row.stopped and row.new[-1] in self.eos_tokens)
        return len(row.new) == self.settled or not ended

    def groups(self) -> list[list[Row]]:
        """The open rows, in groups that advance together."""
        rows = list(filter(self.is_open, self.rows))
        return [rows] if self.in_step else [[row] for row in rows]

    def process(self, group: Sequence[Row], logits: Sequence[Tensor]) -> Tensor:
        """The target's scores [group, vocab] for each row's next token, from its logits [vocab]."""
        self.vocab_size = len(logits[0])
        raw = torch.stack(list(logits)).to(self.device, torch.float32)
        if len(group) == len(self.rows):
            scores = self._processors(self.ids, raw)
        else:
            scores = self._shaped(group[0], self._text(group[0], ()), raw) if self._stateless[0] else raw
        for row, *both in zip(group, scores, raw, strict=True):
            self.keep_scores(row, *both)
        return scores

    def keep_scores(self, row: Row, scores: Tensor, logits: Tensor) -> None:
        """Those of the row's next token, if the call returns them."""
        if self.scores is not None or self.logits is not None:
            row.unsettled.append((scores, logits))

    def preview(self, row: Row, draft: Sequence[int], logits: Tensor) -> Tensor:
        """A drafter's scores for the token after `row` and `draft`, under the processors that keep no state."""
        processors = self._stateless[row.index]
        return apply_to_draft(processors, self._text(row, draft), logits[None])[0] if processors else logits

    def preview_block(self, rows: Sequence[Row], drafts: Tensor, logits: Tensor) -> Tensor:
        """The scores under those processors, for `logits` [rows, positions, vocab] that end after `drafts`."""
        if all(map(is_blind, self._stateless[0])):
            return self._shaped(rows[0], drafts, logits.flatten(0, 1)).view_as(logits)
        scores, positions = [], logits.shape[1]
        for row, draft, row_logits in zip(rows, drafts, logits, strict=True):
            ids = torch.cat([self._text(row, ()), draft[None]], dim=1)
            for end, each in enumerate(row_logits.split(1), ids.shape[1] - positions + 1):
                scores.append(self._shaped(row, ids[:, :end], each))
        return torch.cat(scores).view_as(logits)

    def commit(self, group: Sequence[Row], tokens: Sequence[int], origins: Sequence[Origin]) -> None:
        for row, token, origin in zip(group, tokens, origins, strict=True):
            row.new.append(token)
            if not row.padding:
                row.origins.append(origin)
        if len(group) == len(self.rows):
            self.settle()

    def settle(self) -> None:
        """Pass on each column that every row has reached."""
        while not self.finished and all(
            len(row.new) > self.settled or (row.padding and not self._scores_padding) for row in self.rows
        ):
            self._settle_column()

    def end_stream(self) -> None:
        if self._streamer is not None:
            self._streamer.end()

    def _text(self, row: Row, draft: Sequence[int]) -> Tensor:
        settled = self.ids[row.index, None].to(self.device, non_blocking=can_overlap(self.device))
        return torch.cat([settled, upload([[*row.new[self.settled :], *draft]], self.device)], dim=1)

    def _shaped(self, row: Row, ids: Tensor, scores: Tensor) -> Tensor:
        for processor in self._stateless[row.index]:
            scores = processor(ids, scores)
        return scores

    @property
    def _scores_padding(self) -> bool:
        """Plain decoding runs a row that has stopped on pad tokens, which matters only where someone can tell."""
        return self.in_step or self._cache_is_returned

    def _settle_column(self) -> None:
        tokens = [self.pad_token if row.padding else row.new[self.settled] for row in self.rows]
        column = torch.tensor(tokens, device=self.ids.device)
        if self.rows[0].unsettled:
            scores, logits = map(torch.stack, zip(*(row.unsettled.popleft() for row in self.rows), strict=True))
            self.scores = None if self.scores is None else (*self.scores, scores)
            self.logits = None if self.logits is None else (*self.logits, logits)
        self.ids = torch.cat([self.ids, column[:, None]], dim=1)
        if self.noise:
            self.noise.forget(self.settled)
        self.settled += 1
        self.new_tokens += sum(not row.padding for row in self.rows)
        for row, stops in zip(self.rows, self._criteria(self.ids, self.scores).tolist(), strict=True):
            if stops and not row.stopped:
                row.stopped, row.padding = True, self._pads
                if row.padding:
                    del row.new[self.settled :], row.origins[self.settled :]
                    row.unsettled.clear()
        self.finished = all(row.stopped for row in self.rows)
        if self._streamer is not None:
            self._streamer.put(column.cpu())
