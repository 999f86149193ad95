"""What speculation cannot serve exactly. Each check yields causes, worded to follow "does not serve"."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerationMode

from spec_plugins import caches, compat
from spec_plugins.errors import UnsupportedError
from spec_plugins.runner import PER_POSITION_INPUTS

# Settings and arguments that are not served when they are set to anything true.
_UNSERVED_SETTINGS = (
    "assistant_early_exit",
    "output_attentions",
    "output_hidden_states",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "token_healing",
    "use_mtp",
)
_MODE_SETTINGS = ("num_beams", "num_beam_groups", "penalty_alpha", "dola_layers", "constraints", "force_words_ids")
_DEFAULT_NEW_TOKENS = 20  # what transformers generates when it is given no length
_SERVED_ARGUMENTS = {
    "input_ids",
    "inputs",
    "logits_processor",
    "logits_to_keep",
    "negative_prompt_attention_mask",
    "negative_prompt_ids",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "tokenizer",
    "trust_remote_code",
    *PER_POSITION_INPUTS,
    *compat.CACHE_KEYS,
}


def check(model: Any, generate: Any, config: Any, arguments: dict[str, Any]) -> None:
    """Raise the first reason not to speculate. `arguments` are those of `generate` that are not settings."""
    causes = chain(
        _model(model, generate, arguments),
        _settings(config),
        _arguments(arguments),
        _weights(model),
        _lengths(model, _longest(config, arguments)),
    )
    if cause := next(causes, None):
        raise UnsupportedError(f"Speculative decoding does not serve {cause}.")


def _model(model: Any, generate: Any, arguments: dict[str, Any]) -> Iterator[str]:
    name = type(model).__name__
    if model.config.is_encoder_decoder:
        yield f"encoder-decoder models such as {name}"
    if not compat.has_standard_loop(model, generate):
        yield f"{name}, which has a generate or a decoding loop of its own"
    if cause := caches.obstacle(model, _cache(arguments)):
        yield cause
    if not compat.scores_blocks_causally(model):
        yield f"{name}, which scores a block of tokens differently from single ones"
    if model.training and model.is_gradient_checkpointing:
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
    if config.is_assistant:
        yield "a model that is drafting as transformers' assistant_model"
    mode = config.get_generation_mode()
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        given = [f"{name}={value!r}" for name in _MODE_SETTINGS if (value := getattr(config, name)) not in (None, 1)]
        yield f"{mode.value.replace('_', ' ')} ({', '.join(given)})"
    if (config.num_return_sequences or 1) > 1:
        yield f"num_return_sequences={config.num_return_sequences}"
    if config.use_cache is False:
        yield "use_cache=False (pass use_cache=True)"
    if config.cache_implementation not in (None, "dynamic"):
        yield f"cache_implementation={config.cache_implementation!r}"


def _arguments(arguments: dict[str, Any]) -> Iterator[str]:
    for name, value in arguments.items():
        if name not in _SERVED_ARGUMENTS and value is not None and value is not False:
            yield f"the argument {name}"
    ids = _prompt(arguments)
    if ids is not None and ids.dim() == 2 and len(ids) > 1:
        yield f"a batch of {len(ids)} prompts (the batch size must be 1)"


def _weights(model: Any) -> Iterator[str]:
    """Where activations are scaled over a whole pass, a rejected token moves the logits of the tokens before it."""
    quantization = getattr(model.config, "quantization_config", None)
    method = getattr(quantization, "quant_method", None)
    if quantization is not None and method != "bitsandbytes":
        yield f"a target quantized with {getattr(method, 'value', 'this quantization_config')}"
    for module in model.modules():
        kind = type(module)
        if kind.__name__ == "Linear8bitLt" and module.state.threshold > 0:
            yield "load_in_8bit with llm_int8_threshold above 0, where draft tokens move the logits before them"
        if kind.__module__.startswith("torch.ao.nn.quantized.dynamic"):
            yield "dynamic quantization, where draft tokens move the logits before them"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        sharded = any(hasattr(parameter, "device_mesh") for parameter in model.parameters())
        if sharded or (getattr(model, "tp_size", None) or 1) > 1:
            yield "a target that is sharded over several processes"


def _lengths(model: Any, longest: int) -> Iterator[str]:
    window = caches.window(model)
    if window and longest > window and not compat.masks_its_window(model):
        yield f"{type(model).__name__} past sliding_window={window}, which its cache keeps to and its mask does not"
    kind, limit = compat.rope_switch(model)
    if longest > limit:  # a block past it would move the logits of its first tokens
        yield f"{kind} RoPE in a call that may pass {limit} tokens (lower max_new_tokens)"


def _longest(config: Any, arguments: dict[str, Any]) -> int:
    """A bound on the positions that the call can reach."""
    ids, cache, mask = _prompt(arguments), _cache(arguments), arguments.get("attention_mask")
    if mask is not None:  # it covers the cache too
        start = mask.shape[-1]
    else:
        start = (1 if ids is None else ids.shape[-1]) + (0 if cache is None else cache.get_seq_length())
    if config.max_new_tokens:
        return start + config.max_new_tokens
    return max(config.max_length, start + _DEFAULT_NEW_TOKENS)


def _prompt(arguments: dict[str, Any]) -> Tensor | None:
    return next((arguments[key] for key in ("inputs", "input_ids") if arguments.get(key) is not None), None)


def _cache(arguments: dict[str, Any]) -> Any:
    return next((arguments[key] for key in compat.CACHE_KEYS if arguments.get(key) is not None), None)
