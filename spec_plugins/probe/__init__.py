"""On a model's first use, try what speculation relies on. No list of families can cover code from the hub.

A block must get the logits of single steps, in the right shape, and a rollback must leave no trace of refused tokens.
"""

from collections.abc import Callable, Hashable
from dataclasses import astuple
from functools import partial
from typing import Any

import torch

from spec_plugins import compat, coupling, traits
from spec_plugins.config import Engine
from spec_plugins.generators import OwnGenerators
from spec_plugins.probe import samples
from spec_plugins.probe.checks import WIDE, Trial, describe
from spec_plugins.probe.samples import Sample
from spec_plugins.probe.stand_in import can_be_shallow, signature, stand_in
from spec_plugins.running import caches
from spec_plugins.running.target import Verdict

_SHORT = samples.PROMPT_LENGTH + WIDE  # positions that the short sample covers
_LONG = 1024  # the long sample has this many, times a power of 4, so that most calls share its verdict
_ROUGH_TRIES = 3  # in 16 bits, rounding alone may send a token to another expert
_MAX_VERDICTS = 256

Maker = Callable[[Any, int], Sample]  # from a stand-in and a seed


class _Untried(Exception):
    """Plain decoding itself fails on the sample."""


class Probe:
    """For one call. The `verdicts` outlive it, and hold while the model's code, dtypes and switches stay the same."""

    def __init__(self, model: Any, engine: Engine, call: Sample, new_tokens: int, verdicts: dict[Any, Verdict]) -> None:
        self._model, self._engine, self._call, self._verdicts = model, engine, call, verdicts
        self._length = call.end() + new_tokens
        self._hooks: frozenset[int] = frozenset()
        given = frozenset(name for name, value in call.inputs.items() if value is not None)
        self._key = _fingerprint(model), engine.trees, engine.is_static, len(call.ids) > 1, given

    def verdict(self, live_hooks: frozenset[int] = frozenset()) -> Verdict:
        """Return what the model cannot take in this call, with those of the user's hooks that steer it."""
        self._hooks = live_hooks
        if self._length > (limit := traits.attends_densely_up_to(self._model)):
            return Verdict(blocks=f"past keep_window_size={limit} it picks its keys by the shape of a pass")
        verdict = self._kept("short", self._try_short)
        if verdict.blocks or caches.is_recurrent(self._model):
            return verdict
        length = _LONG
        while length < self._length:
            length *= 4
        long = self._kept(length, partial(self._try_long, length))
        if _either(verdict, long) != verdict:  # the fault may lie past the end of this call
            long = self._kept(self._length, partial(self._try_long, self._length))
        return _either(verdict, long)

    def reject(self, cause: str) -> None:
        """Note a fault that showed only in the call itself."""
        self._verdicts[self._key, self._hooks, "short"] = Verdict(blocks=cause)

    def _kept(self, name: Hashable, attempt: Callable[[], Verdict]) -> Verdict:
        key = self._key, self._hooks, name
        if (verdict := self._verdicts.get(key)) is None:
            try:
                with OwnGenerators():
                    verdict = attempt()
            except _Untried as error:  # not kept: the fault may be in this call's inputs
                return Verdict(blocks=f"it could not be probed ({error})")
            if len(self._verdicts) >= _MAX_VERDICTS:
                self._verdicts.clear()
            self._verdicts[key] = verdict
        return verdict

    def _try_short(self) -> Verdict:
        if layer := coupling.rounding_layer(self._model):
            return Verdict(blocks=f"{layer} rounds its activations, so a block's own rounding would move the logits")
        try:
            return self._try(lambda model, seed: samples.short(model, self._call, seed), _max_length(self._model))
        except _Untried:  # the model needs more of the call than its tokens
            return self._try(lambda model, seed: self._call, self._length - 1)

    def _try_long(self, length: int) -> Verdict:
        """Some models attend in another way from a certain length on. A made-up cache gets there at once."""
        length = min(length, _max_length(self._model))
        if length < _SHORT + 2 * samples.PROMPT_LENGTH:
            return Verdict()
        try:
            return self._try(lambda model, seed: samples.long(model, self._call, seed, length - _SHORT), length)
        except _Untried:
            return Verdict() if length <= self._length else self._try_long(self._length)

    def _try(self, make: Maker, max_length: int) -> Verdict:
        """A few layers are enough for a model to pass. To fail, it must do so whole."""
        if not self._hooks and can_be_shallow(self._model):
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
        model = stand_in(self._model, self._hooks, shallow)
        try:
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


def _fingerprint(model: Any) -> int:
    settings = [item for item in vars(traits.text_config(model)).items() if not hasattr(item[1], "to_dict")]
    device = traits.input_device(model)
    precision = device, compat.is_autocast(device), compat.rounds_float32_products(device)
    return hash((tuple(map(signature, model.modules())), repr(settings), precision))
