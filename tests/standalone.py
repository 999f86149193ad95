"""An engine for text requests that come and go, each with the settings of its own `generate` call."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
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
from spec_plugins.hf import compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.plugins.resolve import resolve
from spec_plugins.request import Request
from spec_plugins.runner.target import TargetRunner
from spec_plugins.spec_decode.call import CallShape
from spec_plugins.stats import Speculation
from spec_plugins.utils.generators import OwnGenerators


class MakeRequest(Protocol):
    def __call__(self, prompt_ids: Sequence[int], seed: int | None = None, **settings: Any) -> Request:
        """`settings` are keywords of `generate`. With a `seed`, the request draws from generators of its own.

        Its sample is then independent of other requests under the verifier `coupled`, or a fixed `draft_tokens`.
        """


@contextmanager
def standalone_engine(
    model: Any, assistant: Any, max_num_seqs: int, max_model_len: int | None = None
) -> Iterator[tuple[Engine, MakeRequest]]:
    """`max_model_len` bounds a request's prompt and output together. By default, no `Boundaries` lie within it."""
    traits, config, resources = ModelTraits(model), AssistantConfig.parse(assistant), Resources()
    max_length = max_model_len or min(traits.first_boundary, 1 << 20)
    vocab_size = model.get_input_embeddings().weight.shape[0]
    if traits.is_sharded:
        raise UnsupportedError("A sharded target runs only through generate.")

    def make_request(prompt_ids: Sequence[int], seed: int | None = None, **settings: Any) -> Request:
        if not prompt_ids or not all(0 <= token < vocab_size for token in prompt_ids):
            raise ConfigError(f"A request needs at least one prompt token, and each from 0 to {vocab_size - 1}.")
        call = _prepare(traits, [prompt_ids], settings)
        if call.criteria.max_length > max_length:
            raise ConfigError(f"The request may reach {call.criteria.max_length} tokens, past {max_length}.")
        verifier = resolve(config, call.params.do_sample, resources.plugins)[1]
        return call.requests(verifier, None if seed is None else OwnGenerators(seed))[0]

    warm_up = _prepare(traits, [[1]] * max_num_seqs, {"max_new_tokens": max_length - 1, "num_return_sequences": 1})
    with closing(EngineBuilder(traits, config, CallShape(max_num_seqs), resources, Speculation())) as builder:
        verifier = resolve(config, False, resources.plugins)[1]
        conditions = {"verifier": verifier, "shares_noise": verifier.shares_noise, "settings_by_request": True}
        plan, probe = builder.plan(warm_up, **conditions)
        make_target = partial(TargetRunner, plan=plan, factory=builder.factory, returns_cache=False)
        engine = builder.build(plan, Scheduler(max_num_seqs), probe.prefill.logits.shape[-1], max_length, make_target)
        with closing(engine):
            yield engine, make_request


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
