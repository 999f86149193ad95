"""What an architecture does that matters to speculation, read from its config, its signature and its modules.

integration/test_architectures.py holds these rules against every model of the installed transformers.
"""

import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import nn

from spec_plugins.hf import caches, compat

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
TOKEN_TYPES = ("token_type_ids", "moe_mm_token_type_ids", "mm_token_type_ids")

# In some supported version of transformers these score a block differently from single tokens, or fail on one.
_NO_BLOCKS = {
    *("big_bird", "cpmant", "dory", "git", "megatron-bert", "prophetnet", "rembert", "roformer"),
    *("nllb-moe", "switch_transformers"),  # an expert takes only so many tokens of a pass
}
_NO_ROLLBACK = {"recurrent_gemma", "zamba", "zaya"}  # they do not record their states, or keep them on the model
_RELATIVE = {"bloom", "mt5", "t5", "umt5"}  # they take no position ids, and left padding moves nothing in them
_USES_CACHE_LENGTH = {"llama4", "llama4_text"}  # they take position ids, but scale attention by the cache's length
_NOISE = ("p", "jitter_noise")
_MODALITIES = ("image", "video", "audio")


@dataclass(frozen=True)
class Boundaries:
    """The cache lengths that no block may cross, because the model changes its positions' encoding there."""

    lengths: list[int]
    single_steps_from: int  # dynamic RoPE has new frequencies at every position from this length on
    second_prefill_at: int  # Phi-3 drops its cache at this length, and prefills the whole sequence again

    def lie_within(self, start: int, stop: int) -> bool:
        return stop > self.single_steps_from or any(start <= length < stop for length in self.lengths)

    def lie_before(self, length: int) -> bool:
        return min(self.lengths) < length

    def max_query_len(self, cached: int) -> int:
        if cached >= self.single_steps_from or cached == self.second_prefill_at:
            return 1
        return min((length - cached for length in self.lengths if length > cached), default=sys.maxsize)


def is_llm_int8(module: nn.Module) -> bool:
    """peft's wrapper around such a layer has the same class name, in another package."""
    return type(module).__name__ == "Linear8bitLt" and type(module).__module__.startswith("bitsandbytes")


@cache
def _reads_layer_types(module_name: str) -> bool:
    try:
        return "layer_types" in inspect.getsource(sys.modules[module_name])
    except (KeyError, OSError, TypeError):
        return False


