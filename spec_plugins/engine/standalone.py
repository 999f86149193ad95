"""An engine for text requests that come and go, each with the settings of its own `generate` call."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spec_plugins.config import AssistantConfig
from spec_plugins.engine.builder import EngineBuilder, Resources
from spec_plugins.engine.scheduler import Scheduler
from spec_plugins.engine.support import check_supported
from spec_plugins.errors import ConfigError, UnsupportedError
from spec_plugins.hf import compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.plan import Conditions, ExecutionPlan
from spec_plugins.plugins.resolve import resolve
from spec_plugins.request import EncoderInput, Request, SamplingParams
from spec_plugins.runner.prefill import ModelInputs
from spec_plugins.runner.target import TargetRunner
from spec_plugins.sampling.noise import Noise
from spec_plugins.sampling.pipeline import LogitsPipeline
from spec_plugins.spec_decode.call import CallShape
from spec_plugins.stats import Speculation
from spec_plugins.utils.generators import OwnGenerators


class StandaloneEngine:
    """A context manager that owns an `engine`, and makes its requests."""

    def __init__(self, model: Any, assistant: Any, max_num_seqs: int, max_model_len: int | None = None) -> None:
        """`max_model_len` bounds a request's prompt and output together. By default, no `Boundaries` lie within it."""
        self._traits = traits = ModelTraits(model)
        self._config, self._resources = AssistantConfig.parse(assistant), Resources()
        self._max_model_len = max_length = max_model_len or min(traits.first_boundary, 1 << 20)
        if traits.is_sharded:
            raise UnsupportedError("A sharded target runs only through generate.")
        ids = torch.ones((max_num_seqs, 1), dtype=torch.long)
        warm_up, _, _ = self._prepare(ids, {"max_new_tokens": max_length - 1, "do_sample": False})
        stats = Speculation()
        self._builder = builder = EngineBuilder(traits, self._config, CallShape(max_num_seqs), self._resources, stats)
        try:
            probe = builder.probe(warm_up, max_length - 1)
            with torch.no_grad():
                sample, verdict = probe.prefill(builder.reads_hidden_states, stats)
            verifier = resolve(self._config, False, self._resources.plugins)[1]
            conditions = Conditions(
                **sample.conditions(max_length),
                engine=builder.factory.engine,
                verdict=verdict,
                batch_size=max_num_seqs,
                has_steering_hooks=probe.has_steering_hooks,
                verifier=verifier,
                shares_noise=verifier.shares_noise,
                settings_by_request=True,
            )
            plan = ExecutionPlan.make(conditions)
            make_target = partial(TargetRunner, plan=plan, factory=builder.factory, returns_cache=False)
            self.engine = builder.build(plan, Scheduler(max_num_seqs), sample, max_length, make_target)
        except BaseException:
            builder.close()
            raise

    def __enter__(self) -> "StandaloneEngine":
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self.engine.close()
        finally:
            self._builder.close()

    def request(self, prompt_ids: Sequence[int], seed: int | None = None, **settings: Any) -> Request:
        """Return a request with these keywords of `generate`. With a `seed`, it draws from generators of its own."""
        if not prompt_ids:
            raise ConfigError("A request needs at least one prompt token.")
        if given := [
            name for name, value in settings.items() if isinstance(value, Tensor) or name in compat.CACHE_KEYS
        ]:
            raise UnsupportedError(f"A request takes token ids, and no {given[0]}.")
        ids = torch.tensor([prompt_ids], device=self._traits.input_device)
        inputs, processors, criteria = self._prepare(ids, settings)
        if criteria.max_length > self._max_model_len:
            raise ConfigError(f"The request may reach {criteria.max_length} tokens, past {self._max_model_len}.")
        params = SamplingParams.from_hf(inputs, criteria)
        request = Request(
            inputs=inputs,
            params=params,
            pipeline=LogitsPipeline(processors, inputs.ids),
            verifier=resolve(self._config, params.do_sample, self._resources.plugins)[1],
            stopping_criteria=criteria,
            encoder_input=EncoderInput(ids, None, list(prompt_ids)) if self._traits.is_encoder_decoder else None,
        )
        if seed is not None:
            request.generator = generators = OwnGenerators(seed)
        if params.do_sample and request.verifier.shares_noise:
            request.noise = Noise(1, ids.device, None if seed is None else generators.on(ids.device))
        return request

    def _prepare(self, ids: Tensor, settings: dict[str, Any]) -> tuple[ModelInputs, Any, Any]:
        """Let `generate` build the inputs, the logits processors and the stopping criteria, and decode nothing."""

        def capture(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **model_kwargs: Any,
        ) -> tuple[ModelInputs, Any, Any]:
            return ModelInputs(input_ids, model_kwargs, generation_config), logits_processor, stopping_criteria

        model, ids = self._traits.model, ids.to(self._traits.input_device)
        generate = type(model).generate.__get__(model)
        named = {"inputs": ids, "attention_mask": torch.ones_like(ids), **settings}
        given = named.pop("generation_config", None)
        config, arguments = compat.resolve_generation_config(model, given, named)
        check_supported(self._traits, generate, config, arguments)
        if (config.num_return_sequences or 1) > 1 or named.get("streamer") is not None:
            raise UnsupportedError("A request has one output, in `output_ids`: it takes no streamer and no copies.")
        named |= compat.stop_strings_as_criterion(config, named)
        return generate(**named, generation_config=given, custom_generate=capture)
