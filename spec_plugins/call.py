"""What a drafter may use of the call that it serves."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from spec_plugins import costs
from spec_plugins.config import Kernels
from spec_plugins.errors import PluginError
from spec_plugins.runner import Runner, TargetRunner, draft_runner
from spec_plugins.store import Store

T = TypeVar("T")


class Call:
    """Handed to `Drafter.start`. `target` is the user's model: read it, and never change it."""

    def __init__(self, target: Any, kernels: Kernels, store: Store) -> None:
        self.target = target
        self._kernels, self._store = kernels, store
        self._runner: TargetRunner | None = None  # set when decoding begins

    def cached(self, key: Any, build: Callable[[], T], version: Any = None) -> T:
        """`build()`, run once for this target and `key`, and again when `version` changes. `disable` frees it."""
        return self._store.get(key, build, version)

    def runner(self, model: Any) -> Runner:
        """A runner for a draft model, with an empty cache of its own."""
        return draft_runner(model, self._kernels)

    def fork(self, model: Any) -> Runner:
        """A runner for a copy of the target that has read all but the last token, with no pass or copy made.

        Ask for it inside `propose`. It is void when `propose` returns.
        """
        if self._runner is None:
            raise PluginError("A drafter may call fork only inside propose.")
        return self._runner.fork(model)

    def cost(self, model: Any) -> float:
        """One step of `model` as a share of one target step, estimated from their sizes."""
        return costs.step_cost(model) / self._target_cost

    @cached_property
    def _target_cost(self) -> float:
        return costs.step_cost(self.target)
