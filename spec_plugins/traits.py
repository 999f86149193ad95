"""What an architecture does that matters to speculation, read from its config and its signature.

integration/test_architectures.py holds these rules against every model of the installed transformers.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from spec_plugins import compat

# In some supported version these score a block differently from single tokens, or fail on one.
_NO_BLOCKS = {
    *("big_bird", "cpmant", "dory", "git", "megatron-bert", "prophetnet", "rembert", "roformer"),
    *("nllb-moe", "switch_transformers"),  # an expert takes only so many tokens of a pass
}
_NO_ROLLBACK = {"recurrent_gemma", "zamba", "zaya"}  # they do not record their states, or keep them on the model
_RELATIVE = {"bloom", "mt5", "t5", "umt5"}  # they take no position ids, and left padding moves nothing in them
_COUNTS_COLUMNS = {"llama4", "llama4_text"}  # they take position ids, but scale attention by the cache's length
TOKEN_TYPES = ("token_type_ids", "moe_mm_token_type_ids", "mm_token_type_ids")
_MODALITIES = ("image", "video", "audio")


def text_config(model: Any) -> Any:
    """Return the decoder's config. Where layers differ in a setting, it has the first layer's."""
    return compat.first_layer_config(model.config.get_text_config(decoder=True))


def takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def without_losses(model: Any, inputs: Mapping[str, Any]) -> dict[str, bool]:
    """Return the keywords that turn off a mixture's balancing loss, which takes only the masks of plain decoding."""
    name = "output_router_logits"
    return {name: False} if inputs.get(name) or getattr(text_config(model), name, False) else {}


def mask_key(model: Any) -> str:
    return "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"


def position_key(model: Any) -> str:
    return "decoder_position_ids" if model.config.is_encoder_decoder else "position_ids"


def input_device(model: Any) -> torch.device:
    """Where the first layer runs. An offloaded one's weights are elsewhere."""
    return model.device if model.device.type != "meta" else next(iter(devices(model)), torch.device("cpu"))


def devices(model: Any) -> list[torch.device]:
    """Those on which the model's layers run, in order."""
    found = []
    for module in model.modules():
        runs_on = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
        for parameter in module.parameters(recurse=False):
            found.append(torch.device(runs_on) if parameter.is_meta and runs_on is not None else parameter.device)
    return [device for device in dict.fromkeys(found) if device.type != "meta"]


def is_offloaded(model: Any) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


def stepped_modules(model: Any) -> Iterator[nn.Module]:
    """The modules that run for each new token, which an encoder's do not."""
    once = set(model.get_encoder().modules()) if model.config.is_encoder_decoder else set()
    return (module for module in model.modules() if module not in once)


def has_experts(model: Any) -> bool:
    return any("expert" in name for module in model.modules() for name in module._modules)


def placeholders(model: Any) -> frozenset[int]:
    """The tokens that stand in a prompt for an image, a video or a sound."""
    names = (f"{kind}_token_{suffix}" for kind in _MODALITIES for suffix in ("id", "index"))
    return frozenset(token for name in names if isinstance(token := getattr(model.config, name, None), int))


def scores_blocks_causally(model: Any) -> bool:
    """Whether several tokens in one pass get the logits that they would get one at a time."""
    text = text_config(model)
    looks_ahead = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    return not _types(model) & _NO_BLOCKS and getattr(text, "is_causal", True) and not looks_ahead


def keeps_its_state_in_the_cache(model: Any) -> bool:
    return compat.has_standard_cache(model) and not _types(model) & _NO_ROLLBACK


def masks_its_window(model: Any) -> bool:
    """Any config with `sliding_window` gets a windowed cache, whether or not the model's mask knows of a window."""
    sources = {sys.modules.get(kind.__module__) for module in model.modules() for kind in type(module).__mro__}
    masks = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")
    return any(hasattr(source, mask) for source in sources for mask in masks)


def takes_ragged_rows(model: Any) -> bool:
    """Whether a row gets the same logits wherever in the cache it lies."""
    placed = takes(model, position_key(model)) or model.config.model_type in _RELATIVE
    return placed and takes(model, mask_key(model)) and not _types(model) & _COUNTS_COLUMNS


def takes_a_ready_mask(model: Any) -> bool:
    """Whether a 4D mask and position ids are all that the model needs to know of where its tokens lie."""
    text = text_config(model)
    biased = getattr(text, "alibi", False) or getattr(text, "attention_chunk_size", None)
    placed = takes_ragged_rows(model) and takes(model, "position_ids")
    return placed and not biased and compat.takes_static_shapes(model)


def ignores_gaps_up_to(model: Any) -> int:
    """Up to how many columns masked ones inside a row change nothing. Windows and biases count them as distance."""
    text = text_config(model)
    if not _ropes(model) or getattr(text, "alibi", False):
        return 0
    return min(getattr(text, name, None) or sys.maxsize for name in ("sliding_window", "attention_chunk_size"))


def attends_densely_up_to(model: Any) -> int:
    """Past so many keys, Doge attends to the top ones, and breaks ties among them by the shape of the pass."""
    return getattr(text_config(model), "keep_window_size", None) or sys.maxsize


def context_length(model: Any) -> int:
    names = ("max_position_embeddings", "max_target_positions", "max_seq_len")
    limits = (getattr(text_config(model), name, None) for name in names)
    return next((limit for limit in limits if limit and limit > 0), sys.maxsize)


def draft_context(model: Any) -> int:
    """How much a draft model is shown: no more than it reads with one set of frequencies."""
    return min([context_length(model), *breaks(model, 0).columns])


@dataclass(frozen=True)
class Breaks:
    """Where a block must end, as numbers of columns in the cache."""

    columns: list[int]
    single_steps_from: int  # dynamic RoPE has new frequencies at every position from here on
    rebuild: int  # Phi-3 reads the whole sequence again here


def breaks(model: Any, lead: int) -> Breaks:
    """For rows whose highest position is `lead` ahead of its column."""
    ropes, context = _ropes(model), context_length(model)
    kinds = [(rope.get("rope_type", "default"), rope) for rope in ropes]
    # These two take their frequencies from a pass's last position, so a block that crosses would move earlier logits.
    dynamic = context - lead if any("dynamic" in kind for kind, _ in kinds) else sys.maxsize
    long = [rope["original_max_position_embeddings"] - lead for kind, rope in kinds if kind == "longrope"]
    rebuild = getattr(model.config, "original_max_position_embeddings", None) or sys.maxsize
    table_ends = [] if ropes else [context, context - lead]  # plain decoding may stop short of them, so a block must
    return Breaks([dynamic, rebuild, *long, *table_ends], dynamic, rebuild)


def _ropes(model: Any) -> list[dict[str, Any]]:
    """The model's settings for rotary embeddings, one for each type of layer."""
    parameters = getattr(text_config(model), "rope_parameters", None)
    return [parameters, *(value for value in parameters.values() if isinstance(value, dict))] if parameters else []


def _types(model: Any) -> set[str]:
    return {model.config.model_type, text_config(model).model_type}
