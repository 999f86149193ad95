"""An engine for text requests that come and go, each with the settings of its own `generate` call."""

import warnings
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spec_plugins.api.verifier import Verifier
from spec_plugins.config import AssistantConfig
from spec_plugins.engine.builder import EngineBuilder, Resources
from spec_plugins.engine.continuous import IDLE_CHUNKS, ContinuousScheduler, Limits
from spec_plugins.engine.core import Engine
from spec_plugins.engine.images import native_prompt
from spec_plugins.engine.inputs import PreparedCall
from spec_plugins.engine.support import check_supported
from spec_plugins.errors import ConfigError, UnsupportedError
from spec_plugins.hf import compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.block_layers import BlockEmbedding
from spec_plugins.models.decoder import Decoder
from spec_plugins.plan import ExecutionPlan, Feature
from spec_plugins.plugins.resolve import resolve
from spec_plugins.request import Request
from spec_plugins.runner.ranks import Ranks
from spec_plugins.spec_decode.call import CallShape
from spec_plugins.stats import Speculation
from spec_plugins.target import Prompt, Target, reuse
from spec_plugins.target.paged import PagedTarget
from spec_plugins.target.rows import PromptSource, RowSize, RowTarget
from spec_plugins.target.sharded import ShardedTarget
from spec_plugins.utils.generators import OwnGenerators
from spec_plugins.utils.memory import available_memory
from spec_plugins.utils.store import Store

_KV_SHARE = 0.5  # of the memory that is free once the models are loaded
_MAX_LOGITS_BYTES = 1 << 30  # of a prompt that gets logprobs, and must be read in one pass
# These hold whatever a checkpoint asks for.
ONE_SEQUENCE = {"num_return_sequences": 1, "num_beams": 1, "use_cache": True, "output_hidden_states": False}
_PROMPT_SETTINGS = ONE_SEQUENCE | {"cache_implementation": "dynamic", "prefill_chunk_size": None, "max_length": None}


@dataclass(frozen=True)
class RequestFactory:
    """Threads may share it."""

    traits: ModelTraits
    config: AssistantConfig
    plugins: Store
    max_length: int  # of a request's prompt and output together: the context, or what fits in the KV cache alone
    decoder: Decoder | None  # if the target is native
    uses_prefixes: bool
    max_scored_length: int  # of a prompt that gets logprobs

    def with_images_encoded(self, prompt: Prompt) -> Prompt:
        """Turn a prompt's `media` into the `images` that a native target takes. Any other reads the `media` itself."""
        if self.decoder is None:
            return prompt
        return native_prompt(self.decoder, self.config.engine.kernels, _prompt_inputs(self.traits, prompt))

    def __call__(self, prompt_ids: Sequence[int], seed: int | None = None, **settings: Any) -> Request:
        """`settings` are keywords of `generate`. With a `seed`, the request draws from generators of its own.

        Its sample is then independent of other requests and of the memory under the verifier `coupled`.
        """
        embedding = self.traits.model.get_input_embeddings()  # to read a packed weight would unpack it
        vocab_size = embedding.num_embeddings if isinstance(embedding, BlockEmbedding) else embedding.weight.shape[0]
        if not prompt_ids or not all(0 <= token < vocab_size for token in prompt_ids):
            raise ConfigError(f"A request needs at least one prompt token, and each from 0 to {vocab_size - 1}.")
        for name, value in settings.items():
            if isinstance(value, Tensor) or name in ("streamer", *compat.CACHE_KEYS):
                raise UnsupportedError(f"A request takes token ids, and no {name}.")
        call = _prepare(self.traits, [prompt_ids], settings)
        if call.criteria.max_length > self.max_length:
            limit = f"{self.max_length}, which is all that the context or the KV cache holds"
            raise ConfigError(f"The request may reach {call.criteria.max_length} tokens, past {limit}.")
        verifier = resolve(self.config, call.params.do_sample, self.plugins)[1]
        if seed is None and verifier.shares_noise:
            seed = int(torch.randint(1 << 31, (), device="cpu"))
        return call.requests([Prompt.of(prompt_ids)], verifier, None if seed is None else OwnGenerators(seed))[0]


