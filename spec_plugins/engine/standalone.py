"""An engine for text requests that come and go, each with the settings of its own `generate` call."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from spec_plugins.config import AssistantConfig
from spec_plugins.engine.builder import EngineBuilder, Resources
from spec_plugins.engine.core import Engine
from spec_plugins.engine.inputs import PreparedCall
from spec_plugins.engine.scheduler import Scheduler
from spec_plugins.engine.support import check_supported
from spec_plugins.errors import ConfigError, UnsupportedError
from spec_plugins.hf import caches, compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.plan import Feature
from spec_plugins.plugins.resolve import resolve
from spec_plugins.request import Request
from spec_plugins.runner.live import LiveTarget
from spec_plugins.runner.mirror import MirroredTarget
from spec_plugins.runner.prefill import Prefill
from spec_plugins.runner.prefix_reuse import unsupported_model_reason
from spec_plugins.runner.ranks import Ranks
from spec_plugins.spec_decode.call import CallShape
from spec_plugins.stats import Speculation
from spec_plugins.utils.generators import OwnGenerators
from spec_plugins.utils.memory import available_memory

_KV_SHARE = 0.3  # of the memory that is free once the models are loaded
ONE_SEQUENCE = {"num_return_sequences": 1, "num_beams": 1, "use_cache": True}  # whatever a checkpoint asks for


class MakeRequest(Protocol):
    def __call__(self, prompt_ids: Sequence[int], seed: int | None = None, **settings: Any) -> Request:
        """`settings` are keywords of `generate`. With a `seed`, the request draws from generators of its own.

        Its sample is then independent of other requests under the verifier `coupled`, or a fixed `draft_tokens`.
        """


def default_num_seqs(traits: ModelTraits) -> int:
    return 16 if traits.input_device.type == "cpu" else 64


@contextmanager
def standalone_engine(
    model: Any,
    assistant: Any,
    max_num_seqs: int,
    max_model_len: int | None = None,
    resources: Resources | None = None,
    prefill_chunk: int = sys.maxsize,
    expected_rows: int | None = None,
) -> Iterator[tuple[Engine, MakeRequest]]:
    """`max_model_len` bounds a request's prompt and output together. By default, no `Boundaries` lie within it.

    Every rank of a sharded target enters this. The workers then only `follow` their engine's target.
    """
    traits, config, resources = ModelTraits(model), AssistantConfig.parse(assistant), resources or Resources()
    max_length, ranks = max_model_len or min(traits.first_boundary, 1 << 20), Ranks.of(model)
    vocab_size = model.get_input_embeddings().weight.shape[0]

    def make_request(prompt_ids: Sequence[int], seed: int | None = None, **settings: Any) -> Request:
        if not prompt_ids or not all(0 <= token < vocab_size for token in prompt_ids):
            raise ConfigError(f"A request needs at least one prompt token, and each from 0 to {vocab_size - 1}.")
        call = _prepare(traits, [prompt_ids], settings)
        if call.criteria.max_length > max_length:
            raise ConfigError(f"The request may reach {call.criteria.max_length} tokens, past {max_length}.")
        verifier = resolve(config, call.params.do_sample, resources.plugins)[1]
        if seed is None and verifier.shares_noise:
            seed = int(torch.randint(1 << 31, (), device="cpu"))
        return call.requests(verifier, None if seed is None else OwnGenerators(seed))[0]

    warm_up = _prepare(traits, [[1]] * max_num_seqs, {"max_new_tokens": max_length - 1, **ONE_SEQUENCE})
    shape = CallShape(max_num_seqs, expected_rows=expected_rows, has_own_generators=True)
    with closing(EngineBuilder.on_every_rank(traits, config, shape, resources, Speculation())) as builder:
        verifier = resolve(config, False, resources.plugins)[1]
        conditions: dict[str, Any] = {
            "verifier": verifier,
            "shares_noise": verifier.shares_noise,
            "settings_by_request": True,
        }
        plan, probe = builder.plan(warm_up, **conditions)
        layers, reuse = ranks.share(builder.layers) if ranks else builder.layers, None
        if config.engine.prefix_cache and (reason := unsupported_model_reason(traits)):
            warnings.warn(f"The target does not use the prefix cache: {reason}.", stacklevel=1)
        elif config.engine.prefix_cache:
            reuse = builder.prefix_reuse(layers)
        live = LiveTarget(traits, builder.factory, plan, layers, reuse)
        target = MirroredTarget(live, ranks) if ranks and ranks.is_driver else live
        scheduler = Scheduler(max_num_seqs, prefill_chunk, _max_positions(traits, probe.prefill))
        engine = builder.build(plan, scheduler, probe.prefill.logits.shape[-1], max_length, target, bool(reuse))
        del probe, warm_up
        if slowdown := builder.slowdown(plan):
            warnings.warn(slowdown, stacklevel=1)
        if max_num_seqs > 1 and (reason := plan.reasons.get(Feature.JOIN)):
            warnings.warn(f"Requests run one at a time: {reason}.", stacklevel=1)
        with ExitStack() as stack:
            if isinstance(target, MirroredTarget):
                stack.callback(target.dismiss_workers)
            yield stack.enter_context(closing(engine)), make_request


def _max_positions(traits: ModelTraits, sample: Prefill) -> int:
    """Return how many positions the KV cache may have when a request joins. Spare rows may double them."""
    layers = filter(compat.holds_keys, caches.self_attention(sample.model_kwargs[compat.CACHE_KEY]).layers)
    size = sum(each[0, ..., 0, :].nbytes for layer in layers for each in (layer.keys, layer.values) if each.numel())
    device = traits.input_device
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory()
    return int(_KV_SHARE * free / max(1, size))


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
        encoder_inputs = ids if traits.is_encoder_decoder else None
        rest = compat.without_empty_media(model, rest)
        return PreparedCall(input_ids, rest, generation_config, logits_processor, stopping_criteria, encoder_inputs)

    for name, value in settings.items():
        if isinstance(value, Tensor) or name in ("streamer", *compat.CACHE_KEYS):
            raise UnsupportedError(f"A request takes token ids, and no {name}.")
    model, ids = traits.model, torch.tensor(prompts, device=traits.input_device)
    generate, named = type(model).generate.__get__(model), {"attention_mask": torch.ones_like(ids), **settings}
    given = named.pop("generation_config", None)
    config, arguments = compat.resolve_generation_config(model, given, named)
    check_supported(traits, generate, config, arguments | {"inputs": ids})
    if (config.num_return_sequences or 1) > 1:
        raise UnsupportedError("A request has one output. Add a request for each of num_return_sequences.")
    named |= compat.stop_strings_as_criterion(config, named)
    return generate(ids, **named, generation_config=given, custom_generate=capture)
