"""The `Call` that drafters are started with."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakSet

import torch

from spec_plugins.api.drafter import BatchSampler, Call, DraftRequest, DraftRunner, HeadRunner, Workspace
from spec_plugins.errors import UnsupportedError
from spec_plugins.hf import compat, fingerprints
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kv_cache.block_pool import BlockPool
from spec_plugins.runner.factory import RunnerFactory
from spec_plugins.runner.static.drafter_workspace import DrafterWorkspace
from spec_plugins.spec_decode.batch_sampler import batch_sampler
from spec_plugins.spec_decode.draft_runners import DraftRunners
from spec_plugins.spec_decode.media import MediaPrompt
from spec_plugins.utils.memory import total_memory
from spec_plugins.utils.store import Store

T = TypeVar("T")


@dataclass(frozen=True)
class CallShape:
    """What is known of the requests before any is prefilled."""

    batch_size: int
    prompt_length: int = 1
    max_new_tokens: int = sys.maxsize
    tokenizer: Any = None
    has_encoder_input: bool = True  # False if an encoder-decoder is given only its encoder's outputs
    media: MediaPrompt | None = None
    expected_rows: int | None = None  # if the batch will seldom be full
    has_own_generators: bool = False  # each request that shares noise draws it from a generator of its own


class DraftCall(Call):
    def __init__(
        self, traits: ModelTraits, shape: CallShape, factory: RunnerFactory, store: Store, pool: BlockPool
    ) -> None:
        self.expected_rows = shape.expected_rows or shape.batch_size
        self.target = traits.model
        self.device = traits.input_device
        self.tokenizer = shape.tokenizer
        self.rows = shape.batch_size
        self.prompt_length = shape.prompt_length
        self.max_new_tokens = shape.max_new_tokens
        self._traits = traits
        self._shape = shape
        self._factory = factory
        self._store = store
        self.runners = DraftRunners(factory, pool)  # for the core alone, as `close` is
        self.on_device = factory.engine.stays_on(self.device)
        self._workspaces: WeakSet[DrafterWorkspace] = WeakSet()
        self.is_native = factory.is_native(traits)

    @cached_property
    def total_memory(self) -> int:
        return total_memory()

    def cached(self, key: Any, build: Callable[[], T], version: Any = None) -> T:
        return self._store.get(key, build, version)

    def version(self, model: Any) -> Any:
        return fingerprints.contents(model)

    def runner(self, model: Any) -> DraftRunner:
        traits = self._factory.traits(model)
        if traits.is_sharded:
            raise UnsupportedError("A draft model cannot be sharded over processes: rank 0 alone runs it.")
        if compat.checkpoints_activations(model):
            raise UnsupportedError("A draft model has no cache with gradient checkpointing in training mode.")
        if reason := traits.unsupported_cache_reason() or self._unsupported_encoder_reason(traits):
            raise UnsupportedError(f"A draft model cannot be run with {reason}.")
        has_encoder = traits.is_encoder_decoder or self._lends_encoder_to(traits)
        media = self._shape.media
        return self.runners.with_own_cache(traits, has_encoder, media if media and media.suits(traits) else None)

    def fork(self, model: Any) -> DraftRunner:
        return self.runners.forked(self._factory.traits(model))

    def cost(self, model: Any, tokens: int = 1, context: int | None = None) -> float:
        target = self._factory.cost(self._traits)
        draft = self._factory.cost(self._factory.traits(model))
        # Accelerators differ twentyfold in speed, so the prior is compared only with itself.
        from_prior = target.is_timed_whole != draft.is_timed_whole and not (target.on_cpu or draft.on_cpu)
        step = target(self.expected_rows, 1, self.prompt_length, from_prior)
        context = self.prompt_length if context is None else context
        return draft(self.expected_rows, tokens, max(0, context - tokens // 2), from_prior) / step

    def batch_sampler(self, requests: Sequence[DraftRequest | None]) -> BatchSampler:
        return batch_sampler(requests)

    def workspace(self, model: Any, shapes: Sequence[tuple[int, int, torch.dtype]]) -> Workspace:
        self._workspaces.add(
            made := DrafterWorkspace(self._factory.traits(model), shapes, self._factory.static_context)
        )
        return made

    def head_runner(self, model: Any, shapes: Sequence[tuple[int, int, torch.dtype]]) -> HeadRunner | None:
        return None if self.on_device else self._factory.for_head(self._factory.traits(model), shapes)

    def close(self) -> None:
        self.runners.free_kv_caches()
        for workspace in self._workspaces:
            workspace.close()

    def _lends_encoder_to(self, draft: ModelTraits) -> bool:
        return draft.borrows_encoder and self._traits.is_encoder_decoder

    def _unsupported_encoder_reason(self, draft: ModelTraits) -> str | None:
        if self._lends_encoder_to(draft) and draft.config.hidden_size != self._traits.config.hidden_size:
            return f"{draft.name}, which has no encoder, and is not as wide as the target's"
        if not draft.is_encoder_decoder:
            return None
        input_name = draft.model.main_input_name
        bins = {getattr(model.config, "num_mel_bins", None) for model in (draft.model, self.target)}
        if not self._traits.is_encoder_decoder or input_name != self.target.main_input_name or len(bins) > 1:
            return f"{draft.name}, whose encoder cannot read the target's input"
        if not self._shape.has_encoder_input:
            return f"{draft.name} in a call that gives its encoder no {input_name}"
        return None
