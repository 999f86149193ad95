"""The decoding method that `generate` is given as `custom_generate`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from spec_plugins.config import AssistantConfig
from spec_plugins.engine.builder import EngineBuilder, Resources
from spec_plugins.generate.call import GenerateCall
from spec_plugins.hf import compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.plugins.resolve import resolve
from spec_plugins.request import SamplingParams
from spec_plugins.runner.prefill import ModelInputs
from spec_plugins.runner.ranks import Ranks
from spec_plugins.spec_decode.call import CallShape
from spec_plugins.stats import Speculation


class Decoding:
    """Serves one `generate`. Whisper's calls it once for each stretch of audio."""

    def __init__(
        self,
        traits: ModelTraits,
        config: AssistantConfig,
        arguments: Mapping[str, Any],
        num_return_sequences: int,
        resources: Resources,
        warn_once: Callable[[str], None],
    ) -> None:
        """Raises `UnsupportedError`, on every rank, if a drafter cannot serve. `arguments` are those of `generate`."""
        self.stats = Speculation()
        self._traits, self._config, self._resources, self._warn_once = traits, config, resources, warn_once
        self._streamer = arguments.get("streamer")  # transformers does not hand it on
        self._cache_is_given = compat.given_cache(arguments) is not None
        self._shape = _call_shape(traits, arguments, num_return_sequences)
        self._ranks = Ranks.of(traits.model)
        self._ranks_have_met = False
        self._builder: EngineBuilder | None = self._new_builder()  # for the first stretch

    def run(self, generate: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Call `generate` with this as its decoding method."""
        try:
            if self._ranks is None:
                return generate(**arguments | {"custom_generate": self})
            with self._ranks.streaming(arguments) as own:
                return generate(**own | {"custom_generate": self})
        except BaseException as error:
            if self._ranks is not None and not self._ranks_have_met:  # as from the streamer, which only rank 0 has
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
        ranks, returns_dict = self._ranks, bool(generation_config.return_dict_in_generate)
        if ranks is not None:
            self._ranks_have_met = True
            ranks.on_driver(lambda: None)
        inputs = ModelInputs(input_ids, model_kwargs, generation_config)
        params = SamplingParams.from_hf(inputs, stopping_criteria)
        copies = len(input_ids) // len(inputs_tensor)
        has_encoder_input = self._traits.is_encoder_decoder and self._shape.has_encoder_input
        builder, self._builder = self._builder or self._new_builder(), None
        try:
            model_kwargs, result = GenerateCall(
                traits=self._traits,
                inputs=inputs,
                params=params,
                processors=logits_processor,
                criteria=stopping_criteria,
                streamer=self._streamer,
                encoder_inputs=inputs_tensor.repeat_interleave(copies, 0) if has_encoder_input else None,
                returns_cache=self._cache_is_given or returns_dict,
                verifier=resolve(self._config, params.do_sample, self._resources.plugins)[1],
                builder=builder,
                ranks=ranks,
                stats=self.stats,
                warn_once=self._warn_once,
            ).run()
        finally:
            builder.close()
        if ranks is not None:
            result = ranks.share_tensors(result, input_ids.device)
            vars(self.stats).update(ranks.share(vars(self.stats)))
            if params.do_sample:
                ranks.share_generators()
        return compat.generate_output(model, model_kwargs, *result) if returns_dict else result[0]

    def _new_builder(self) -> EngineBuilder:
        build = partial(EngineBuilder, self._traits, self._config, self._shape, self._resources, self.stats)
        return build() if self._ranks is None else self._ranks.on_driver(build) or build(drafts_here=False)


def _call_shape(traits: ModelTraits, arguments: Mapping[str, Any], num_return_sequences: int) -> CallShape:
    keys = ("inputs", traits.model.main_input_name, "inputs_embeds")
    given = [arguments[key].shape if arguments.get(key) is not None else None for key in keys]
    shape = next(filter(None, given), (1, 1))
    prompt_length = 1 if traits.is_encoder_decoder or len(shape) < 2 else shape[1]
    return CallShape(shape[0] * num_return_sequences, prompt_length, arguments.get("tokenizer"), any(given[:2]))