class ModelTraits:
    """Computes each trait once. A user may change a model between calls, so each call makes a new instance."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.name = type(model).__name__
        self.is_encoder_decoder: bool = model.config.is_encoder_decoder
        prefix = "decoder_" if self.is_encoder_decoder else ""
        self.mask_key = f"{prefix}attention_mask"
        self.position_key = f"{prefix}position_ids"

    @cached_property
    def config(self) -> Any:
        """The decoder's config. Where layers differ in a setting, it has the first layer's."""
        return compat.first_layer_config(self.model.config.get_text_config(decoder=True))

    @cached_property
    def forward_arguments(self) -> set[str]:
        return set(inspect.signature(self.model.forward).parameters)

    @cached_property
    def tower(self) -> Any:
        """The module that holds a decoder's layers. In a multimodal model it is the text model, beside the encoders."""
        base = getattr(self.model, "base_model", None)
        return getattr(base, "language_model", base)

    @cached_property
    def is_multimodal(self) -> bool:
        return hasattr(getattr(self.model, "base_model", None), "language_model")

    @cached_property
    def dtype(self) -> torch.dtype:
        """That of the text model. A multimodal model's encoders may have another."""
        return (self.tower if self.is_multimodal else self.model).dtype

    @cached_property
    def media_arguments(self) -> set[str]:
        """The arguments of a multimodal model that carry or describe images and sounds."""
        if not self.is_multimodal:
            return set()
        named = self.forward_arguments | set(inspect.signature(self.model.base_model.forward).parameters)
        return named - set(inspect.signature(self.tower.forward).parameters) - {"labels", "logits_to_keep"}

    @cached_property
    def modules(self) -> list[nn.Module]:
        return list(self.model.modules())

    @cached_property
    def decoder_modules(self) -> list[nn.Module]:
        """The modules that run for each new token, which an encoder's do not."""
        encoder = set(self.model.get_encoder().modules()) if self.is_encoder_decoder else set()
        return [module for module in self.modules if module not in encoder]

    @cached_property
    def step_modules(self) -> list[nn.Module]:
        """The same, less the encoders of a multimodal model."""
        if not self.is_multimodal:
            return self.decoder_modules
        encoders = set(self.model.base_model.modules()) - set(self.tower.modules())
        return [module for module in self.decoder_modules if module not in encoders]

    @cached_property
    def parameters(self) -> list[nn.Parameter]:
        return list({id(parameter): parameter for _, parameter in self._placed_parameters}.values())

    @cached_property
    def devices(self) -> list[torch.device]:
        """The devices on which the layers run, in order. An offloaded layer's weights are elsewhere."""
        devices = []
        for module, parameter in self._placed_parameters:
            runs_on = getattr(vars(module).get("_hf_hook"), "execution_device", None) if parameter.is_meta else None
            devices.append(parameter.device if runs_on is None else torch.device(runs_on))
        return [device for device in dict.fromkeys(devices) if device.type != "meta"]

    @cached_property
    def input_device(self) -> torch.device:
        device = self.model.device
        return device if device.type != "meta" else next(iter(self.devices), torch.device("cpu"))

    @cached_property
    def is_offloaded(self) -> bool:
        return any(parameter.is_meta for parameter in self.parameters)

    @cached_property
    def is_sharded(self) -> bool:
        """Whether a pass needs other processes."""
        return compat.is_sharded(self.model) or any(hasattr(weight, "device_mesh") for weight in self.parameters)

    @property
    def is_whole_on_cpu(self) -> bool:
        return [device.type for device in self.devices] == ["cpu"] and not (self.is_offloaded or self.is_sharded)

    @cached_property
    def has_llm_int8(self) -> bool:
        return any(map(is_llm_int8, self.modules))

    @cached_property
    def has_experts(self) -> bool:
        return any("expert" in name for module in self.modules for name in module._modules)

    @cached_property
    def has_forward_hooks(self) -> bool:
        return compat.has_global_hooks() or any(map(compat.forward_hooks, self.modules))

    @cached_property
    def has_dropout(self) -> bool:
        """Whether a module in training mode has a dropout rate or a jitter above zero."""
        settings = (setting for module in self.modules if module.training for setting in vars(module).items())
        return any(isinstance(rate, float) and rate > 0 for name, rate in settings if name in _NOISE or "drop" in name)

    @cached_property
    def has_adapters_by_row(self) -> bool:
        """Whether peft's hooks hand the layers a value for each row, as they do for `adapter_names`."""
        hooks = (hook for module in self.modules for hook in list(module._forward_pre_hooks.values()))
        return any(str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("peft.") for hook in hooks)

    @cached_property
    def placeholders(self) -> frozenset[int]:
        """The tokens that stand in a prompt for an image, a video or a sound."""
        names = (f"{kind}_token_{suffix}" for kind in _MODALITIES for suffix in ("id", "index"))
        tokens = (getattr(self.model.config, name, None) for name in names)
        return frozenset(token for token in tokens if isinstance(token, int))

    @cached_property
    def default_cache(self) -> Any:
        """The empty self-attention cache that `generate` would make. Read it, and never fill it."""
        return caches.default(self.model)

    @cached_property
    def is_recurrent(self) -> bool:
        return caches.is_recurrent(self.default_cache)

    @cached_property
    def is_hybrid(self) -> bool:
        """Whether it mixes attention layers with recurrent ones in such a way that each row can have its own length."""
        return caches.is_hybrid(self.default_cache) and self.supports_ragged_rows and not self.is_encoder_decoder

    @cached_property
    def index_group_sizes(self) -> frozenset[int]:
        """How many tokens a candidate of its sparse attention's indexer stands for. Empty if it has no indexer."""
        if not caches.is_compressed(self.default_cache):
            return frozenset()
        rates = getattr(self.config, "compress_rates", None) or {}
        sizes = (getattr(self.config, name, None) for name in ("index_group_size", "index_block_size"))
        return frozenset(filter(None, (*sizes, rates.get("compressed_sparse_attention"))))

    @cached_property
    def cache_windows(self) -> dict[int, int | None]:
        """Each layer's sliding window in the default cache."""
        return caches.windows(self.default_cache)

    @cached_property
    def shortest_window(self) -> int | None:
        return caches.shortest_window(self.default_cache)

    @cached_property
    def masks_its_window(self) -> bool:
        """Any config with `sliding_window` gets a windowed cache, whether or not the model's mask has a window."""
        sources = {sys.modules.get(base.__module__) for kind in set(map(type, self.modules)) for base in kind.__mro__}
        masks = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")
        return any(hasattr(source, mask) for source in sources for mask in masks)

    @cached_property
    def ignores_layer_types(self) -> bool:
        """Whether the config's `layer_types` shapes its cache, while all layers get one mask, as in Mistral."""
        kinds = set(getattr(self.config, "layer_types", None) or ())
        window = getattr(self.config, "sliding_window", None)
        if kinds <= {SLIDING_ATTENTION if window else FULL_ATTENTION} or not self.masks_its_window:
            return False
        files = {kind.__module__ for kind in set(map(type, self.decoder_modules))}
        return not any(map(_reads_layer_types, files))

    @cached_property
    def mask_windows(self) -> dict[str, int | None]:
        """For each layer type, how far back its mask lets a query see."""
        window = self.shortest_window if self.shortest_window and self.masks_its_window else None
        kinds = getattr(self.config, "layer_types", None) or [SLIDING_ATTENTION if window else FULL_ATTENTION]
        return {kind: window if kind == SLIDING_ATTENTION else None for kind in kinds}

    @property
    def scores_blocks_causally(self) -> bool:
        """Whether several tokens in one pass get the logits that they would get one at a time."""
        looks_ahead = getattr(self.config, "use_bidirectional_attention", None) in (True, "all")
        return not self._model_types & _NO_BLOCKS and getattr(self.config, "is_causal", True) and not looks_ahead

    @property
    def borrows_encoder(self) -> bool:
        """Whether it is a decoder alone that attends to another model's encoder, as Distil-Whisper's is."""
        return not self.is_encoder_decoder and "encoder_outputs" in self.forward_arguments

    @property
    def takes_position_ids(self) -> bool:
        return self.position_key in self.forward_arguments

    @property
    def supports_ragged_rows(self) -> bool:
        """Whether a row gets the same logits wherever in the cache its block is written."""
        placed = self.takes_position_ids or self.model.config.model_type in _RELATIVE
        return placed and self.mask_key in self.forward_arguments and not self._model_types & _USES_CACHE_LENGTH

    @property
    def has_standard_masks(self) -> bool:
        """Whether each layer gets the mask of its type, as transformers makes it."""
        mask_function = compat.mask_function(self.model)
        has_own_mask = mask_function and not str(getattr(mask_function, "__module__", "")).startswith("transformers.")
        return not (self.ignores_layer_types or has_own_mask) and compat.prepares_inputs_as_its_class(self.model)

    @property
    def supports_4d_masks(self) -> bool:
        """Whether a 4D mask and position ids are all that the model needs to know of where its tokens lie."""
        biased = getattr(self.config, "alibi", False) or getattr(self.config, "attention_chunk_size", None)
        placed = self.supports_ragged_rows and "position_ids" in self.forward_arguments
        known_layers = set(self.mask_windows) <= {FULL_ATTENTION, SLIDING_ATTENTION}
        known_layers = known_layers and self.has_standard_masks
        return placed and not biased and known_layers and compat.supports_static_shapes(self.model)

    @cached_property
    def max_length_with_gaps(self) -> int:
        """The cache length up to which masked positions inside a row change nothing.

        Windows and attention biases count them as distance.
        """
        if not self._ropes or getattr(self.config, "alibi", False):
            return 0
        limits = (getattr(self.config, name, None) for name in ("sliding_window", "attention_chunk_size"))
        return min(limit or sys.maxsize for limit in (*limits, self.shortest_window))

    @property
    def max_dense_length(self) -> int:
        """Past so many keys, Doge attends to the top ones, and breaks ties among them by the shape of the pass."""
        return getattr(self.config, "keep_window_size", None) or sys.maxsize

    @cached_property
    def context_length(self) -> int:
        names = ("max_position_embeddings", "max_target_positions", "max_seq_len")
        limits = (getattr(self.config, name, None) for name in names)
        return next((limit for limit in limits if limit and limit > 0), sys.maxsize)

    @property
    def first_boundary(self) -> int:
        """How many tokens the model reads with one set of RoPE frequencies, within its context."""
        return min([self.context_length, *self.boundaries(0).lengths])

    def boundaries(self, position_offset: int) -> Boundaries:
        """Return the boundaries for rows whose highest position id is `position_offset` past its cache index."""
        context = self.context_length
        kinds = [(rope.get("rope_type", "default"), rope) for rope in self._ropes]
        # These two take their frequencies from a pass's last position, so a block that crosses moves earlier logits.
        dynamic = context - position_offset if any("dynamic" in kind for kind, _ in kinds) else sys.maxsize
        long = [
            rope["original_max_position_embeddings"] - position_offset for kind, rope in kinds if kind == "longrope"
        ]
        second_prefill = getattr(self.model.config, "original_max_position_embeddings", None) or sys.maxsize
        # Plain decoding may stop short of the end of a position table.
        table_ends = [] if kinds else [context, context - position_offset]
        return Boundaries([dynamic, second_prefill, *long, *table_ends], dynamic, second_prefill)

    @property
    def has_residual_streams(self) -> bool:
        """Whether a token has several hidden states between two layers, as with hyper-connections."""
        return any(getattr(self.config, name, None) for name in ("hc_mult", "hc_count"))

    @cached_property
    def hidden_state_kwargs(self) -> dict[str, bool]:
        """The keywords that ask for hidden states. Qwen4's heads read the last one before its streams are mixed."""
        mixes = self.has_residual_streams and hasattr(self.model.get_decoder(), "hyper_connection_mixer")
        return {"output_hidden_states": True} | ({"tie_last_hidden_states": False} if mixes else {})

    def without_losses(self, model_kwargs: Mapping[str, Any]) -> dict[str, bool]:
        """Return the keywords that turn off a mixture's balancing loss, which takes only plain decoding's masks."""
        name = "output_router_logits"
        return {name: False} if model_kwargs.get(name) or getattr(self.config, name, False) else {}

    def unsupported_cache_reason(self, given: Any = None, static: bool = False) -> str | None:
        """Return why the `given` cache, or the one that `generate` would make, cannot be rolled back."""
        if not compat.has_standard_cache(self.model) or self._model_types & _NO_ROLLBACK:
            return f"{self.name}, whose state transformers {compat.VERSION} cannot roll back"
        return caches.unsupported_reason(self.model, self.default_cache if given is None else given, static)

    @cached_property
    def _placed_parameters(self) -> list[tuple[nn.Module, nn.Parameter]]:
        return [
            (module, parameter)
            for module in self.modules
            for parameter in module._parameters.values()
            if parameter is not None
        ]

    @cached_property
    def _ropes(self) -> list[dict[str, Any]]:
        """The settings for rotary embeddings, one for each layer type."""
        settings = getattr(self.config, "rope_parameters", None)
        return [settings, *(value for value in settings.values() if isinstance(value, dict))] if settings else []

    @property
    def _model_types(self) -> set[str]:
        return {self.model.config.model_type, self.config.model_type}
