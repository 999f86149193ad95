"""On a model's first use, try what speculation relies on. No list of families can cover code from the hub.

A block must get the logits of single steps, in the right shape, and a rollback must leave no trace of refused tokens.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import astuple
from functools import partial
from typing import Any

import torch

from spec_plugins import compat, coupling, traits
from spec_plugins.config import Engine
from spec_plugins.errors import describe
from spec_plugins.generators import OwnGenerators
from spec_plugins.kernels.routing import routed
from spec_plugins.probe import code, hooks, samples
from spec_plugins.probe.checks import STEPS, WIDE, Trial
from spec_plugins.probe.samples import Sample
from spec_plugins.probe.stand_in import can_be_shallow, stand_in
from spec_plugins.running import caches
from spec_plugins.running.runner import BlockError
from spec_plugins.running.target import Verdict

_LONG = 1024  # the long sample has this many, times a power of 4, so that most calls share its verdict
_ROUGH_TRIES = 3  # in 16 bits, rounding alone may send a token to another expert
_MAX_KEPT = 256

Maker = Callable[[Any, int], Sample]  # from a stand-in and a seed


class _Untried(Exception):
    """Plain decoding itself fails on the sample."""


class Probe:
    """For one call. What it has `kept` outlives it, and holds while the model's code and settings stay the same.

    It runs after the call's own pass over the prompt, which shows which hooks steer and which attributes are state.
    """

    def __init__(
        self, model: Any, engine: Engine, call: Sample, new_tokens: int, with_hooks: bool, kept: dict[Any, Any]
    ) -> None:
        self.seen_passes = 0  # those that a hook which only watches has seen
        self._model, self._engine, self._kept = model, engine, kept
        self._length, self._call = call.end() + new_tokens, call.snapshot(model)
        self._hooks = hooks.identities(model) if with_hooks else {}
        self._steering: dict[int, bool] = {}
        self._is_custom, self._has_run = code.is_custom(model, model), False
        # Unknown code may keep state in its attributes, and may depend on the size of a pass, as a capacity does.
        self._facts_before = code.facts(model) if self._is_custom else None
        self._rows = len(call.ids) if self._is_custom else min(2, len(call.ids))

    def before_the_prompt(self) -> Verdict:
        """Return what is known without a pass."""
        if self._length > (limit := traits.attends_densely_up_to(self._model)):
            cause = f"past keep_window_size={limit} it picks its keys by the shape of a pass"
        elif layer := coupling.rounding_layer(self._model):
            cause = f"{layer} rounds its activations, so a block's own rounding would move the logits"
        else:
            cause = None
        self._known = Verdict(blocks=cause)
        return self._known

    @contextmanager
    def watching_hooks(self) -> Iterator[None]:
        """Around the pass over the prompt."""
        with hooks.steering_hooks(self._model) if self._hooks else nullcontext(self._steering) as self._steering:
            yield

    def verdict(self) -> Verdict:
        """Return what the model cannot take in this call."""
        try:
            return self._known if self._known.blocks else self._verdict()
        finally:
            del self._call  # which may hold a copy of the caller's cache

    @contextmanager
    def noting_faults(self) -> Iterator[None]:
        """Around the rounds. A fault that shows only there makes later calls decode plainly."""
        try:
            yield
        except BlockError as error:
            self._keep((self._key, "short"), Verdict(blocks=str(error).rstrip(".")))
            raise

    def _verdict(self) -> Verdict:
        self._steering |= self._steering_in_steps()
        facts = code.facts(self._model)
        fingerprint = hash(frozenset(facts if self._facts_before is None else facts & self._facts_before))
        given = frozenset(name for name, value in self._call.inputs.items() if value is not None)
        shapes = self._engine.trees, self._engine.is_static, (self._rows - 1).bit_length(), given
        steering = frozenset((self._hooks.get(key), changed) for key, changed in self._steering.items())
        self._key = fingerprint, shapes, steering
        verdict = self._once("short", self._try_short)
        if not (verdict.blocks or caches.is_recurrent(self._model)):
            length = _LONG
            while length < self._length:
                length *= 4
            long = self._once(length, partial(self._try_long, length))
            if _either(verdict, long) != verdict:  # the fault may lie past the end of this call
                long = self._once(self._length, partial(self._try_long, self._length))
            verdict = _either(verdict, long)
        if self._has_run and (self._is_custom or self._steering):  # a closure may hold state of the last prompt
            self._prefill(stand_in(self._model, self._steering.keys(), shallow=False), self._call)
        return verdict

    def _steering_in_steps(self) -> dict[int, bool]:
        """Show one token to the quiet hooks on the model's parts, once: many steer only where a pass has no more."""
        quiet = {key: name for key, name in self._hooks.items() if name[0] and key not in self._steering}
        if not quiet:
            return {}
        if (found := self._kept.get(names := frozenset(quiet.values()))) is None:
            model = stand_in(self._model, quiet.keys(), shallow=False)
            with hooks.steering_hooks(model) as steering, suppress(Exception):  # a hook may insist on the call's inputs
                self.seen_passes += 1
                self._prefill(model, samples.short(model, 0, self._call, len(self._call.ids), length=1))
            self._keep(names, found := {quiet[key]: changed for key, changed in steering.items()})
        return {key: found[name] for key, name in quiet.items() if name in found}

    def _keep(self, key: Hashable, value: Any) -> None:
        if len(self._kept) >= _MAX_KEPT:
            self._kept.clear()
        self._kept[key] = value

    def _prefill(self, model: Any, sample: Sample) -> None:
        with OwnGenerators(), self._routed():
            compat.prefill(model, sample.ids, sample.generation_config, sample.own_inputs())

    def _routed(self) -> AbstractContextManager[Any]:
        """Code that runs whole takes the call's kernels, on which a block costs little more than a step."""
        return routed(self._model, self._engine.kernels if self._is_custom or self._steering else "off")()

    def _once(self, name: Hashable, attempt: Callable[[], Verdict]) -> Verdict:
        if (verdict := self._kept.get((self._key, name))) is None:
            try:
                with OwnGenerators():
                    verdict = attempt()
            except _Untried as error:  # not kept: the fault may be in this call's inputs
                return Verdict(blocks=f"it could not be probed ({error})")
            self._keep((self._key, name), verdict)
        return verdict

    def _try_short(self) -> Verdict:
        try:
            return self._try(partial(samples.short, call=self._call, rows=self._rows), _max_length(self._model))
        except _Untried:  # the model needs more of the call than its tokens
            return self._try(lambda model, seed: self._call, self._length - 1)

    def _try_long(self, length: int) -> Verdict:
        """Some models attend in another way from a certain length on. A made-up cache gets there at once."""
        max_length = _max_length(self._model)
        # The block ends where the call's last one would, which leaves out the last token.
        cached = min(length - 1 - STEPS, max_length - 2 * STEPS) - samples.PROMPT_LENGTH
        if cached + STEPS <= WIDE:  # the short sample has got as far
            return Verdict()
        try:
            return self._try(partial(samples.long, call=self._call, rows=min(2, self._rows), length=cached), max_length)
        except _Untried:
            return Verdict() if length <= self._length else self._try_long(self._length)

    def _try(self, make: Maker, max_length: int) -> Verdict:
        """A few layers are enough for a model to pass. To fail, it must do so whole."""
        if not self._steering and can_be_shallow(self._model):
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
        model, self._has_run = stand_in(self._model, self._steering.keys(), shallow), True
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


def _max_length(model: Any) -> int:
    """Return how far one set of frequencies and a dense, known mask reach. Other rules apply from there on."""
    window = None if traits.masks_its_window(model) else caches.shortest_window(model)
    return min(filter(None, (traits.draft_context(model), traits.attends_densely_up_to(model), window)))
