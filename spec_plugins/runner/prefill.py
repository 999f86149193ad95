"""The eager pass over a prompt. It is transformers' own, so it takes every input that `generate` does."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from spec_plugins.config import Kernels
from spec_plugins.hf import caches, compat
from spec_plugins.hf.traits import Boundaries, ModelTraits
from spec_plugins.kernels.routing import routed
from spec_plugins.plan import other_input
from spec_plugins.quantization.outliers import SeparateOutliers
from spec_plugins.runner.positions import Positions


@dataclass(frozen=True)
class ModelInputs:
    """A batch of prompts, as `generate` hands it to its decoding method."""

    ids: Tensor  # [batch, prompt]
    model_kwargs: dict[str, Any]
    generation_config: Any

    @property
    def past_length(self) -> int:
        """The positions that the cache holds before the prefill."""
        cache = self.model_kwargs.get(compat.CACHE_KEY)
        return 0 if cache is None else int(cache.get_seq_length())


@dataclass(frozen=True)
class Prefill:
    ids: Tensor  # [batch, prompt]
    model_kwargs: dict[str, Any]  # with the filled cache, which is what `generate` returns in the end
    length: int  # the positions that the cache holds for each row
    logits: Tensor  # [batch, vocab], after the prompt
    hidden_states: list[Any]  # for each chunk of the prompt, by layer: [..., batch, chunk, width]
    positions: Positions
    boundaries: Boundaries

    @classmethod
    def of(
        cls, traits: ModelTraits, ids: Tensor, model_kwargs: dict[str, Any], logits: Tensor, hidden_states: list[Any]
    ) -> "Prefill":
        """`model_kwargs` have the filled cache."""
        cache = model_kwargs.pop(compat.CACHE_KEY)
        if ids.device != traits.input_device:  # plain decoding then moves every input at every step
            model_kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(traits.input_device), model_kwargs)
        model_kwargs[compat.CACHE_KEY] = cache
        length = int(cache.get_seq_length())
        positions = Positions.after_prompt(traits, model_kwargs, len(ids), length, explicit=len(ids) > 1)
        return cls(ids, model_kwargs, length, logits, hidden_states, positions, traits.boundaries(positions.max_offset))

    def without_media(self) -> "Prefill":
        """Return it as if its prompt were text. The images are in the cache by now, and in the positions' offset."""
        model_kwargs = {name: value for name, value in self.model_kwargs.items() if not other_input({name: value})}
        if (position_ids := self.model_kwargs.get("position_ids")) is not None:
            model_kwargs["position_ids"] = position_ids[-1] if position_ids.dim() == 3 else position_ids
        text = Prefill.of(self.positions.traits, self.ids, model_kwargs, self.logits, self.hidden_states)
        return replace(text, boundaries=self.boundaries)

    def conditions(self, max_new_tokens: int) -> dict[str, Any]:
        """Return the fields of `Conditions` that the prompt decides."""
        return {
            "model_kwargs": self.model_kwargs,
            "has_rows": True,
            "cache_is_aligned": caches.holds_exactly(self.model_kwargs[compat.CACHE_KEY], self.length),
            "counts_own_positions": self.positions.left_to_the_model,
            "crosses_boundary": self.boundaries.lie_within(self.length, self.length + max_new_tokens),
            "is_past_boundary": self.boundaries.lie_before(self.length),
        }


def prefill(
    traits: ModelTraits,
    kernels: Kernels,
    inputs: ModelInputs,
    with_hidden_states: bool = False,
    on_logits: Callable[[Tensor], None] | None = None,
) -> Prefill:
    """`on_logits` gets the first row's logits [positions, vocab], after each token that the pass reads."""
    model = traits.model
    ids = inputs.ids
    model_kwargs = dict(inputs.model_kwargs)
    if with_hidden_states:
        model_kwargs |= traits.hidden_state_kwargs
    if on_logits:
        model_kwargs.pop("logits_to_keep", None)
    chunks: list[tuple[Tensor, ...]] = []
    with routed(traits, kernels)(), _separate_prompts(traits, inputs), ExitStack() as stack:
        if with_hidden_states and inputs.generation_config.prefill_chunk_size:
            stack.enter_context(_collecting_hidden_states(model, chunks))
        outputs = compat.prefill(model, ids, inputs.generation_config, model_kwargs)
    if with_hidden_states and not chunks:
        chunks = [compat.decoder_hidden_states(model, outputs)]
    if on_logits:
        on_logits(outputs.logits[0])
        model_kwargs = inputs.model_kwargs | model_kwargs  # with `logits_to_keep` again

    for name in traits.hidden_state_kwargs:  # each later pass says whether it needs them
        model_kwargs.pop(name, None)
    model_kwargs[compat.CACHE_KEY] = outputs.get(compat.CACHE_KEY, model_kwargs.get(compat.CACHE_KEY))
    logits = outputs.logits[:, -1].clone()  # a view would hold the logits of the whole prompt
    return Prefill.of(traits, ids, model_kwargs, logits, chunks)


def _separate_prompts(traits: ModelTraits, inputs: ModelInputs) -> AbstractContextManager[Any]:
    """Plain LLM.int8 couples the rows of a batch. Here each gets what it would get alone."""
    if len(inputs.ids) == 1 or traits.is_encoder_decoder or not traits.has_llm_int8:
        return nullcontext()
    mask = inputs.model_kwargs.get("attention_mask")
    return SeparateOutliers((torch.ones_like(inputs.ids) if mask is None else mask)[:, inputs.past_length :])


def _collecting_hidden_states(model: Any, chunks: list[tuple[Tensor, ...]]) -> AbstractContextManager[Any]:
    """Append the hidden states of this thread's passes. A chunked prefill returns only its last chunk's."""
    thread = threading.get_ident()

    def collect(module: Any, args: Any, outputs: Any) -> None:
        if threading.get_ident() == thread:
            chunks.append(compat.decoder_hidden_states(model, outputs))

    return model.register_forward_hook(collect)
