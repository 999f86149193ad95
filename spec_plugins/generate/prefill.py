"""Read the prompts of a `generate` call, and return the target that goes on from them.

A native target reads them as one flat batch, into the block pool. Any other takes transformers' own prefill: of the
whole batch, or a row at a time where rows can reuse what another has computed.
"""

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spec_plugins.engine.builder import EngineBuilder
from spec_plugins.engine.inputs import PreparedCall
from spec_plugins.engine.tower_inputs import NotNative, TowerInputs, tower_inputs
from spec_plugins.hf import caches, compat
from spec_plugins.kv_cache.row_prefixes import RowPrefixCache
from spec_plugins.plan import ExecutionPlan, other_input
from spec_plugins.probe import Probe
from spec_plugins.runner.interface import ForwardBatch
from spec_plugins.runner.positions import Positions
from spec_plugins.runner.prefill import ModelInputs, Prefill
from spec_plugins.stats import timed
from spec_plugins.target import Chunk, Prompt, PromptOutputs, Target, reuse
from spec_plugins.target.cache_adapter import CallerCache
from spec_plugins.target.row_prompt import RowPrompt, merge_rows
from spec_plugins.target.rows import RowTarget

MakePlan = Callable[..., ExecutionPlan]  # from the fields of `Conditions` that the prompts decide


@dataclass(frozen=True)
class PrefilledCall:
    """Row `i` of the call is the target's slot `i`."""

    plan: ExecutionPlan
    target: Target
    prompts: list[Prompt]
    outputs: PromptOutputs
    num_cached: list[int]  # by row: the tokens that came from the prefix cache
    model_kwargs: dict[str, Any]  # with the cache that `generate` returns in the end
    hidden_states: list[Tensor]  # by layer, [..., batch, positions, width]; empty unless the call asks for them


