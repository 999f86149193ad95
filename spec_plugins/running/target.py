"""The target, on the inputs and the cache that `generate` prepared."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from spec_plugins import compat, traits
from spec_plugins.config import Kernels
from spec_plugins.errors import UnsupportedError
from spec_plugins.kernels.routing import routed
from spec_plugins.running import caches
from spec_plugins.running.positions import Positions
from spec_plugins.running.runner import Runner


class Target:
    """Lengths here count the new tokens that a row has read, without the prompt."""

    def __init__(self, model: Any, kernels: Kernels, inputs: dict[str, Any], cache_is_returned: bool) -> None:
        self.passes = 0
        self._model, self._kernels, self._inputs, self._returned = model, kernels, inputs, cache_is_returned
        self._runner: Runner | None = None  # None while the cache is plain decoding's own
        self._read = 0  # by every row, while there is no runner

    @property
    def cache(self) -> Any:
        """What `generate` returns, after `close`."""
        return self._inputs[compat.CACHE_KEY]

    def read_prompt(self, ids: Tensor, config: Any) -> Tensor:
        """Plain decoding's own pass over the prompt. Returns the logits after it, [batch, 1, vocab]."""
        with routed(self._model, self._kernels)():
            outputs = compat.prefill(self._model, ids, config, self._inputs)
        self._rows, self._prompt = len(ids), int(self.cache.get_seq_length())
        self._positions = Positions(self._model, self._inputs, self._prompt, counted=len(ids) > 1)
        self._breaks = traits.breaks(self._model, self._positions.lead)
        return self._adopt(outputs)

    def allows_ragged_rows(self, new_tokens: int) -> bool:
        """Whether rows may be of different lengths, in a call of up to `new_tokens`. At a break, they must not."""
        return (
            self._runner is not None
            and self._runner.cache.is_ragged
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

    def score(self, blocks: Sequence[Sequence[int]], ids: Tensor) -> Sequence[Tensor]:
        """For each row, the logits after each token of its block. `ids` is the output so far."""
        if self._runner is not None and max(self._runner.cache.lengths) == self._breaks.rebuild < ids.shape[1]:
            self._hand_back(self._breaks.rebuild - self._prompt)
        if self._runner is None:
            return list(self._plain_step(ids))
        self.passes += 1
        return self._runner.extend(blocks, keep=max(map(len, blocks)))

    def rewind(self, lengths: Sequence[int], floor: int) -> None:
        """Forget what each row has read past its length. No later rewind goes below `floor`."""
        if self._runner is not None:
            cache = self._runner.cache
            kept = [min(held, self._prompt + length) for held, length in zip(cache.lengths, lengths, strict=True)]
            cache.cut(kept, self._prompt + floor)

    def fork(self, model: Any) -> Runner:
        if self._runner is None:
            raise UnsupportedError("The target's cache cannot be shared at this step.")
        return self._runner.fork(model)

    def close(self, length: int) -> None:
        """Leave the caller's cache as plain decoding would, after `length` tokens. An interrupt gets here too."""
        if self._runner is not None and self._returned:
            self._hand_back(min(length, min(self._runner.cache.lengths) - self._prompt))
        self._runner = None

    def _hand_back(self, length: int) -> None:
        assert self._runner is not None
        runner, self._runner, self._read = self._runner, None, length
        runner.cache.hand_back(self._prompt + length)

    def _plain_step(self, ids: Tensor) -> Tensor:
        """One step exactly as plain decoding makes it, in which a model may start a new cache."""
        self._read += 1
        inputs = compat.continued(self._model, self._inputs, self._read)
        prepared = self._model.prepare_inputs_for_generation(ids, next_sequence_length=1, **inputs)
        with routed(self._model, self._kernels)():
            return self._adopt(self._model(**prepared, return_dict=True))

    def _adopt(self, outputs: Any) -> Tensor:
        """Take over the cache after one of plain decoding's own passes."""
        self.passes += 1
        self._inputs[compat.CACHE_KEY] = outputs.get(compat.CACHE_KEY, self.cache)
        working = caches.borrow(self.cache, self._rows, self._prompt + self._read, self._returned)
        if working is None:
            name = type(self._model).__name__
            warnings.warn(f"{name} does not cache one position for each token here. Decoding plainly.", stacklevel=1)
        else:
            self._runner = Runner(self._model, self._kernels, working, self._inputs, self._positions)
        return outputs.logits[:, -1:]
