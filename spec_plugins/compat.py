"""Every use of transformers' private names, and every difference between its versions."""

import dataclasses
import inspect
import sys
from typing import Any

from torch import Tensor
from transformers import GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput

_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(GenerateDecoderOnlyOutput)}
CACHE_KEY = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"
CACHE_KEYS = ("cache", "past_key_values")  # what a caller may write

# In some supported version these mask a block wrongly, or fail on one. integration/test_architectures.py finds them.
_NO_BLOCKS = {"big_bird", "cpmant", "dory", "git", "megatron-bert", "prophetnet", "rembert", "roformer"}


def resolve_generation_config(model: Any, given: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The settings that `generate` will use, as a copy, and the keywords that are not settings."""
    return model._prepare_generation_config(given, **kwargs)


def keep_custom_keys(generation_config: Any) -> None:
    """Loading drops custom keys, the toggle among them, from a file that was saved with this flag set."""
    if generation_config._from_model_config:
        generation_config._from_model_config = False


def eos_tokens(generation_config: Any) -> frozenset[int]:
    tokens = generation_config._eos_token_tensor
    return frozenset(() if tokens is None else tokens.flatten().tolist())


def prefill(model: Any, ids: Tensor, generation_config: Any, model_kwargs: dict[str, Any]) -> Any:
    """Plain decoding's own pass over the prompt."""
    return model._prefill(ids, generation_config, model_kwargs)


def keeps_some_logits(model: Any) -> bool:
    return model._supports_logits_to_keep()


def has_standard_loop(model: Any, generate: Any) -> bool:
    """Whether `generate`, the model's plain one, runs the loop that ours reproduces."""
    innermost = inspect.unwrap(generate)  # through decorators and functools.wraps
    return getattr(innermost, "__func__", innermost) is inspect.unwrap(GenerationMixin.generate) and all(
        getattr(type(model), name) is getattr(GenerationMixin, name)
        for name in ("_sample", "_update_model_kwargs_for_generation")
    )


def scores_blocks_causally(model: Any) -> bool:
    """Whether several tokens in one pass get the logits that they would get one at a time."""
    text = model.config.get_text_config(decoder=True)
    looks_ahead = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    return model.config.model_type not in _NO_BLOCKS and getattr(text, "is_causal", True) and not looks_ahead


def masks_its_window(model: Any) -> bool:
    """Any config with `sliding_window` gets a windowed cache, whether or not the model's mask knows of a window."""
    sources = {sys.modules.get(kind.__module__) for module in model.modules() for kind in type(module).__mro__}
    masks = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")
    return any(hasattr(source, mask) for source in sources for mask in masks)


def context_length(model: Any) -> int:
    text = model.config.get_text_config(decoder=True)
    limits = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if limit and limit > 0), sys.maxsize)


def rope_switch(model: Any) -> tuple[str, int]:
    """The type of RoPE, and the length past which its frequencies depend on the last position of a pass."""
    parameters = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    switches = [("default", sys.maxsize)]
    for rope in (parameters, *(value for value in parameters.values() if isinstance(value, dict))):
        kind = rope.get("rope_type", "default")
        if "dynamic" in kind:
            switches.append((kind, context_length(model)))
        elif kind == "longrope":
            switches.append((kind, rope["original_max_position_embeddings"]))
    return min(switches, key=lambda switch: switch[1])


def uncompiled(model: Any) -> Any:
    """The model inside torch.compile's wrapper, whose `generate` is the one that runs."""
    return getattr(model, "_orig_mod", model)


def has_standard_cache(model: Any) -> bool:
    return model._supports_default_dynamic_cache() and not getattr(model, "_is_stateful", False)


def set_past_recording(layer: Any, active: bool) -> None:
    """While it records, a sliding-window layer keeps what leaves its window until the next `crop`."""
    layer.record_past = active


def generate_output(sequences: Tensor, scores: Any, logits: Any, cache: Any) -> Any:
    return GenerateDecoderOnlyOutput(sequences=sequences, scores=scores, logits=logits, **{CACHE_KEY: cache})