class CallPrefiller:
    def __init__(
        self, builder: EngineBuilder, probe: Probe, call: PreparedCall, returns_cache: bool, uses_prefixes: bool
    ) -> None:
        self._builder = builder
        self._traits = builder.traits
        self._probe = probe
        self._call = call
        self._returns_cache = returns_cache
        self._uses_prefixes = uses_prefixes

    def run(self, make_plan: MakePlan) -> PrefilledCall:
        call = self._call
        model = self._traits.model
        decoder = self._probe.decoder
        if decoder is None:
            return self._rows(make_plan)
        chunks = compat.prefill_inputs(model, call.ids, call.generation_config, call.model_kwargs)
        whole = chunks[0]
        if call.generation_config.prefill_chunk_size:  # the native pass chunks by itself, with the same bits
            config = copy.copy(call.generation_config)
            config.prefill_chunk_size = None
            (whole,) = compat.prefill_inputs(model, call.ids, config, call.model_kwargs)
        count = _input_tensor(whole).shape[1]
        length = call.past_length + count
        counts = [_input_tensor(chunk).shape[1] for chunk in chunks]
        masks = _masks(call, length)
        try:
            if reason := self._own_prefill_reason(counts, length, masks):
                if not self._traits.is_recurrent and not other_input(call.model_kwargs):
                    return self._rows(make_plan)  # the native runner goes on from contiguous rows
                raise NotNative(reason)
            with timed(self._builder.stats, "prompt"):
                inputs = tower_inputs(decoder, self._builder.factory.engine.kernels, whole, masks, call.past_length)
        except NotNative as error:
            self._probe.leave_native_runner(str(error))
            return self._rows(make_plan)
        return self._paged(inputs, masks, counts[-1], make_plan(model_kwargs=call.model_kwargs))

    def _own_prefill_reason(self, counts: list[int], length: int, masks: np.ndarray) -> str | None:
        """Return why transformers' prefill, in chunks of these `counts`, would differ from one flat batch."""
        if self._call.past_length + sum(counts) != length:
            return "transformers reads a given cache's tokens or inputs_embeds twice, with prefill_chunk_size"
        if len(counts) > 1 and other_input(self._call.model_kwargs):
            return "the call has prefill_chunk_size, and other inputs than text"
        if self._traits.is_recurrent and 1 in counts and not masks[:, self._call.past_length :].all():
            return "transformers lets the padding of a one-token prefill into the recurrent states"
        return "the call may reach a change of RoPE frequencies" if self._reaches_boundary(length) else None

    def _reaches_boundary(self, prompt_length: int) -> bool:
        """Return whether the model's RoPE frequencies may change. A row's logits then depend on the longest row."""
        call = self._call
        positions = Positions.after_prompt(self._traits, call.model_kwargs, len(call.ids), prompt_length, explicit=True)
        return self._traits.boundaries(positions.max_offset).lie_within(0, prompt_length + call.params.max_new_tokens)

    def _paged(self, inputs: TowerInputs, masks: np.ndarray, last_chunk_len: int, plan: ExecutionPlan) -> PrefilledCall:
        """Plain decoding returns the hidden states of only its `last_chunk_len` positions."""
        builder = self._builder
        call = self._call
        cache = call.model_kwargs.get(compat.CACHE_KEY)
        cache = caches.default(self._traits.model) if cache is None else cache
        start = call.past_length
        length = masks.shape[1]
        # Left padding is computed only for a caller who gets the cache, and never where rows share prefixes.
        skips_padding = not start and (self._uses_prefixes or not self._returns_cache)
        prompts = _native_prompts(call, inputs, masks, skips_padding)
        # Windows release their blocks, unless the caller's cache has longer windows than the model's.
        slides = not self._returns_cache or caches.windows(cache) == self._traits.cache_windows
        target = builder.paged_target(self._uses_prefixes, slides)
        num_states = target.runner.decoder.depth + 1
        builder.check_layers(num_states)
        layers = sorted({*builder.layers, *range(num_states if call.params.output_hidden_states else 0)})
        twins: dict[Prompt, list[int]] = {}
        try:
            with timed(builder.stats, "prompt"):
                for slot, prompt in enumerate(prompts):
                    target.add(slot, prompt, None, start)
                    twins.setdefault(prompt, []).append(slot)
                paddings = {slot: length - prompt.length for slot, prompt in enumerate(prompts)}
                caller_cache = CallerCache(cache, length, paddings)
                caller_cache.load(target.runner)
                num_cached = [target.num_computed(slot) - start for slot in range(len(prompts))]
                chunks = {slots[0]: Chunk(prompt.length, slots[1:]) for prompt, slots in twins.items()}
                _, outputs = target.forward(ForwardBatch({}, layers=layers), chunks)
        except BaseException:
            target.close(0)
            raise
        target.caller_cache = caller_cache if self._returns_cache else None
        states = []
        if call.params.output_hidden_states:
            rows = [outputs[slot].hidden_states for slot in range(len(prompts))]
            states = [torch.stack([row[layer][-last_chunk_len:] for row in rows]) for layer in range(num_states)]
        model_kwargs = call.model_kwargs | {compat.CACHE_KEY: cache}
        return PrefilledCall(plan, target, prompts, outputs, num_cached, model_kwargs, states)

    def _rows(self, make_plan: MakePlan) -> PrefilledCall:
        builder = self._builder
        call = self._call
        probe = self._probe
        rows = range(len(call.ids))
        wants_rows = self._uses_prefixes or self._has_twins()
        if wants_rows and not probe.verdict.whole_prompts:
            prefixes = builder.row_prefixes() if self._uses_prefixes else None
            prefill, num_cached = self._row_by_row(prefixes)
        else:
            prefixes = None
            num_cached = [0] * len(rows)
            prefill = probe.prefill(call.params.output_hidden_states or bool(builder.layers))
            builder.check_layers(len(prefill.hidden_states[-1]) if prefill.hidden_states else 0)
        plan = make_plan(**prefill.conditions(call.params.max_new_tokens))
        target = RowTarget(self._traits, builder.factory, plan, builder.layers, prefixes)
        masks = prefill.positions.attended
        prompts = [Prompt(ids, prefill.length, mask) for ids, mask in zip(call.ids.tolist(), masks, strict=True)]
        for slot, prompt in enumerate(prompts):
            target.add(slot, prompt, None)
        outputs = target.join(rows, prefill, self._returns_cache)
        states = list(prefill.hidden_states[-1]) if call.params.output_hidden_states else []
        return PrefilledCall(plan, target, prompts, outputs, num_cached, prefill.model_kwargs, states)

    def _has_twins(self) -> bool:
        """Return whether most rows repeat another, as with `num_return_sequences`, and may share its prefill."""
        call = self._call
        traits = self._traits
        if (
            len(call.ids) == 1
            or traits.is_encoder_decoder
            or 2 * len(set(map(tuple, call.ids.tolist()))) > len(call.ids)
        ):
            return False
        mask = call.model_kwargs.get("attention_mask")
        if traits.has_dropout or (self._returns_cache and mask is not None and not mask.all()):
            return False
        return not reuse.unsupported_reason(traits, call, call.criteria.max_length)

    def _row_by_row(self, prefixes: RowPrefixCache | None) -> tuple[Prefill, list[int]]:
        builder = self._builder
        call = self._call
        builder.check_layers(self._traits.config.num_hidden_layers + 1)
        mask = call.model_kwargs.get("attention_mask")
        paddings = [0] * len(call.ids) if mask is None else (mask == 0).sum(1).tolist()
        readers: dict[tuple[int, ...], RowPrompt] = {}
        rows = []
        with timed(builder.stats, "prompt"), self._probe.prefill_context():
            for row, (ids, padding) in enumerate(zip(call.ids.tolist(), paddings, strict=True)):
                tokens = tuple(ids[padding:])
                if tokens not in readers:
                    inputs = _one_row(call, row, padding)
                    kernels = builder.factory.engine.kernels
                    readers[tokens] = RowPrompt(self._traits, kernels, list(tokens), inputs, builder.layers, prefixes)
                    readers[tokens].read(len(tokens))
                rows.append(readers[tokens])
            return merge_rows(self._traits, call, rows), [reader.num_cached for reader in rows]


