"""A draft model as a function from sequences to next-token logits, which reads only what is new to it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from spec_plugins import compat, costs, traits
from spec_plugins.drafting.sampler import Sampler, draw_unseen
from spec_plugins.errors import PluginError, describe
from spec_plugins.protocols import DraftRequest
from spec_plugins.running import caches
from spec_plugins.running.paths import Runners
from spec_plugins.running.positions import Positions
from spec_plugins.running.runner import BlockError, Runner
from spec_plugins.running.static import StaticRunner
from spec_plugins.transfers import upload

_RECENT = 64  # a sequence nearly always parts from the last one within this many tokens of its end
_MAX_SPREAD = 16  # blocks that differ by more get their logits in a pass of their own


@dataclass(frozen=True)
class Source:
    """What an encoder reads, with a row for each row of the output."""

    inputs: Tensor
    mask: Tensor | None


class _Group:
    """Rows that share a cache, with the tokens that each has read."""

    def __init__(self, rows: Sequence[int], runner: Runner, held: list[list[int]]) -> None:
        self.rows, self.runner, self.held = rows, runner, held

    def cut_for(self, sequences: Mapping[int, list[int]], keep: int) -> bool:
        """Forget where the rows part from `sequences`, and their last `keep`. False if the cache cannot go so far."""
        cache = self.runner.cache
        kept = [
            min(_shared_length(held, sequences[row]), len(sequences[row]) - keep) if row in sequences else len(held)
            for row, held in zip(self.rows, self.held, strict=True)
        ]
        lengths = [length - len(held) + n for length, held, n in zip(cache.lengths, self.held, kept, strict=True)]
        if min(lengths) < cache.shortest_cut:
            return False
        if lengths != cache.lengths:
            cache.cut(lengths)
            for held, count in zip(self.held, kept, strict=True):
                del held[count:]
        return True

    def unread(self, sequences: Mapping[int, list[int]]) -> list[list[int]]:
        return [sequences.get(row, held)[len(held) :] for row, held in zip(self.rows, self.held, strict=True)]

    def columns_for(self, sequences: Mapping[int, list[int]]) -> int:
        """The width of the cache during the next pass, which writes every row's block after the longest row."""
        return max(self.runner.cache.lengths) + max(map(len, self.unread(sequences)))


