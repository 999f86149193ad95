"""The target of an engine whose requests come and go. It reads prompts in chunks, and lets them join the batch."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from spec_plugins.hf import compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.plan import ExecutionPlan, Feature
from spec_plugins.runner import prefix_reuse
from spec_plugins.runner.factory import RunnerFactory
from spec_plugins.runner.prefill import ModelInputs, Prefill, prefill
from spec_plugins.runner.prefix_reuse import PrefixReuse
from spec_plugins.runner.target import TargetRunner


@dataclass
class _Prompt:
    inputs: ModelInputs
    with_hidden_states: bool
    is_plain: bool  # only its tokens decide its keys, so it can be read in parts
    scope: Hashable  # of the prefix cache
    num_read: int = 0
    has_begun: bool = False
    features: list[Mapping[int, Tensor]] = field(default_factory=list)  # of the parts so far
    done: Prefill | None = None


class LiveTarget:
    """Has a `TargetRunner`'s methods while any request runs. All arguments can be pickled, for a sharded target."""

    def __init__(
        self,
        traits: ModelTraits,
        factory: RunnerFactory,
        plan: ExecutionPlan,
        layers: Sequence[int],
        reuse: PrefixReuse | None,
    ) -> None:
        """`layers` are the hidden states that the drafters read."""
        self._traits, self._factory, self._plan, self._layers, self._reuse = traits, factory, plan, layers, reuse
        self._can_split = plan.allows(Feature.DRAFTS) and not prefix_reuse.unsupported_model_reason(traits)
        self._prompts: dict[int, _Prompt] = {}  # by slot
        self._scopes: dict[int, Hashable] = {}  # of the running requests that may go into the prefix cache, by slot
        self._batch: TargetRunner | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)

    def add_prompt(
        self, slot: int, ids: Tensor, model_kwargs: dict[str, Any], generation_config: Any, scope: Hashable
    ) -> None:
        inputs = ModelInputs(ids, dict(model_kwargs), generation_config)
        max_length, returns_states = generation_config.max_length, bool(model_kwargs.get("output_hidden_states"))
        is_plain = self._can_split and not prefix_reuse.unsupported_inputs_reason(self._traits, inputs, max_length)
        self._prompts[slot] = _Prompt(inputs, returns_states or bool(self._layers), is_plain, scope)

    def drop_prompt(self, slot: int) -> None:
        self._prompts.pop(slot, None)

    def num_unread(self, slot: int) -> int:
        """Return how many tokens of the prompt are neither read nor in the prefix cache."""
        prompt = self._prompts[slot]
        if self._reuse and prompt.is_plain and not prompt.has_begun:
            return prompt.inputs.ids.shape[1] - self._reuse.cached_length(prompt.inputs.ids[0].tolist(), prompt.scope)
        return prompt.inputs.ids.shape[1] - prompt.num_read

    def read_prompt(self, slot: int, max_tokens: int) -> tuple[int, Prefill | None]:
        """Read on. Return how many tokens that took, and the prefill if the prompt has ended."""
        prompt = self._prompts[slot]
        inputs, length = prompt.inputs, prompt.inputs.ids.shape[1]
        if self._reuse and prompt.is_plain and not prompt.has_begun:
            (prompt.num_read,), features = self._reuse.restore(inputs, prompt.scope)
            prompt.features += [features] if features else []
        start, prompt.has_begun = prompt.num_read, True
        prompt.num_read = stop = min(length, start + max_tokens) if prompt.is_plain else length
        kernels = self._factory.engine.kernels if self._plan.allows(Feature.DRAFTS) else "off"
        native = self._factory.decoder(self._traits, self._plan)
        part = _up_to(inputs, stop) if prompt.is_plain else inputs
        with self._factory.prefill_context(self._traits, self._plan):
            done = prefill(self._traits, kernels, part, prompt.with_hidden_states, native)
        if stop < length:
            inputs.model_kwargs[compat.CACHE_KEY] = done.model_kwargs[compat.CACHE_KEY]
            prompt.features += [{layer: chunk[layer] for layer in self._layers} for chunk in done.hidden_states]
            return stop - start, None
        done.hidden_states[:0] = prompt.features
        prompt.done = done
        return stop - start, done

    def join(self, slot: int) -> None:
        """Add a prompt that has been read to the batch."""
        prompt = self._prompts.pop(slot)
        assert prompt.done is not None
        self._scopes.pop(slot, None)
        if prompt.is_plain:
            self._scopes[slot] = prompt.scope
        if self._batch is None:
            self._batch = TargetRunner([slot], prompt.done, self._plan, self._factory, False, self._reuse)
        else:
            self._batch.allocate([slot], prompt.done)

    def remember(self, slot: int, prompt_ids: Sequence[int], features: Mapping[int, Tensor]) -> None:
        if self._batch is not None and slot in self._scopes:
            self._batch.remember(slot, prompt_ids, features, self._scopes[slot])

    def close(self, length: int) -> None:
        """End the batch. The prompts that are being read stay."""
        if (batch := self._batch) is not None:
            self._batch = None
            batch.close(length)


def _up_to(inputs: ModelInputs, stop: int) -> ModelInputs:
    """Return the inputs for the first `stop` tokens. With a mask, transformers skips those that the cache holds."""
    ids, model_kwargs = inputs.ids[:, :stop], dict(inputs.model_kwargs)
    model_kwargs["attention_mask"] = ids.new_ones(ids.shape)
    if model_kwargs.get("position_ids") is not None:
        model_kwargs["position_ids"] = model_kwargs["position_ids"][..., :stop]
    return replace(inputs, ids=ids, model_kwargs=model_kwargs)
