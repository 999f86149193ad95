"""What a drafter may use of the call that it serves."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from spec_plugins import compat, costs, traits, versions
from spec_plugins.errors import PluginError, UnsupportedError
from spec_plugins.running import caches
from spec_plugins.running.draft import DraftRunner, ForkedRunner, Source
from spec_plugins.running.static import Runners
from spec_plugins.running.target import Target
from spec_plugins.store import Store

T = TypeVar("T")


class Call:
    """Handed to `Drafter.start`. `target` is the user's model: read it, and never change it."""

    def __init__(self, target: Any, tokenizer: Any, runners: Runners, store: Store, has_source: bool) -> None:
        self.target = target
        self.device = traits.input_device(target)  # where it runs, even if its weights are offloaded
        self.tokenizer = tokenizer  # the one that `generate` was given, or None
        self._runners, self._store, self._has_source = runners, store, has_source
        self._begun: tuple[Target, Sequence[list[int]], Source] | None = None

    def cached(self, key: Any, build: Callable[[], T], version: Any = None) -> T:
        """`build()`, run once for this target and `key`, and again when `version` changes. `disable` frees it."""
        return self._store.get(key, build, version)

    def version(self, model: Any) -> Any:
        """For `cached`: a value that changes with the weights and the peft adapters of `model`."""
        return versions.contents(model)

    def runner(self, model: Any) -> DraftRunner:
        """A runner for a draft model, with an empty cache of its own."""
        if compat.is_sharded(model):
            raise UnsupportedError("A draft model cannot be sharded over processes: rank 0 alone runs it.")
        if cause := caches.obstacle(model) or self._encoder_obstacle(model):
            raise UnsupportedError(f"A draft model cannot be run with {cause}.")
        return DraftRunner(model, self._runners, lambda: self._decoding()[2])

    def fork(self, model: Any) -> DraftRunner:
        """A runner for a copy of the target that has read all but the last token, with no pass or copy made.

        Ask for it inside `propose`. It is void when `propose` returns.
        """
        target, texts, _ = self._decoding()
        return ForkedRunner(model, target.fork(model), texts)

    def cost(self, model: Any) -> float:
        """One step of `model` as a share of one target step, estimated from their sizes."""
        return costs.step_cost(model) / self._target_cost

    @cached_property
    def _target_cost(self) -> float:
        return costs.step_cost(self.target)

    def _decoding(self) -> tuple[Target, Sequence[list[int]], Source]:
        if self._begun is None:
            raise PluginError("A drafter may fork or run a model only inside propose.")
        return self._begun

    def _encoder_obstacle(self, model: Any) -> str | None:
        if not model.config.is_encoder_decoder:
            return None
        name, target = type(model).__name__, self.target
        bins = {getattr(each.config, "num_mel_bins", None) for each in (model, target)}
        if not target.config.is_encoder_decoder or model.main_input_name != target.main_input_name or len(bins) > 1:
            return f"{name}, whose encoder cannot read the target's input"
        return None if self._has_source else f"{name} in a call that gives its encoder no {model.main_input_name}"