def _input_tensor(inputs: dict[str, Any]) -> Tensor:
    """Return the tokens or embeddings [batch, positions, ...] that the prefill reads."""
    return inputs["input_ids"] if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]


def _masks(call: PreparedCall, length: int) -> np.ndarray:
    """Return the attention mask as bools [rows, length]."""
    mask = call.model_kwargs.get("attention_mask")
    return np.ones((len(call.ids), length), dtype=bool) if mask is None else (mask != 0).cpu().numpy()


def _native_prompts(call: PreparedCall, inputs: TowerInputs, masks: np.ndarray, skips_padding: bool) -> list[Prompt]:
    """Return each row's prompt, less any padding that it skips. Equal rows get one object."""
    num_rows, length = masks.shape
    start = call.past_length
    position_ids = (
        torch.arange(start, length, device="cpu")[None] if inputs.position_ids is None else inputs.position_ids
    )
    position_ids = position_ids.expand(num_rows, length - start, *position_ids.shape[2:])
    embeddings = inputs.embeddings
    distinct: dict[Hashable, Prompt] = {}
    prompts = []
    for row, (ids, positions) in enumerate(zip(call.ids.tolist(), position_ids.tolist(), strict=True)):
        padding = min(int(masks[row].argmax()), length - 1) if skips_padding else 0
        attended = masks[row, padding:]
        prompt = Prompt(
            token_ids=ids[padding - length :] if padding else ids,
            length=length - padding,
            attended=None if attended.all() else attended,
            position_ids=positions[padding:],
            embeddings=None if embeddings is None else embeddings[row, padding:],
            horizons={window: horizon[row, padding:] - padding for window, horizon in inputs.horizons.items()},
        )
        is_only_tokens = embeddings is None and not start
        key = (tuple(ids), repr(positions), masks[row].tobytes()) if is_only_tokens else row
        prompts.append(distinct.setdefault(key, prompt))
    return prompts


def _one_row(call: PreparedCall, row: int, padding: int) -> ModelInputs:
    model_kwargs = dict(call.model_kwargs)
    if (position_ids := model_kwargs.get("position_ids")) is not None:
        rows = position_ids.expand(*position_ids.shape[:-2], *call.ids.shape)
        model_kwargs["position_ids"] = rows[..., row, None, padding:]
    return ModelInputs(call.ids[row, None, padding:], model_kwargs, call.generation_config)