class _Setup(NamedTuple):
    plan: ExecutionPlan
    target: Target
    vocab_size: int
    uses_prefixes: bool
    request_bytes: Callable[[int], int]  # the KV memory of one request, by its length


def default_num_seqs(traits: ModelTraits) -> int:
    return 16 if traits.input_device.type == "cpu" else 64


@contextmanager
def standalone_engine(
    model: Any,
    assistant: Any,
    max_num_seqs: int,
    max_model_len: int | None = None,
    resources: Resources | None = None,
    prefill_chunk: int = 2048,
    expected_rows: int | None = None,
    kv_cache_bytes: int | None = None,
    num_cached_requests: int = 0,
) -> Iterator[tuple[Engine, RequestFactory]]:
    """`max_model_len` bounds a request's prompt and output together. By default, no `Boundaries` lie within it.

    A prefix cache of the default size grows to hold `num_cached_requests` of that length.
    The model is a decoder alone. Every rank of a sharded one enters this, and the workers then only `follow`.
    """
    traits = ModelTraits(model)
    config = AssistantConfig.parse(assistant)
    resources = resources or Resources()
    ranks = Ranks.of(model)
    max_length = max_model_len or min(traits.first_boundary, 1 << 20)
    shape = CallShape(max_num_seqs, expected_rows=expected_rows, has_own_generators=True)
    with ExitStack() as stack:
        builder = stack.enter_context(
            closing(EngineBuilder.on_every_rank(traits, config, shape, resources, Speculation()))
        )
        if ranks:
            builder.layers, builder.pool.max_idle_bytes = ranks.share((builder.layers, builder.pool.max_idle_bytes))
        verifier = resolve(config, False, resources.plugins)[1]
        setup = _set_up(builder, verifier, max_num_seqs, max_length, IDLE_CHUNKS * prefill_chunk)
        plan = setup.plan
        target = setup.target
        if slowdown := builder.slowdown(plan):
            warnings.warn(slowdown, stacklevel=1)
        if max_num_seqs > 1 and (reason := plan.reasons.get(Feature.JOIN)):
            warnings.warn(f"Requests run one at a time: {reason}.", stacklevel=1)
            max_num_seqs = 1

        capacity = kv_cache_bytes or int(_KV_SHARE * (_free_memory(traits) + builder.pool.idle_bytes))
        stack.enter_context(builder.pool.limited_to(ranks.share(capacity) if ranks else capacity))
        lookahead = 1 + (builder.max_draft_len if builder.team else 0)
        lengths = range(1 + lookahead, max_length + 1 + lookahead)
        max_length = bisect(lengths, builder.pool.capacity, key=setup.request_bytes)
        if max_length < 2:
            raise ConfigError(f"A KV cache of {builder.pool.capacity} bytes holds no request of {traits.name}.")

        if config.engine.prefix_cache is True and setup.uses_prefixes:
            wanted = num_cached_requests * setup.request_bytes(max_length)
            builder.pool.max_idle_bytes = max(builder.pool.max_idle_bytes, wanted)

        decoder = target.runner.decoder if isinstance(target, PagedTarget) else None
        max_scored = max_length if target.splits_prompts else _MAX_LOGITS_BYTES // (4 * setup.vocab_size)
        make_request = RequestFactory(
            traits, config, resources.plugins, max_length, decoder, setup.uses_prefixes, max_scored
        )
        if ranks and ranks.is_driver:
            target = stack.enter_context(ShardedTarget(target, ranks))
        limits = Limits(
            max_num_seqs,
            prefill_chunk,
            lookahead,
            shares_prefixes=setup.uses_prefixes,
            has_disk=resources.disk is not None,
            aligns_chunks=setup.uses_prefixes and traits.is_recurrent and not target.is_paged,
            # LLM.int8 would pick other outliers for an answer that it reads again as a prompt.
            can_resume=not traits.has_llm_int8,
        )
        scheduler = ContinuousScheduler(target, builder.drafts, limits)
        engine = builder.build(plan, scheduler, setup.vocab_size, max_length, target, builder.layers)
        yield stack.enter_context(closing(engine)), make_request


