"""The target, on the inputs and the cache that `generate` prepared."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from spec_plugins import compat, traits
from spec_plugins.errors import UnsupportedError
from spec_plugins.kernels.outliers import SeparateOutliers, has_llm_int8
from spec_plugins.kernels.routing import routed
from spec_plugins.running import caches, masks
from spec_plugins.running.columns import ColumnCache
from spec_plugins.running.paths import Runners
from spec_plugins.running.positions import Positions
from spec_plugins.running.runner import Runner
from spec_plugins.running.static import StaticRunner


@dataclass(frozen=True)
class Verdict:
    """Why the model cannot take each kind of pass, where the probe has found that it cannot."""

    blocks: str | None = None  # so every step is plain decoding's own
    ragged_rows: str | None = None
    trees: str | None = None
    static_shapes: str | None = None


class Target:
    """Lengths here count the new tokens that a row has read, without the prompt."""

    def __init__(
        self, model: Any, runners: Runners, inputs: dict[str, Any], cache_is_returned: bool, verdict: Verdict
    ) -> None:
        """`verdict` is what is known before the prompt."""
        self.passes, self.verdict = 0, verdict
        self.read: list[list[int]] = []  # the new tokens that each row has read
        self.floor = 0
        self._model, self._runners, self._inputs, self._returned = model, runners, inputs, cache_is_returned
        self.device = traits.input_device(model)
        self._runner: Runner | None = None  # None while the cache is plain decoding's own
        self._trees: Sequence[Sequence[int]] | None = None  # the blocks of the last pass, if they were trees

    @property
    def cache(self) -> Any:
        """What `generate` returns, after `close`."""
        return self._inputs[compat.CACHE_KEY]

    def read_prompt(self, ids: Tensor, config: Any) -> Tensor:
        """Plain decoding's own pass over the prompt. Returns the logits after it, [batch, 1, vocab]."""
        with self._routed(), self._separate_prompts(ids):
            outputs = compat.prefill(self._model, ids, config, self._inputs)
        if ids.device != self.device:  # plain decoding then moves every input at every step
            inputs = {name: value for name, value in self._inputs.items() if name != compat.CACHE_KEY}
            self._inputs |= tree_map_only(Tensor, lambda tensor: tensor.to(self.device), inputs)
        self._ids, self._prompt = ids, int(self.cache.get_seq_length())
        self.read = [[] for _ in ids]
        self._positions = Positions(self._model, self._inputs, self._prompt, counted=len(ids) > 1)
        self._breaks = traits.breaks(self._model, self._positions.lead)
        return self._adopt(outputs)

    def begin(self, verdict: Verdict) -> None:
        """After `read_prompt`, take over the cache for rounds, as far as the whole `verdict` allows."""
        self.verdict = verdict
        self._borrow()

    def allows_ragged_rows(self, new_tokens: int) -> bool:
        """Whether rows may be of different lengths, in a call of up to `new_tokens`. At a break, they must not."""
        return (
            self._runner is not None
            and self._runner.cache.is_ragged
            and not self.verdict.ragged_rows
            and traits.takes_ragged_rows(self._model)
            and not self._positions.left_to_the_model
            and not any(self._prompt <= column < self._prompt + new_tokens for column in self._breaks.columns)
            and self._prompt + new_tokens <= self._breaks.single_steps_from
        )

    @property
    def room(self) -> int:
        """The longest block that the next pass may read."""
        if self._runner is None:
            return 1
        end, breaks = max(self._runner.cache.lengths), self._breaks
        if end >= breaks.single_steps_from or end == breaks.rebuild:
            return 1
        return min((column - end for column in breaks.columns if column > end), default=sys.maxsize)

    def tree_obstacle(self, new_tokens: int) -> str | None:
        """Why the drafts of a call of up to `new_tokens` have to be chains, if they do."""
        if not self._runners.engine.trees:
            return "engine.trees is off"
        if self.is_static or compat.is_sharded(self._model):
            return "the target is static or sharded"
        return masks.obstacle(self._model, self._inputs) or self.position_obstacle(new_tokens) or self.verdict.trees

    def position_obstacle(self, new_tokens: int) -> str | None:
        """Why the tokens of one pass may not have positions of their own choosing, if they may not."""
        if self.allows_ragged_rows(new_tokens):
            return None
        cause = self.verdict.blocks or self.verdict.ragged_rows
        return cause or "the call may reach a change of RoPE frequencies, or the last position"

    def score(self, blocks: Sequence[Sequence[int]], parents: Sequence[Sequence[int]] = ()) -> Sequence[Tensor]:
        """For each row, the logits after each token of its block. A block is a tree if its `parents` say so."""
        if any(parent != place for tree in parents for place, parent in enumerate(tree, -1)):
            return self._score_trees(blocks, parents)
        if self._runner is not None and max(self._runner.cache.lengths) == self._breaks.rebuild:
            self._hand_back(len(self.read[0]))
        for read, block in zip(self.read, blocks, strict=True):
            read += block
        if self._runner is None:
            return list(self._plain_step())
        self.passes += 1
        return self._runner.extend(blocks, keep=max(map(len, blocks)))

    @property
    def is_static(self) -> bool:
        return isinstance(self._runner, StaticRunner)

    def score_on_device(self, ids: Tensor, counts: Sequence[int]) -> Tensor:
        """`score` as [rows, width, vocab], with no wait. It needs a static target that `allows_ragged_rows`."""
        assert self._runner is not None
        self._runner.prepare(ids.shape[1])
        self.passes += 1
        for read, count in zip(self.read, counts, strict=True):
            read += [-1] * count  # only a break would need the tokens themselves
        return self._runner.read(ids, counts)

    def keep(self, paths: Mapping[int, Sequence[int]]) -> None:
        """After a pass over trees, make a chain of the places in each row's block that its output went through."""
        if self._trees is None:
            return
        cache = self._runner and self._runner.cache
        assert isinstance(cache, ColumnCache)
        moves = []
        for row, path in paths.items():
            start = self._prompt + len(self.read[row])
            moves += [(row, start + place, start + depth) for depth, place in enumerate(path) if place != depth]
            self.read[row] += [self._trees[row][place] for place in path]
        cache.move(moves)
        self._trees = None

    def rewind(self, lengths: Sequence[int], floor: int) -> None:
        """Forget what each row has read past its length. No later rewind goes below `floor`."""
        self.floor = floor
        for read, length in zip(self.read, lengths, strict=True):
            del read[length:]
        if self._runner is not None:
            self._runner.cache.cut([self._prompt + len(read) for read in self.read], self._prompt + floor)

    def fork(self, model: Any) -> Runner:
        if self._runner is None:
            raise UnsupportedError("The target's cache cannot be shared at this step.")
        return self._runners.fork(self._runner, model)

    def close(self, length: int) -> None:
        """Leave the caller's cache as plain decoding would, after `length` tokens. An interrupt gets here too."""
        if self._runner is not None and self._returned:
            self._hand_back(min(length, min(self._runner.cache.lengths) - self._prompt))
        self._runner = None

    def _score_trees(self, blocks: Sequence[Sequence[int]], parents: Sequence[Sequence[int]]) -> Sequence[Tensor]:
        """Until `keep`, no row counts as having read any of its block."""
        assert self._runner is not None
        lengths = self._runner.cache.lengths
        self.passes += 1
        logits = self._runner.extend_trees(blocks, parents)
        self._runner.cache.lengths, self._trees = lengths, blocks
        return logits

    def _hand_back(self, length: int) -> None:
        assert self._runner is not None
        runner, self._runner = self._runner, None
        runner.cache.hand_back(self._prompt + length)

    def _routed(self) -> AbstractContextManager[Any]:
        """A model that failed the probe may magnify any change of rounding, so it keeps its own kernels."""
        return routed(self._model, "off" if self.verdict.blocks else self._runners.engine.kernels)()

    def _separate_prompts(self, ids: Tensor) -> AbstractContextManager[Any]:
        """Plain LLM.int8 couples the rows of a batch. Here each gets what it would get alone."""
        if len(ids) == 1 or self._model.config.is_encoder_decoder or not has_llm_int8(self._model):
            return nullcontext()
        mask = self._inputs.get("attention_mask")
        return SeparateOutliers((torch.ones_like(ids) if mask is None else mask)[:, int(self.cache.get_seq_length()) :])

    def _plain_step(self) -> Tensor:
        """One step exactly as plain decoding makes it, in which a model may start a new cache."""
        ids = torch.cat([self._ids, self._ids.new_tensor(self.read)], dim=1)
        inputs = compat.continued(self._model, self._inputs, len(self.read[0]))
        prepared = self._model.prepare_inputs_for_generation(ids, next_sequence_length=1, **inputs)
        with self._routed():
            logits = self._adopt(self._model(**prepared, return_dict=True))
        self._borrow()
        return logits

    def _adopt(self, outputs: Any) -> Tensor:
        """Note one of plain decoding's own passes."""
        self.passes += 1
        self._inputs[compat.CACHE_KEY] = outputs.get(compat.CACHE_KEY, self.cache)
        return outputs.logits[:, -1:].clone()  # a view would hold the logits of the whole prompt

    def _borrow(self) -> None:
        if self.verdict.blocks:
            return
        working = caches.borrow(
            self._model, self.cache, len(self.read), self._prompt + len(self.read[0]), self._returned
        )
        if working is None:
            name = type(self._model).__name__
            warnings.warn(f"{name} does not cache one position for each token here. Decoding plainly.", stacklevel=1)
        else:
            arguments = (self._model, working, self._inputs, self._positions)
            self._runner = self._runners.make("target", *arguments, not_static=self.verdict.static_shapes)
