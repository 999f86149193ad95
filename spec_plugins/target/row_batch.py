"""The running rows of an eager target: a runner, or plain decoding's own steps where the model allows no other."""

import sys
import warnings
from collections.abc import Collection, Mapping, Sequence

import torch

from spec_plugins.errors import UnsupportedError
from spec_plugins.hf import caches, compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.routing import routed
from spec_plugins.kv_cache import RowCache
from spec_plugins.plan import ExecutionPlan, Feature
from spec_plugins.runner.factory import RunnerFactory
from spec_plugins.runner.interface import ForwardBatch, ForwardOutput, RowRunner
from spec_plugins.runner.prefill import Prefill
from spec_plugins.runner.state import DecoderState
from spec_plugins.utils.transfers import Token


class RowBatch:
    """Lengths here count a slot's new tokens, without its prompt."""

    def __init__(
        self,
        slots: Sequence[int],
        prefill: Prefill,
        plan: ExecutionPlan,
        factory: RunnerFactory,
        returns_cache: bool,
    ) -> None:
        self._traits = prefill.positions.traits
        self._ids = prefill.ids
        self._model_kwargs = prefill.model_kwargs
        self._positions = prefill.positions
        self._boundaries = prefill.boundaries
        self._plan = plan
        self._factory = factory
        self.returns_cache = returns_cache
        self._prompt_lens = dict.fromkeys(slots, prefill.length)
        self.new_tokens: dict[int, list[Token]] = {slot: [] for slot in slots}  # a plain step needs them all
        self._trees: ForwardBatch | None = None  # the last pass, until its paths are committed
        self._runner = self._take_over_cache()  # None while the cache is plain decoding's own

    @property
    def max_query_len(self) -> int:
        """The most tokens of one slot that the next pass may read."""
        return 1 if self._runner is None else self._boundaries.max_query_len(self._runner.state.cache.max_length)

    @property
    def batch_size(self) -> int:
        """The rows of a pass, idle ones included."""
        return len(self._prompt_lens)

    @property
    def cache(self) -> RowCache | None:
        return None if self._runner is None else self._runner.cache

    def allocate(self, slots: Sequence[int], prefill: Prefill) -> None:
        """Add prefilled rows to the batch."""
        added = DecoderState.from_hf_cache(prefill.model_kwargs, prefill.positions, slots, prefill.length, False)
        self._state().allocate(added)
        self._prompt_lens |= dict.fromkeys(slots, prefill.length)
        self.new_tokens |= {slot: [] for slot in slots}

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        if batch.parents:
            assert self._runner is not None
            lengths = self._state().cache.lengths
            output = self._runner.forward(batch)
            self._state().cache.truncate(lengths)  # so that an interrupt leaves no branch in the caller's cache
            self._trees = batch
            return output
        if self._runner is not None and self._state().cache.max_length == self._boundaries.second_prefill_at:
            self._release_cache(write_back=self._boundaries.second_prefill_at)
        for slot, tokens in batch.tokens.items():
            self.new_tokens[slot] += tokens
        return self._plain_step(batch) if self._runner is None else self._runner.forward(batch)

    def commit_accepted_path(self, paths: Mapping[int, Sequence[int]]) -> None:
        """After a pass over trees, cache these indices of each slot's block. After chains, there is nothing to do."""
        if self._trees is not None:
            self._state().cache.commit_path(paths)
            for slot, path in paths.items():
                self.new_tokens[slot] += [self._trees.tokens[slot][index] for index in path]
            self._trees = None

    def truncate(self, lengths: Mapping[int, int], num_committed: int = sys.maxsize) -> None:
        """Drop what each slot has read past its length. No later truncation goes below `num_committed`."""
        for slot, length in lengths.items():
            del self.new_tokens[slot][length:]
        if self._runner is not None:
            prompts = self._prompt_lens
            committed = min(prompts[slot] + min(length, num_committed) for slot, length in lengths.items())
            self._state().cache.truncate({slot: prompts[slot] + length for slot, length in lengths.items()}, committed)

    def free(self, slots: Collection[int]) -> None:
        self._state().free(slots)
        for slot in slots:
            del self._prompt_lens[slot], self.new_tokens[slot]

    def fork(self, traits: ModelTraits) -> RowRunner:
        """Return a runner for a copy of the target, on the target's cache."""
        if self._runner is None:
            raise UnsupportedError("The target's cache cannot be shared at this step.")
        return self._factory.for_fork(self._runner.fork(traits), traits)

    def close(self, length: int) -> None:
        """Leave a cache that the caller gets as plain decoding would, with `length` new tokens."""
        if self._runner is not None:
            valid = min(max(self._prompt_lens.values()) + length, *self._state().cache.lengths.values())
            self._release_cache(write_back=valid if self.returns_cache else None)

    def _state(self) -> DecoderState:
        assert self._runner is not None
        return self._runner.state

    def _take_over_cache(self) -> RowRunner | None:
        if not self._plan.allows(Feature.DRAFTS):
            return None
        slots = list(self._prompt_lens)
        length = self._prompt_lens[slots[0]] + len(self.new_tokens[slots[0]])
        if not caches.holds_exactly(self._model_kwargs[compat.CACHE_KEY], length):
            message = f"{self._traits.name} does not cache one position for each token here. Decoding plainly."
            warnings.warn(message, stacklevel=1)
            return None
        state = DecoderState.from_hf_cache(self._model_kwargs, self._positions, slots, length, self.returns_cache)
        return self._factory.for_target(self._traits, state, self._plan)

    def _release_cache(self, write_back: int | None) -> None:
        assert self._runner is not None
        runner = self._runner
        self._runner = None
        try:
            if write_back is not None:
                runner.state.cache.write_back(write_back)
        finally:
            runner.close()

    def _plain_step(self, batch: ForwardBatch) -> ForwardOutput:
        """Make one step exactly as plain decoding does, in which a model may start a new cache."""
        model = self._traits.model
        new_tokens = list(self.new_tokens.values())
        ids = torch.cat([self._ids, self._ids.new_tensor(new_tokens)], dim=1)
        model_kwargs = compat.continued(model, self._model_kwargs, len(new_tokens[0]))
        model_kwargs |= self._traits.hidden_state_kwargs if batch.layers else {}
        inputs = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **model_kwargs)
        # A model that failed the probe may magnify any change of rounding, so it stays on PyTorch's kernels.
        with routed(self._traits, self._factory.engine.kernels if self._plan.allows(Feature.DRAFTS) else "off")():
            outputs = model(**inputs, return_dict=True)
        self._model_kwargs[compat.CACHE_KEY] = outputs.get(compat.CACHE_KEY, self._model_kwargs[compat.CACHE_KEY])
        self._runner = self._take_over_cache()
        states = [compat.decoder_hidden_states(model, outputs)[layer] for layer in batch.layers]
        return ForwardOutput.from_padded(batch, list(self.new_tokens), outputs.logits[:, -1:].clone(), states)
