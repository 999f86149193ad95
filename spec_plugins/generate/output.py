"""Build `generate`'s result a column at a time, and show each column to the stopping criteria and the streamer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spec_plugins.engine.inputs import PreparedCall
from spec_plugins.hf import compat
from spec_plugins.request import Request
from spec_plugins.sampling.criteria import are_predictable, take_host_ids
from spec_plugins.utils.transfers import to_device


def has_observer(criteria: Any, streamer: Any) -> bool:
    """Return whether any code that this package does not know hears of each column."""
    return streamer is not None or not are_predictable(criteria)


class OutputProcessor:
    def __init__(self, call: PreparedCall, prompt_states: Sequence[Tensor], streamer: Any, on_host: bool) -> None:
        """`on_host` moves the ids to the host, where reading them needs no sync, unless a criterion may mind."""
        params = call.params
        criteria = call.criteria
        self._device = call.ids.device
        self._criteria = criteria
        self._streamer = streamer
        self.ids = call.ids  # [batch, prompt + num_emitted]
        if on_host and take_host_ids(criteria):
            self.ids = self.ids.cpu()
        self.num_emitted = 0
        pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)  # plain decoding's own test
        self.pad_token = (compat.pad_token(call.generation_config) or 0) if pads else None
        self._scores: tuple[Tensor, ...] | None = () if params.output_scores else None
        self._logits: tuple[Tensor, ...] | None = () if params.output_logits else None
        self._hidden_states = [tuple(prompt_states) or None] if params.output_hidden_states else None

    def emit_column(self, rows: Sequence[Request]) -> list[bool]:
        """Append the next column, with padding for a row that has none. Return which rows the criteria stop."""
        index = self.num_emitted
        tokens = [row.output_ids[index] if index < len(row.output_ids) else self.pad_token for row in rows]
        column = torch.tensor(tokens, device="cpu")
        if rows[0].params.has_outputs:
            scores, logits, states = zip(*(row.outputs.popleft() for row in rows), strict=True)
            self._scores = None if self._scores is None else (*self._scores, torch.stack(scores))
            self._logits = None if self._logits is None else (*self._logits, torch.stack(logits))
            if self._hidden_states is not None and index:  # the first column has the whole prompt's
                by_layer = zip(*states, strict=True)
                self._hidden_states.append(tuple(torch.stack(states, -2).unsqueeze(-2) for states in by_layer) or None)
        self.ids = torch.cat([self.ids, to_device(column[:, None], self.ids.device)], dim=1)
        self.num_emitted += 1
        stops = self._criteria(self.ids, self._scores).tolist()
        if self._streamer is not None:
            self._streamer.put(column)
        return stops

    def finish(self) -> tuple[Any, ...]:
        """End the stream. Return the sequences, the scores, the logits and the hidden states."""
        if self._streamer is not None:
            self._streamer.end()
        hidden_states = None if self._hidden_states is None else tuple(self._hidden_states)
        return self.ids.to(self._device), self._scores, self._logits, hidden_states
