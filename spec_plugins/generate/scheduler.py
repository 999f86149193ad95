"""Schedule a `generate` call's rows so that all who watch them get plain decoding's calls.

Plain decoding adds one column to a rectangle of ids at each step. Here a row may run ahead of the others, so a column
is emitted, to the stopping criteria and the streamer, once every row has reached it. A logits processor that may keep
state needs whole columns too, and with one the rows advance in lockstep.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from spec_plugins.engine.scheduler import Scheduler
from spec_plugins.generate.output import OutputProcessor
from spec_plugins.request import Request

MAX_NOISE_LEAD = 64  # columns by which a row may run ahead of the others, while their shared noise has to be held


class ColumnScheduler(Scheduler):
    ends_together = True

    def __init__(
        self, rows: Sequence[Request], processors: Any, output: OutputProcessor, lockstep: bool, returns_cache: bool
    ) -> None:
        super().__init__()
        self._rows = rows
        self._processors = processors
        self._output = output
        self._lockstep = lockstep
        # Plain decoding feeds a stopped row pad tokens. That matters only where a processor or the cache shows it.
        self._feeds_padding = lockstep or returns_cache
        self._stopped: set[Request] = set()  # by a criterion, in an emitted column

    @property
    def num_committed(self) -> int:
        return max(0, self._output.num_emitted - 1)

    def fail(self, group: Sequence[Request], error: Exception) -> None:
        raise error

    def schedule(self) -> list[list[Request]]:
        groups = super().schedule()
        return [self.running] if self._lockstep and groups else groups

    def can_advance(self, request: Request) -> bool:
        return request.finish_reason is None and self.max_draft_len(request) >= 0

    def max_draft_len(self, request: Request) -> int:
        length = request.params.max_new_tokens
        if request.forced_token is not None and all(row.forced_token is not None for row in self._rows):
            length = max(self._output.num_emitted + 1, *(len(row.origins) for row in self._rows))
        if request.sampling.noise:
            length = min(length, max(self._output.num_emitted + MAX_NOISE_LEAD, len(request.output_ids) + 1))
        return length - len(request.output_ids) - 1

    def process_logits(self, group: Sequence[Request], logits: Tensor) -> Tensor:
        if len(group) == len(self._rows):
            return self._processors(self._output.ids.to(logits.device), logits)
        return super().process_logits(group, logits)

    def update(self, group: Sequence[Request]) -> None:
        """End a row ahead of its column where that is sure: at a stop token, or at the length limit."""
        for row in group:
            if row.forced_token is None and row.output_ids[-1] in row.params.stop_tokens:
                self._stop(row, len(row.output_ids))
            elif len(row.output_ids) == row.params.max_new_tokens and not self._feeds_padding:
                row.finish_reason = "length"
        if len(group) == len(self._rows):
            self.end_round()

    def end_round(self) -> None:
        """Emit each column that every row has reached."""
        output = self._output
        rows = self._rows
        while len(self._stopped) < len(rows) and all(map(self._has_next_column, rows)):
            if rows[0].sampling.noise:
                rows[0].sampling.noise.forget(output.num_emitted)
            for row, stops in zip(rows, output.emit_column(rows), strict=True):
                if stops and row not in self._stopped:
                    self._stopped.add(row)
                    if output.pad_token is not None:  # without one, plain decoding lets a stopped row go on
                        self._stop(row, output.num_emitted)
        if len(self._stopped) == len(rows):
            for row in rows:
                del row.origins[output.num_emitted :]
                row.finish_reason = row.finish_reason or "stop"

    def _has_next_column(self, row: Request) -> bool:
        return len(row.output_ids) > self._output.num_emitted or (
            row in self._stopped and row.finish_reason is not None
        )

    def _stop(self, row: Request, length: int) -> None:
        """End `row` after `length` tokens, and drop the tokens that it sampled past them."""
        if len(row.origins) > length:
            for _ in range(min(len(row.outputs), len(row.output_ids) - length)):
                row.outputs.pop()
            del row.output_ids[length:], row.origins[length:]
        if self._feeds_padding:
            row.forced_token = self._output.pad_token
        else:
            row.finish_reason = "stop"
