"""When a prompt's tokens alone decide its keys, so that it can be read in chunks, shared or cached."""

import hashlib
import json
import platform
import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from importlib.metadata import distributions
from typing import Any

import torch
from transformers import DynamicCache

from spec_plugins.config import EngineConfig
from spec_plugins.errors import ConfigError
from spec_plugins.hf import code, compat, fingerprints
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import native
from spec_plugins.runner.prefill import ModelInputs
from spec_plugins.utils import files

_PLAIN_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", compat.CACHE_KEY}
_LIBRARIES = re.compile(  # whose versions may decide a key's bits
    "accelerate|bitsandbytes|causal.conv1d|fla.*|kernels|llvmlite|nvidia.*|peft|torch.*|transformers|triton"
)


def model_key(traits: ModelTraits, engine: EngineConfig, layers: Sequence[int]) -> Hashable:
    """Return the target's name in the prefix cache. `layers` are the hidden states that its drafters read."""
    device = traits.input_device
    autocast = compat.is_autocast(device) and torch.get_autocast_dtype(device.type)
    settings = frozenset(code.facts(traits)), autocast, replace(engine, prefix_cache=True), tuple(layers)
    return fingerprints.exact(traits.model), hash(settings)


def lasting_model_key(traits: ModelTraits, engine: EngineConfig, layers: Sequence[int]) -> str:
    """Return a name that another process gives only to the same weights, settings, code and hardware."""
    if traits.is_offloaded:
        raise ConfigError("The prefix cache cannot be kept on disk: the target is offloaded.")
    model = traits.model
    devices = {weight.device for weight in model.parameters() if weight.is_cuda}
    hardware = (
        platform.machine(),
        native.cpu(),
        torch.backends.cpu.get_cpu_capability(),
        sorted(map(torch.cuda.get_device_name, devices)),
    )
    versions = sorted(
        (package.name, package.version) for package in distributions() if _LIBRARIES.fullmatch(str(package.name))
    )
    config = model.config.to_json_string(use_diff=False).replace(json.dumps(model.name_or_path), "")
    settings = config, repr(model), compat.attention_backend(model), replace(engine, prefix_cache=True), tuple(layers)
    precision = torch.get_float32_matmul_precision(), compat.is_autocast(traits.input_device)
    facts = fingerprints.lasting(model), settings, precision, files.source_digest(""), versions, hardware
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def unsupported_reason(traits: ModelTraits, inputs: ModelInputs, max_length: int) -> str | None:
    return _model_reason(traits) or _inputs_reason(traits, inputs, max_length)


def _model_reason(traits: ModelTraits) -> str | None:
    """Return why what the model has cached of a prefix may not be what it would compute for a longer prompt."""
    if traits.is_encoder_decoder:
        return "the model has an encoder"
    if traits.is_recurrent and not traits.is_hybrid:
        return "the model has compressed layers, only recurrent ones, or ones that also attend"
    if traits.has_llm_int8:
        return "LLM.int8 picks a prompt's outliers from all of it"
    if any(map(compat.forward_hooks, traits.modules)) or compat.has_global_hooks(count_observers=False):
        return "the model has forward hooks, which may change its keys"
    if code.is_custom(traits.modules, traits.model):
        return "the model runs code that is no library's, and may keep state"
    return None


def _inputs_reason(traits: ModelTraits, inputs: ModelInputs, max_length: int) -> str | None:
    """Return why the tokens of `inputs` do not alone decide their keys, or why a prefix cannot be put in."""
    given: dict[str, Any] = {name: value for name, value in inputs.model_kwargs.items() if value is not None}
    if others := given.keys() - _PLAIN_INPUTS:
        return f"the call passes {min(others)} to the model"
    if type(given.get(compat.CACHE_KEY)) is not DynamicCache or inputs.past_length:
        return "the call has a static cache, or one of its own"
    if inputs.generation_config.prefill_chunk_size:  # some versions of transformers then read the prefix again
        return "the call sets prefill_chunk_size"
    if max_length > traits.first_boundary:
        return "the call may reach a change of RoPE frequencies"
    mask = given.get("attention_mask", torch.ones_like(inputs.ids)).long()
    if mask.shape != inputs.ids.shape or (mask.diff() < 0).any() or not mask[:, -1].all():
        return "the attention mask hides more than left padding"
    if traits.is_recurrent and not mask.all():
        return "padding passes through the model's recurrent layers"
    positions = given.get("position_ids", torch.arange(mask.shape[1], device=mask.device))
    # A vision-language model has several axes of positions, which agree on text.
    if ((positions + 1 - mask.cumsum(1)) * mask).any():
        return "the positions do not count each row's own tokens"
    return None
