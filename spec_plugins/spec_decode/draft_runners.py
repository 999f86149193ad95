"""Make the runners that drafters ask for, and drop a request's rows from all of them when it ends."""

import weakref
from collections.abc import Hashable, Set
from typing import Any

from spec_plugins.errors import PluginError
from spec_plugins.hf import fingerprints
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kv_cache.block_pool import BlockPool
from spec_plugins.kv_cache.row_prefixes import RowPrefixCache
from spec_plugins.request import Request
from spec_plugins.runner.factory import RunnerFactory
from spec_plugins.runner.native import PagedRunner
from spec_plugins.spec_decode.draft_paged import PagedDraftRunner
from spec_plugins.spec_decode.draft_rows import RowDraftRunner
from spec_plugins.spec_decode.draft_runner import ForkedRunner, OwnCacheRunner
from spec_plugins.spec_decode.media import MediaPrompt
from spec_plugins.target import Target


class DraftRunners:
    def __init__(self, factory: RunnerFactory, pool: BlockPool) -> None:
        self.target: Target | None = None  # once the engine is built
        self._factory = factory
        self._pool = pool
        self._runners: weakref.WeakSet[OwnCacheRunner[Any]] = weakref.WeakSet()  # a drafter may let go of one
        self._paged: dict[PagedRunner, weakref.ref[PagedDraftRunner]] = {}  # whose blocks are freed when it does
        self._requests: dict[int, Request] = {}  # the running ones, by slot
        self._encoded: dict[int, Request] = {}  # each slot's latest request, if the target has an encoder
        self._scopes: dict[int, Hashable] = {}  # of each slot's latest request

    def with_own_cache(self, traits: ModelTraits, has_encoder: bool, media: MediaPrompt | None) -> OwnCacheRunner[Any]:
        factory = self._factory
        is_native = not (has_encoder or media) and factory.is_native(traits)
        is_plain = is_native or not (has_encoder or media or traits.is_recurrent)
        model_key = None
        if factory.engine.prefix_cache and is_plain:
            # A stale block would only spoil a draft, so a few values of each weight will do.
            model_key = id(traits.model), hash(repr(fingerprints.contents(traits.model)))
        runner: OwnCacheRunner[Any]
        if is_native:
            paged = factory.paged(traits, "draft", self._pool, model_key)
            runner = PagedDraftRunner(traits, paged, self._scopes)
            self._paged[paged] = weakref.ref(runner)
        else:
            prefixes = model_key and RowPrefixCache(self._pool, model_key, windows={})
            sources = self._encoded if has_encoder else None
            runner = RowDraftRunner(traits, factory, self._scopes, sources, media, prefixes)
        self._runners.add(runner)
        return runner

    def forked(self, traits: ModelTraits) -> ForkedRunner:
        if self.target is None or not self._requests:
            raise PluginError("A drafter may fork the target only inside propose.")
        return ForkedRunner(traits, self.target, self._requests)

    def add(self, request: Request) -> None:
        self._requests[request.slot] = request
        self._scopes[request.slot] = request.scope
        if request.encoder_output is not None:
            self._encoded[request.slot] = request

    def preempt(self, slot: int) -> None:
        """Free the slot's rows. The drafters keep their states, and the runners read the request anew after `add`."""
        self._requests.pop(slot, None)
        for runner in self._runners:
            runner.remember({slot})
            runner.drop({slot})

    def remember(self, slots: Set[int]) -> None:
        for runner in self._runners:
            runner.remember(slots)

    def remove(self, slots: Set[int], free_rows: bool) -> None:
        self._requests = {slot: request for slot, request in self._requests.items() if slot not in slots}
        if not self._requests:  # an interrupt ends here too, and may have left a cache half moved
            self.free_kv_caches()
        elif free_rows:
            for runner in self._runners:
                runner.free(slots)
        self._free_abandoned()

    def free_kv_caches(self) -> None:
        """The runners stay usable, and read their rows anew."""
        for runner in self._runners:
            runner.close()
        self._free_abandoned()

    def _free_abandoned(self) -> None:
        for paged in [paged for paged, runner in self._paged.items() if runner() is None]:
            del self._paged[paged]
            paged.close()