class DraftRunner:
    """Keeps a cache for each row that it is asked about. Rows that it first meets together run as one batch."""

    _last: tuple[int, list[int], Any] = (-1, [], ())  # the row, the tokens and the logits of a pass that read a guess

    def __init__(self, model: Any, runners: Runners, source: Callable[[], Source]) -> None:
        self._model, self._runners, self._source = model, runners, source
        self._vocab_size, self._context = traits.text_config(model).vocab_size, traits.draft_context(model)
        self._groups: list[_Group] = []

    def next_logits(self, sequences: Mapping[int, Sequence[int]], guess: Sequence[int] = ()) -> dict[int, Tensor]:
        """For each row's sequence, the logits [vocab] of the token after it.

        A `guess` at what follows a single sequence is read in the same pass. While later sequences keep to it, they
        need no pass of their own.
        """
        windows = {row: self._window(tokens) for row, tokens in sequences.items()}
        if len(windows) > 1:
            return {row: logits[0] for row, logits in self._logits(windows, 1).items()}
        ((row, tokens),) = windows.items()
        last_row, read, logits = self._last
        if row != last_row or not 0 <= len(read) - len(tokens) < len(logits) or read[: len(tokens)] != tokens:
            guess = guess[: self._context - len(tokens)] if self._reads_guesses else ()
            read = [*tokens, *guess]
            logits = self._logits({row: read}, 1 + len(guess))[row]
            self._last = (row, read, logits.clone()) if guess else DraftRunner._last  # a static pass reuses its output
        return {row: logits[len(tokens) - len(read) - 1]}

    @cached_property
    def _reads_guesses(self) -> bool:
        return not caches.is_recurrent(self._model)

    def _logits(self, windows: dict[int, list[int]], keep: int) -> dict[int, Tensor]:
        """After each of the last `keep` tokens."""
        if new := [row for row in windows if not any(row in group.rows for group in self._groups)]:
            batched = traits.takes_ragged_rows(self._model) and not caches.is_recurrent(self._model)
            self._groups += [self._start(rows) for rows in ([new] if batched else [[row] for row in new])]
        logits: dict[int, Tensor] = {}
        for index, group in enumerate(self._groups):
            if any(row in windows for row in group.rows):
                if not (group.cut_for(windows, keep) and group.columns_for(windows) <= self._context):
                    group.runner.close()
                    self._groups[index] = group = self._start(group.rows)
                logits |= self._read(group, windows, keep)
        return logits

    def draw_on_device(self, requests: Sequence[DraftRequest]) -> bool:
        """Draw each request's whole draft with no wait for the device, or else draw nothing and return False."""
        if not all(request.sampler.on_device for request in requests):
            return False
        if not all(isinstance(group.runner, StaticRunner) for group in self._groups):
            return False
        logits = self.next_logits({request.row: request.tokens for request in requests})
        samplers = {request.row: request.sampler for request in requests}
        for group in self._groups:
            own = {place: samplers[row] for place, row in enumerate(group.rows) if row in samplers}
            if own:
                self._draw(group, own, torch.stack([logits[group.rows[place]] for place in own]))
        return True

    def _draw(self, group: _Group, samplers: dict[int, Sampler], logits: Tensor) -> None:
        """The host does not know the tokens read here, so the cache forgets them. Those kept are read next round."""
        runner, before = group.runner, group.runner.cache.lengths
        while True:
            tokens = draw_unseen(list(samplers.values()), logits).to(logits.device).clamp_max(self._vocab_size - 1)
            ids = tokens.new_zeros(len(before)).index_copy_(0, upload(list(samplers), tokens.device), tokens)
            samplers = {place: sampler for place, sampler in samplers.items() if sampler.wants_more()}
            if not (samplers and max(runner.cache.lengths) < self._context and runner.prepare(1)):
                break
            logits = runner.read(ids[:, None], [place in samplers for place in range(len(before))])
            logits = logits[upload(list(samplers), logits.device), 0]
        if runner.cache.lengths != before:
            runner.cache.cut(before)

    def _window(self, tokens: Sequence[int]) -> list[int]:
        """The end of `tokens` that fits the context. It slides by half a context, since each slide is read anew."""
        if not tokens:
            raise PluginError("A runner needs at least one token in each sequence.")
        excess, stride = len(tokens) - self._context, max(1, self._context // 2)
        return list(tokens[-(-excess // stride) * stride :] if excess > 0 else tokens)

    def _read(self, group: _Group, sequences: Mapping[int, list[int]], keep: int) -> dict[int, Tensor]:
        unread = group.unread(sequences)
        # An id that this model cannot embed is read as another. That spoils the guess, and nothing else.
        blocks = [[token if 0 <= token < self._vocab_size else 0 for token in tokens] for tokens in unread]
        try:
            logits = self._extend(group, blocks, keep)
        except (BlockError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # from the draft's own code, which must not end a call that can do without it
            raise BlockError(f"{type(self._model).__name__} failed on a block ({describe(error)}).") from error
        for held, tokens in zip(group.held, unread, strict=True):
            held += tokens
        return {row: found for row, found in zip(group.rows, logits, strict=True) if len(found)}

    def _extend(self, group: _Group, blocks: list[list[int]], keep: int) -> list[Tensor]:
        counts = [len(block) for block in blocks if block]
        if max(counts) - min(counts) > min(_MAX_SPREAD, costs.max_query_len(len(blocks), self._vocab_size)):
            group.runner.extend([block[:-1] for block in blocks], keep=0)
            blocks = [block[-1:] for block in blocks]
        return group.runner.extend(blocks, keep)

    def _start(self, rows: Sequence[int]) -> _Group:
        working, whole = caches.empty(self._model, len(rows))
        inputs = {compat.CACHE_KEY: whole, "use_cache": True}
        if self._model.config.is_encoder_decoder:
            inputs |= self._encode(list(rows))
        positions = Positions(self._model, inputs, 0, counted=True)
        return _Group(rows, self._runners.make("draft", self._model, working, inputs, positions), [[] for _ in rows])

    def _encode(self, rows: list[int]) -> dict[str, Any]:
        model, source = self._model, self._source()
        inputs, given = source.inputs[rows].to(traits.input_device(model)), {}
        if inputs.is_floating_point():
            inputs = inputs.to(model.dtype)
        else:
            inputs = torch.where(inputs < self._vocab_size, inputs, 0)[:, : self._context]
            if source.mask is not None:
                given["attention_mask"] = source.mask[rows, : self._context].to(inputs.device)
        return {"encoder_outputs": model.get_encoder()(inputs, **given, return_dict=True), **given}


class ForkedRunner(DraftRunner):
    """For a copy of the target, on the target's cache, which holds all but the last of each row's `texts`."""

    def __init__(self, model: Any, runner: Runner, texts: Sequence[list[int]]) -> None:
        self._model, self._vocab_size = model, traits.text_config(model).vocab_size
        self._groups = [_Group(range(len(texts)), runner, [text[:-1] for text in texts])]
        self._context = sys.maxsize  # the target's, which a draft's length keeps to
        self._shared = [len(text) - 1 for text in texts]

    def _logits(self, windows: dict[int, list[int]], keep: int) -> dict[int, Tensor]:
        (group,), lists = self._groups, dict(windows)
        for row, tokens in lists.items():  # or it would write over the target's own entries
            if min(_shared_length(group.held[row], tokens), len(tokens) - keep) < self._shared[row]:
                raise PluginError("A forked runner can only continue request.tokens.")
        if not group.runner.cache.is_ragged:  # every row has to read as many tokens as the others
            extra = max(len(tokens) - self._shared[row] for row, tokens in lists.items())
            for row, held in enumerate(group.held):
                lists.setdefault(row, (held + [0] * extra)[: self._shared[row] + extra])
        if not group.cut_for(lists, keep):
            raise PluginError("A forked runner on a recurrent model cannot go back.")
        return {row: logits for row, logits in self._read(group, lists, keep).items() if row in windows}


def _shared_length(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    start = max(0, length - _RECENT)
    return next(i for i in range(start if first[:start] == second[:start] else 0, length) if first[i] != second[i])
