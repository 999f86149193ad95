"""The decoding method that `generate` is given as `custom_generate`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spec_plugins.config import AssistantConfig
from spec_plugins.engine.builder import EngineBuilder, Resources
from spec_plugins.engine.inputs import PreparedCall
from spec_plugins.engine.support import DEFAULT_NEW_TOKENS
from spec_plugins.generate import report
from spec_plugins.generate.attentions import add_attentions
from spec_plugins.generate.output import OutputProcessor, has_observer
from spec_plugins.generate.prefill import CallPrefiller
from spec_plugins.generate.scheduler import ColumnScheduler
from spec_plugins.hf import caches, compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.plan import Feature
from spec_plugins.plugins.resolve import resolve
from spec_plugins.probe import Probe
from spec_plugins.runner.ranks import Ranks
from spec_plugins.sampling.processors import is_stateless
from spec_plugins.spec_decode.call import CallShape
from spec_plugins.spec_decode.media import MediaPrompt
from spec_plugins.stats import Speculation
from spec_plugins.target import reuse
from spec_plugins.target.sharded import ShardedTarget, follow
from spec_plugins.utils.references import reaches


class Decoding:
    """Serves one `generate`. Whisper's calls it once for each stretch of audio."""

    def __init__(
        self,
        traits: ModelTraits,
        config: AssistantConfig,
        arguments: Mapping[str, Any],
        settings: Any,
        resources: Resources,
        warn_once: Callable[[str], None],
    ) -> None:
        """Raises `UnsupportedError`, on every rank, if a drafter cannot serve. `arguments` are those of `generate`."""
        self.stats = Speculation()
        self._traits = traits
        self._config = config
        self._resources = resources
        self._warn_once = warn_once
        self._streamer = arguments.get("streamer")  # transformers does not hand it on
        self._cache_is_given = compat.given_cache(arguments) is not None
        self._shape = _call_shape(traits, arguments, settings)
        self._ranks = Ranks.of(traits.model)
        self._ranks_have_met = False  # until then, an error has to be sent to the workers, who wait for rank 0
        self._builder: EngineBuilder | None = self._new_builder()  # for the first stretch

    def run(self, generate: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Call `generate` with this as its decoding method."""
        try:
            if self._ranks is None:
                return generate(**arguments | {"custom_generate": self})
            with self._ranks.streaming(arguments) as own:
                return generate(**own | {"custom_generate": self})
        except BaseException as error:
            if self._ranks is not None and not self._ranks_have_met:  # the streamer, for one, raises on rank 0 alone
                self._ranks.share_error(error)
            raise
        finally:
            if self._builder is not None:
                self._builder.close()

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        inputs_tensor: Tensor,
        **model_kwargs: Any,
    ) -> Any:
        if (ranks := self._ranks) is not None:
            self._ranks_have_met = True
            ranks.on_driver(lambda: None)
        model_kwargs = compat.without_empty_media(model, model_kwargs)
        model_kwargs.pop("output_attentions", None)
        source = None
        if self._traits.is_encoder_decoder and self._shape.has_encoder_input:
            source = inputs_tensor.repeat_interleave(len(input_ids) // len(inputs_tensor), 0)
        call = PreparedCall(input_ids, model_kwargs, generation_config, logits_processor, stopping_criteria, source)
        builder = self._builder or self._new_builder()
        self._builder = None
        with closing(builder):
            model_kwargs, result = self._decode(builder, call)
        if ranks is not None:
            result = ranks.share_tensors(result, input_ids.device)
            vars(self.stats).update(ranks.share(vars(self.stats)))
            if call.params.do_sample:
                ranks.share_generators()
        if not generation_config.return_dict_in_generate:
            return result[0]
        output = compat.generate_output(model, model_kwargs, *result)
        if generation_config.output_attentions:  # only Whisper's word timestamps get this far
            add_attentions(model, call, output)
            self.stats.target_passes += 1
        return output

    @torch.no_grad()
    def _decode(self, builder: EngineBuilder, call: PreparedCall) -> tuple[dict[str, Any], tuple[Any, ...]]:
        """Return the model's inputs with the final cache, and what `OutputProcessor.finish` does, or () on a worker."""
        params = call.params
        stats = self.stats
        verifier = resolve(self._config, params.do_sample, self._resources.plugins)[1]
        returns_cache = self._cache_is_given or bool(call.generation_config.return_dict_in_generate)
        probe = builder.probe(call, reads_cache=self._cache_is_given and self._callbacks_hold_cache(call))
        stateful = (type(processor).__name__ for processor in call.processors if not is_stateless(processor))
        make_plan = partial(
            builder.plan,
            probe,
            batch_size=len(call.ids),
            returns_cache=returns_cache,
            ids_on_other_device=call.ids.device != self._traits.input_device,
            verifier=verifier,
            shares_noise=verifier.shares_noise and params.do_sample,
            stateful_processor=next(stateful, None),
            has_observer=has_observer(call.criteria, self._streamer),
        )
        prefilled = CallPrefiller(builder, probe, call, returns_cache, self._uses_prefixes(call, probe)).run(make_plan)
        plan = prefilled.plan
        target = prefilled.target
        with probe.noting_faults(), ExitStack() as stack:
            stack.callback(target.close, 0)  # the cache may be the caller's; the engine closes it if it gets that far
            if self._ranks is not None and not self._ranks.is_driver:
                follow(target, self._ranks)
                return prefilled.model_kwargs, ()
            if self._ranks is not None:
                target = stack.enter_context(ShardedTarget(target, self._ranks))
            rows = call.requests(prefilled.prompts, verifier)
            stats.origins += [row.origins for row in rows]
            stats.target_passes += 1
            report.note_paths(stats, plan, rows)
            if slowdown := builder.slowdown(plan):
                self._warn_once(slowdown)
            on_host = plan.allows(Feature.DEVICE_VERIFY)
            output = OutputProcessor(call, prefilled.hidden_states, self._streamer, on_host)
            lockstep = len(rows) == 1 or not plan.allows(Feature.RAGGED)
            scheduler = ColumnScheduler(rows, call.processors, output, lockstep, returns_cache)
            layers = sorted({*builder.layers, *range(len(prefilled.hidden_states))})
            vocab_size = len(prefilled.outputs[0].logits)
            with closing(builder.build(plan, scheduler, vocab_size, params.max_new_tokens, target, layers)) as engine:
                for row, num_cached in zip(rows, prefilled.num_cached, strict=True):
                    row.usage.num_cached = num_cached
                    scheduler.admit(row)
                engine.finish_prefills(prefilled.outputs)
                prefilled.outputs.clear()  # a long prompt's hidden states are large
                while engine.has_unfinished_requests:
                    engine.step()
            result = output.finish()
            report.note_counts(stats, call, rows, output.num_emitted)
            report.note_unused(stats, plan, builder.team, self._warn_once)
        return prefilled.model_kwargs, result

    def _callbacks_hold_cache(self, call: PreparedCall) -> bool:
        cache = caches.self_attention(call.model_kwargs[compat.CACHE_KEY])
        return reaches([*call.processors, *call.criteria, self._streamer], [cache, *cache.layers])

    def _uses_prefixes(self, call: PreparedCall, probe: Probe) -> bool:
        """A cache that the caller passes takes the prefix cache's place, and then only the drafts use that."""
        if not self._config.engine.prefix_cache or self._cache_is_given:
            return False
        traits = self._traits
        reason: str | None
        if traits.is_sharded or traits.is_offloaded:
            reason = "a change of its sharded or offloaded weights would not show"
        else:
            reason = reuse.unsupported_reason(traits, call, call.criteria.max_length)
        reason = reason or probe.verdict.whole_prompts
        if reason:
            self.stats.reasons["prefix_cache"] = reason
            self._warn_once(f"The target does not use the prefix cache: {reason}.")
        return not reason

    def _new_builder(self) -> EngineBuilder:
        return EngineBuilder.on_every_rank(self._traits, self._config, self._shape, self._resources, self.stats)


def _call_shape(traits: ModelTraits, arguments: Mapping[str, Any], settings: Any) -> CallShape:
    keys = ("inputs", traits.model.main_input_name, "inputs_embeds")
    given = [arguments[key].shape if arguments.get(key) is not None else None for key in keys]
    shape = next(filter(None, given), (1, 1))
    prompt_length = 1 if traits.is_encoder_decoder or len(shape) < 2 else shape[1]
    rows = shape[0] * (settings.num_return_sequences or 1)
    new_tokens = settings.max_new_tokens or max(DEFAULT_NEW_TOKENS, (settings.max_length or 0) - prompt_length)
    media = MediaPrompt.of(traits, arguments, settings.num_return_sequences or 1)
    return CallShape(rows, prompt_length, new_tokens, arguments.get("tokenizer"), any(given[:2]), media)
