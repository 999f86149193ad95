"""What speculation cannot serve exactly. Each check yields causes, worded to follow "does not serve"."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import Tensor
from transformers.generation import GenerationMode, UnbatchedClassifierFreeGuidanceLogitsProcessor

from spec_plugins.errors import UnsupportedError
from spec_plugins.hf import caches, code, compat, hooks
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.quantization import coupling

# These are not served when they are set to anything true.
_UNSERVED_SETTINGS = (
    "assistant_early_exit",
    "output_attentions",
    "prompt_lookup_num_tokens",
    "token_healing",
    "use_mtp",
)
_MODE_SETTINGS = ("num_beams", "num_beam_groups", "penalty_alpha", "dola_layers", "constraints", "force_words_ids")
DEFAULT_NEW_TOKENS = 20  # what transformers generates when it is given no length
_UNSERVED_ARGUMENTS = ("assistant_model", "custom_generate", "synced_gpus")
_GUIDANCE = UnbatchedClassifierFreeGuidanceLogitsProcessor
_STATIC = ("static", "sliding_window", "hybrid_chunked")  # values of cache_implementation


def check_supported(traits: ModelTraits, generate: Any, config: Any, arguments: dict[str, Any]) -> None:
    """Raise the first reason not to speculate. `arguments` are those of `generate` that are not settings."""
    causes = chain(
        _model(traits, generate),
        _caches(traits, config, arguments),
        _settings(config),
        _arguments(arguments),
        _weights(traits, config, arguments),
    )
    if cause := next(causes, None):
        raise UnsupportedError(f"Speculative decoding does not serve {cause}.")


def _model(traits: ModelTraits, generate: Any) -> Iterator[str]:
    model = traits.model
    name = traits.name
    if not compat.has_standard_loop(model, generate):
        yield f"{name}, which has a generate or a decoding loop of its own"
    if not traits.scores_blocks_causally:
        yield f"{name}, which scores a block of tokens differently from single ones"
    if compat.checkpoints_activations(model):
        yield "gradient checkpointing in training mode, which turns the cache off (call model.eval())"
    # peft lends the base model its own method for the length of a call when it prepends virtual tokens.
    if getattr(model.prepare_inputs_for_generation, "__self__", model) is not model:
        yield "peft prompt tuning or prefix tuning"
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in getattr(model, "peft_config", {}).values()):
        yield "peft activated LoRA (alora_invocation_tokens)"


def _settings(config: Any) -> Iterator[str]:
    for name in _UNSERVED_SETTINGS:
        if value := getattr(config, name, None):
            yield f"{name}={value!r}"
    if not isinstance(config.output_hidden_states, bool | None):
        yield "a choice of layers in output_hidden_states (pass True)"
    if config.is_assistant:
        yield "a model that is drafting as transformers' assistant_model"
    mode = config.get_generation_mode()
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        given = [f"{name}={value!r}" for name in _MODE_SETTINGS if (value := getattr(config, name)) not in (None, 1)]
        yield f"{mode.value.replace('_', ' ')} ({', '.join(given)})"
    if config.cache_implementation not in (None, "dynamic", *_STATIC):
        yield f"cache_implementation={config.cache_implementation!r}"


def _arguments(arguments: dict[str, Any]) -> Iterator[str]:
    for name in _UNSERVED_ARGUMENTS:
        if arguments.get(name) not in (None, False):
            yield f"the argument {name}"


def _weights(traits: ModelTraits, config: Any, arguments: dict[str, Any]) -> Iterator[str]:
    model = traits.model
    if traits.is_sharded:
        if compat.tensor_parallel_group(model) is None:
            yield "a target that is sharded over processes by anything but transformers' tensor-parallel plan"
        guides = any(isinstance(processor, _GUIDANCE) for processor in arguments.get("logits_processor") or ())
        if guides or config.guidance_scale not in (None, 1):
            yield "guidance_scale on a sharded target, since only rank 0 runs processors"
        if arguments.get("return_token_timestamps"):
            yield "return_token_timestamps on a sharded target, since no rank has every attention head"
    attention = "eager" if arguments.get("return_token_timestamps") else compat.attention_backend(model)
    if attention != "sdpa" and traits.has_llm_int8:
        yield f"LLM.int8 with {attention} attention, whose rounding a draft would move (load it with 'sdpa')"
    if cause := coupling.unsupported_reason(traits):
        yield cause


def _caches(traits: ModelTraits, config: Any, arguments: dict[str, Any]) -> Iterator[str]:
    given = compat.given_cache(arguments)
    if reason := traits.unsupported_cache_reason(given, static=config.cache_implementation in _STATIC):
        yield reason
    window = traits.shortest_window if given is None else caches.shortest_window(given)
    longest = _longest(config, arguments)
    if window and longest > window and not traits.masks_its_window:
        yield f"{traits.name} past sliding_window={window}, which its cache keeps to and its mask does not"
    if config.use_cache is False and (given is not None or _differs_without_cache(traits, config, longest)):
        yield "use_cache=False on a call whose output may depend on it (pass use_cache=True)"
    second_prefill = traits.boundaries(0).second_prefill_at
    if config.output_hidden_states and config.return_dict_in_generate and longest > second_prefill:
        yield f"output_hidden_states on {traits.name} past {second_prefill} positions, where it reads them all again"
    if config.output_hidden_states and config.return_dict_in_generate and traits.has_residual_streams:
        yield f"output_hidden_states on {traits.name}, which has several residual streams"
    if given is not None and (reason := caches.overflow_reason(given, traits.default_cache, longest - 1)):
        yield reason


def _differs_without_cache(traits: ModelTraits, config: Any, longest: int) -> bool:
    """Each step then reads all tokens anew: with the latest RoPE frequencies, and for their hidden states too."""
    is_plain_decoder = not (traits.is_encoder_decoder or traits.is_recurrent or traits.has_llm_int8)
    is_cut_by_cache = traits.shortest_window and not traits.masks_its_window
    is_known = is_plain_decoder and not (
        code.is_custom(traits.modules, traits.model) or any(hooks.user_hooks(traits.modules))
    )
    return not is_known or bool(is_cut_by_cache or config.output_hidden_states) or longest > traits.first_boundary


def _longest(config: Any, arguments: dict[str, Any]) -> int:
    """Return a bound on the positions that the call can reach."""
    ids = _prompt(arguments)
    cache = compat.given_cache(arguments)
    mask = arguments.get("attention_mask")
    if mask is not None:  # it covers the cache too
        start = mask.shape[-1]
    else:
        start = (1 if ids is None else ids.shape[1]) + (0 if cache is None else int(cache.get_seq_length()))
    if config.max_new_tokens:
        return start + config.max_new_tokens
    return max(config.max_length, start + DEFAULT_NEW_TOKENS)


def _prompt(arguments: dict[str, Any]) -> Tensor | None:
    keys = ("inputs_embeds", "inputs", "input_ids")
    return next((arguments[key] for key in keys if arguments.get(key) is not None), None)