@torch.no_grad()
def _set_up(builder: EngineBuilder, verifier: Verifier, max_num_seqs: int, max_length: int, max_chunk: int) -> _Setup:
    """Probe and plan on a full batch of one-token prompts, and make the target."""
    traits = builder.traits
    warm_up = _prepare(traits, [[1]] * max_num_seqs, {"max_new_tokens": max_length - 1, **_PROMPT_SETTINGS})
    probe = builder.probe(warm_up)
    reason = reuse.unsupported_reason(traits, warm_up, max_length)
    is_paged = probe.decoder is not None and not traits.boundaries(0).lie_within(0, max_length)
    if traits.is_recurrent and not is_paged:
        probe.leave_native_runner("a request may reach a change of RoPE frequencies")
    sample = None if is_paged else probe.prefill(with_hidden_states=bool(builder.layers))
    conditions = sample.conditions(max_length - 1) if sample else {"model_kwargs": warm_up.model_kwargs}
    conditions |= {"verifier": verifier, "shares_noise": verifier.shares_noise, "settings_by_request": True}
    plan = builder.plan(probe, batch_size=max_num_seqs, **conditions)

    reason = reason or probe.verdict.whole_prompts
    if builder.factory.engine.prefix_cache and reason:
        warnings.warn(f"The target does not use the prefix cache: {reason}.", stacklevel=1)
    uses_prefixes = bool(builder.factory.engine.prefix_cache) and not reason
    if builder.disk is not None:
        _check_disk(traits, is_paged, reason or (None if uses_prefixes else "the prefix cache is off"))

    if sample is None:
        paged = builder.paged_target(uses_prefixes)
        builder.check_layers(paged.runner.decoder.depth + 1)
        request_bytes = partial(paged.runner.cache.peak_bytes, step=max_chunk)
        return _Setup(plan, paged, paged.runner.decoder.vocab_size, uses_prefixes, request_bytes)
    builder.check_layers(len(sample.hidden_states[-1]) if sample.hidden_states else 0)
    builder.factory.note_target_on_rows(traits, plan)
    size = RowSize.of(sample)
    source = PromptSource(partial(_prompt_inputs, traits), builder.pool, size, splits_prompts=not reason)
    prefixes = builder.row_prefixes() if uses_prefixes else None
    target = RowTarget(traits, builder.factory, plan, builder.layers, prefixes, source)
    return _Setup(plan, target, sample.logits.shape[-1], uses_prefixes, lambda length: size.batch_bytes([length]))


def _check_disk(traits: ModelTraits, is_paged: bool, reason: str | None) -> None:
    """`reason` says why the target uses no prefix cache."""
    if traits.is_recurrent and not is_paged:
        reason = "only the native runner can store recurrent states"
    if reason:
        raise ConfigError(f"The prefix cache cannot be kept on disk: {reason}.")


def _free_memory(traits: ModelTraits) -> int:
    device = traits.input_device
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory()


@torch.no_grad()
def _prompt_inputs(traits: ModelTraits, prompt: Prompt) -> PreparedCall:
    media = {
        name: value.to(traits.input_device, traits.model.dtype if value.is_floating_point() else None)
        for name, value in prompt.media.items()
    }
    return _prepare(traits, [prompt.token_ids], {"max_new_tokens": 1, **_PROMPT_SETTINGS, **media})


def _prepare(traits: ModelTraits, prompts: Sequence[Sequence[int]], settings: dict[str, Any]) -> PreparedCall:
    """Let `generate` build the inputs, the logits processors and the stopping criteria, and decode nothing."""

    def capture(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **rest: Any,
    ) -> PreparedCall:
        rest = compat.without_empty_media(model, rest)
        return PreparedCall(input_ids, rest, generation_config, logits_processor, stopping_criteria, None)

    model = traits.model
    ids = torch.tensor(prompts, device=traits.input_device)
    generate = type(model).generate.__get__(model)
    named = {"attention_mask": torch.ones_like(ids), **settings}
    given = named.pop("generation_config", None)
    config, arguments = compat.resolve_generation_config(model, given, named)
    check_supported(traits, generate, config, arguments | {"inputs": ids})
    if (config.num_return_sequences or 1) > 1:
        raise UnsupportedError("A request has one output. Add a request for each of num_return_sequences.")
    named |= compat.stop_strings_as_criterion(config, named)
    return generate(ids, **named, generation_config=given, custom_generate=capture)
