"""The rows of a draft model that share one KV cache, with the tokens that each has read."""

from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from spec_plugins.errors import ForwardError, describe
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kv_cache.prefix import num_common
from spec_plugins.runner.costs import max_query_len
from spec_plugins.runner.interface import ForwardBatch, ForwardOutput, ModelRunner
from spec_plugins.utils.transfers import Token

Runner = TypeVar("Runner", bound=ModelRunner, covariant=True)
Sequences = Mapping[int, list[int]]  # by row

_RECENT = 64  # a sequence nearly always differs from the cached one within this many tokens of its end
_UNKNOWN = -2  # an embedding that stands for no token is -1
_MAX_SPREAD = 16  # blocks whose lengths differ by more get their logits in a pass of their own


class DraftBatch(Generic[Runner]):
    def __init__(self, traits: ModelTraits, runner: Runner, tokens: dict[int, list[int]]) -> None:
        self.runner = runner
        self.tokens = tokens
        self._name = traits.name
        self._vocab_size = traits.config.vocab_size

    def match_prefix(self, row: int, sequence: list[int], num_logits: int) -> int:
        """Return how much of `sequence` the row's cache can supply. The tokens that need logits are read again."""
        cached = self.tokens[row]
        length = min(len(cached), len(sequence) - num_logits)
        if cached[:length] == sequence[:length]:
            return length
        start = max(0, length - _RECENT)
        start = start if cached[:start] == sequence[:start] else 0
        return start + num_common(cached[start:length], sequence[start:length])

    def truncate_for(self, sequences: Sequences, num_logits: int) -> bool:
        """Truncate each row to its matching prefix. Return False if the cache cannot go back so far."""
        cache = self.runner.cache
        matched = {
            row: self.match_prefix(row, sequence, num_logits)
            for row, sequence in sequences.items()
            if row in self.tokens
        }
        lengths = {row: cache.lengths[row] - len(self.tokens[row]) + count for row, count in matched.items()}
        if not cache.can_truncate(lengths):
            return False
        if not lengths.items() <= cache.lengths.items():
            cache.truncate(lengths)
            for row, count in matched.items():
                del self.tokens[row][count:]
        return True

    def length_after(self, sequences: Sequences) -> int:
        """Return the cache's length during the next pass, which writes every row's block after the longest row."""
        return self.runner.cache.max_length + max(map(len, self._unread(sequences).values()))

    def forward(self, sequences: Sequences, num_logits: int) -> dict[int, Tensor]:
        """Read the rest of each sequence, after `truncate_for`. Return each row's logits [num_logits, vocab]."""
        unread = self._unread(sequences)
        # An id that this model cannot embed is read as another. That spoils the draft, and nothing else.
        blocks = {row: [token if 0 <= token < self._vocab_size else 0 for token in new] for row, new in unread.items()}
        counts = list(map(len, blocks.values()))
        if max(counts) - min(counts) > min(_MAX_SPREAD, max_query_len(len(self.tokens), self._vocab_size)):
            self._forward({row: block[:-1] for row, block in blocks.items() if block[1:]}, num_logits=0)
            blocks = {row: block[-1:] for row, block in blocks.items()}
        output = self._forward(blocks, num_logits)
        for row, new in unread.items():
            self.tokens[row] += new
        return {row: output.logits_of(row) for row in blocks}

    def forward_draws(self, draws: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Read one token of each row that only the device knows, and return the logits [vocab] after it.

        Until `note_draws` has their values, `tokens` holds one that matches no other.
        """
        idle = {} if self.runner.cache.is_ragged else self.tokens  # every row then reads as many as the others
        blocks: dict[int, list[Token]] = {
            row: [draws.get(row, 0)] for row in self.tokens if row in draws or row in idle
        }
        output = self._forward(blocks, 1)
        for row in blocks:
            self.tokens[row].append(_UNKNOWN)
        return {row: output.logits[output.spans[row].start] for row in blocks}

    def note_draws(self, draws: Mapping[int, Sequence[int]]) -> None:
        """Fill in the values of the tokens that `forward_draws` has read, so that the accepted ones stay cached."""
        for row in draws.keys() & self.tokens.keys() if any(draws.values()) else ():
            self.tokens[row][-len(draws[row]) :] = draws[row]

    def _unread(self, sequences: Sequences) -> dict[int, list[int]]:
        return {row: sequence[len(self.tokens[row]) :] for row, sequence in sequences.items() if row in self.tokens}

    def _forward(self, blocks: Mapping[int, Sequence[Token]], num_logits: int) -> ForwardOutput:
        try:
            return self.runner.forward(ForwardBatch(blocks, num_logits=num_logits))
        except (ForwardError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # from the draft's own code, which must not end a call that can do without it
            raise ForwardError(f"{self._name} failed on a block ({describe(error)}).") from error
