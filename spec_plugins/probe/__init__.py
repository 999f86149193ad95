"""On a model's first use, try what speculation relies on. No list of families can cover code from the hub.

A block must get the logits of single steps, in the right shape, and a rollback must leave no trace of rejected tokens.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import astuple, replace
from functools import cached_property, partial
from typing import Any

import torch

from spec_plugins.errors import ForwardError, describe
from spec_plugins.hf import code, compat, hooks
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.routing import routed
from spec_plugins.models.decoder import Decoder
from spec_plugins.plan import Verdict
from spec_plugins.probe import description, samples
from spec_plugins.probe.checks import STEPS, WIDE, Trial
from spec_plugins.probe.samples import Sample
from spec_plugins.probe.stand_in import can_be_shallow, stand_in
from spec_plugins.quantization import coupling
from spec_plugins.runner.factory import RunnerFactory
from spec_plugins.runner.prefill import ModelInputs, Prefill, prefill
from spec_plugins.runner.ranks import Ranks
from spec_plugins.sampling.processors import is_stateless
from spec_plugins.stats import Speculation, timed
from spec_plugins.target import cache_adapter
from spec_plugins.utils.generators import OwnGenerators

_LONG = 1024  # the long sample has this many, times a power of 4, so that most calls share its verdict
_ROUGH_TRIES = 3  # in 16 bits, rounding alone may send a token to another expert
_MAX_CACHED = 256

Maker = Callable[[Any, int], Sample]  # from a stand-in and a seed


class _Untried(Exception):
    """Plain decoding itself fails on the sample."""


class Probe:
    """The trial of one call's model. Its verdicts in `cache` last while the code and settings stay the same.

    A model that suits the native runner gets only the check in `description`. For code from the hub,
    run `prefill` before reading `verdict`: that pass shows which attributes are state.
    """

    def __init__(
        self,
        traits: ModelTraits,
        factory: RunnerFactory,
        inputs: ModelInputs,
        max_new_tokens: int,
        reads_cache: bool,
        stats: Speculation,
        cache: dict[Any, Any],
    ) -> None:
        """`reads_cache` says that a processor, a criterion or a streamer holds the cache that the caller gave."""
        self._traits = traits
        self._factory = factory
        self._engine = factory.engine
        self._inputs = inputs
        self._stats = stats
        self._cache = cache
        self._key: Hashable = None  # of this call's verdicts; None if a known fault made probing needless
        self._has_run = False
        with timed(stats, "setup"):
            self._length = samples.prompt_end(inputs) + max_new_tokens
            self._is_custom = code.is_custom(traits.modules, traits.model)
            # Unknown code may keep state in its attributes, and may depend on the size of a pass, as a capacity does.
            self._facts_before = code.facts(traits) if self._is_custom else None
            self._rows = len(inputs.ids) if self._is_custom else min(2, len(inputs.ids))
            self._fault = self._known_fault(reads_cache)
            self._plan = factory.plan(traits, inputs.model_kwargs)
            decoder = None if self._fault else factory.decoder(traits, self._plan)
            self._mismatch = self._native_mismatch(decoder) if decoder else None
            self.decoder = None if self._mismatch else decoder  # the model's native program, if it has passed
            self._call = None if self.decoder or self._fault else samples.snapshot(traits.model, inputs)

    def leave_native_runner(self, reason: str) -> None:
        """The call's inputs rule the native runner out after all, so the model's own code gets its trial."""
        if self.decoder:
            self.decoder = None
            self._mismatch = reason
            self._call = samples.snapshot(self._traits.model, self._inputs)
            vars(self).pop("verdict", None)

    @cached_property
    def verdict(self) -> Verdict:
        if self._call is None:
            return Verdict(blocks=self._fault)
        with timed(self._stats, "setup"):
            return replace(self._verdict(self._call), native=self._mismatch)

    def prefill(self, with_hidden_states: bool) -> Prefill:
        """Run transformers' own pass over the call's prompts."""
        with timed(self._stats, "prompt"), self.prefill_context():
            return prefill(
                self._traits, "off" if self._fault else self._engine.kernels, self._inputs, with_hidden_states
            )

    def prefill_context(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._fault else self._factory.prefill_context(self._traits, self._plan)

    @contextmanager
    def noting_faults(self) -> Iterator[None]:
        """Wrap the rounds. A fault that shows only there makes later calls decode plainly."""
        try:
            yield
        except ForwardError as error:
            self._store((self._key, "short"), Verdict(blocks=str(error).rstrip(".")))
            raise

    def _known_fault(self, reads_cache: bool) -> str | None:
        """No sample can show what a hook will do: it may count passes, or wait for a token at the last position."""
        has_unknown_hook = not all(map(is_stateless, hooks.user_hooks(self._traits.modules)))
        if ranks := Ranks.of(self._traits.model):
            has_unknown_hook, reads_cache = ranks.on_any(has_unknown_hook, reads_cache)
        if has_unknown_hook:
            return "it has a forward hook, which would see draft tokens (spec_plugins.stateless(hook) allows that)"
        if reads_cache:
            return "a processor, a criterion or the streamer holds the given cache, which rounds leave out of date"
        if self._length > (limit := self._traits.max_dense_length):
            return f"past keep_window_size={limit} it picks its keys by the shape of a pass"
        if layer := coupling.rounding_layer(self._traits):
            return f"{layer} rounds its activations, so a block's own rounding would move the logits"
        return None

    def _native_mismatch(self, decoder: Decoder) -> str | None:
        given = self._inputs.model_kwargs.get(compat.CACHE_KEY)
        if reason := cache_adapter.mismatch(decoder, given, len(self._inputs.ids)):
            return reason
        key = "native", hash(frozenset(code.facts(self._traits)))
        if (verdict := self._cache.get(key)) is None:
            self._store(key, verdict := Verdict(native=description.mismatch(self._traits)))
        return verdict.native

    def _verdict(self, call: Sample) -> Verdict:
        facts = code.facts(self._traits)
        fingerprint = hash(frozenset(facts if self._facts_before is None else facts & self._facts_before))
        given = frozenset(name for name, value in call.model_kwargs.items() if value is not None)
        is_static = self._engine.is_static_on(self._traits.input_device)
        shapes = self._engine.trees, is_static, (self._rows - 1).bit_length(), given
        self._key = fingerprint, shapes
        verdict = self._once("short", partial(self._try_short, call))
        if not (verdict.blocks or self._traits.is_recurrent):
            length = _LONG
            while length < self._length:
                length *= 4
            long = self._once(length, partial(self._try_long, call, length))
            if _either(verdict, long) != verdict:  # the fault may lie past the end of this call
                long = self._once(self._length, partial(self._try_long, call, self._length))
            verdict = _either(verdict, long)
        if self._has_run and self._is_custom:  # a closure may hold state of the last prompt
            self._prefill_sample(stand_in(self._traits, shallow=False), call)
        return verdict

    def _store(self, key: Hashable, value: Any) -> None:
        if len(self._cache) >= _MAX_CACHED:
            self._cache.clear()
        self._cache[key] = value

    def _prefill_sample(self, model: Any, sample: Sample) -> None:
        with OwnGenerators(), self._routed():
            compat.prefill(model, sample.ids, sample.generation_config, sample.copy().model_kwargs)

    def _routed(self) -> AbstractContextManager[Any]:
        """Code that runs whole takes the call's kernels, on which a block costs little more than a step."""
        return routed(self._traits, self._engine.kernels if self._is_custom else "off")()

    def _once(self, name: Hashable, attempt: Callable[[], Verdict]) -> Verdict:
        if (verdict := self._cache.get((self._key, name))) is None:
            try:
                with OwnGenerators():
                    verdict = attempt()
            except _Untried as error:  # not cached: the fault may be in this call's inputs
                return Verdict(blocks=f"it could not be probed ({error})")
            self._store((self._key, name), verdict)
        return verdict

    def _try_short(self, call: Sample) -> Verdict:
        try:
            return self._try(partial(samples.short, call=call, rows=self._rows), _max_length(self._traits))
        except _Untried:  # the model needs more of the call than its tokens
            return self._try(lambda model, seed: call, self._length - 1)

    def _try_long(self, call: Sample, length: int) -> Verdict:
        """Some models attend in another way from a certain length on. A made-up cache gets there at once."""
        max_length = _max_length(self._traits)
        # The sample's block ends at `length - 1`, since a call never reads its last token.
        cached = min(length - 1 - STEPS, max_length - 2 * STEPS) - samples.PROMPT_LENGTH
        if cached + STEPS <= WIDE:  # the short sample has got as far
            return Verdict()
        try:
            return self._try(partial(samples.long, call=call, rows=min(2, self._rows), length=cached), max_length)
        except _Untried:
            return Verdict() if length <= self._length else self._try_long(call, self._length)

    def _try(self, make: Maker, max_length: int) -> Verdict:
        """A few layers are enough for a model to pass. To fail, it must do so whole."""
        if can_be_shallow(self._traits):
            try:
                if (verdict := self._trial(make, max_length, 0, shallow=True)[0]) == Verdict():
                    return verdict
            except _Untried:
                pass
        verdict, is_rough = self._trial(make, max_length, 0, shallow=False)
        for seed in range(1, _ROUGH_TRIES if is_rough else 1):
            if verdict != Verdict():
                again = self._trial(make, max_length, 3 * seed, shallow=False)[0]
                verdict = again if verdict.blocks or again == Verdict() else verdict
        return verdict

    def _trial(self, make: Maker, max_length: int, seed: int, shallow: bool) -> tuple[Verdict, bool]:
        model = stand_in(self._traits, shallow)
        self._has_run = True
        try:
            with self._routed():
                trial = Trial(model, self._engine, make(model, seed), max_length, seed)
                return trial.verdict(), trial.is_rough
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise _Untried(describe(error)) from error


def _either(first: Verdict, second: Verdict) -> Verdict:
    return Verdict(*(one or other for one, other in zip(astuple(first), astuple(second), strict=True)))


def _max_length(traits: ModelTraits) -> int:
    """Return how far one set of frequencies and a dense, known mask reach. Other rules apply from there on."""
    window = None if traits.masks_its_window else traits.shortest_window
    return min(filter(None, (traits.first_boundary, traits.max_dense_length, window)))
