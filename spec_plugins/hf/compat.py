"""transformers' private names, and the differences between its versions."""

import copy
import dataclasses
import inspect
import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria, activations, masking_utils
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module, sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from spec_plugins.errors import ConfigError

VERSION = transformers.__version__
_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(GenerateDecoderOnlyOutput)}
CACHE_KEY = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"
CACHE_KEYS = ("cache", "past_key_values", "cache_params")  # what a caller may write
PASS_MODULES = activations, masking_utils, sdpa_attention  # the files that every model's pass goes through

StateName = tuple[str, int]  # "conv_states" or "recurrent_states", and which of a layer's it is

# These call the standard `generate`, once or several times, and pass on the keywords that they do not know.
_OUTER_LOOPS = {"WhisperGenerationMixin.generate"}


def resolve_generation_config(model: Any, given: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The settings that `generate` will use, as a copy, and the keywords that are not settings."""
    return model._prepare_generation_config(given, **kwargs)


def default_settings() -> dict[str, Any]:
    """Return each setting of `generate` with the value that it has if no config gives one."""
    blank = transformers.GenerationConfig()
    names = (name for name in vars(blank) if not name.startswith("_") and name != "transformers_version")
    return dict.fromkeys(names) | blank._get_default_generation_params()


def without_empty_media(model: Any, model_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Drop what a multimodal model is given even for text alone, and which then means what its absence does."""
    kept = {name: value for name, value in model_kwargs.items() if name != "mm_encoder_outputs" or value}
    is_multimodal = model.config.get_text_config(decoder=True) is not model.config
    if model.config.is_encoder_decoder or not is_multimodal or model.training:  # some insist on the types in training
        return kept
    tensors = {name for name, value in kept.items() if isinstance(value, Tensor | Mapping | list | tuple)}
    types = {name for name in tensors if name.endswith("token_type_ids")}
    if tensors - types - {"attention_mask", "position_ids"} or any(kept[name].any() for name in types):
        return kept
    if getattr(kept.get("position_ids"), "ndim", 0) == 3:  # Qwen-VL's axes, which agree on text
        differences = (kept["position_ids"] != kept["position_ids"][0]).any(0)
        mask = kept.get("attention_mask")
        if not (differences if mask is None else differences * mask[:, -differences.shape[1] :]).any():
            kept["position_ids"] = kept["position_ids"][0]
    return {name: value for name, value in kept.items() if name not in types}


def stop_strings_as_criterion(settings: Any, named: dict[str, Any]) -> dict[str, Any]:
    """transformers withholds the tokenizer from a custom loop, and then fails on `stop_strings` for lack of one."""
    if settings.stop_strings is None:
        return {}
    if named.get("tokenizer") is None:
        raise ConfigError("stop_strings needs the model's tokenizer: pass tokenizer= to generate.")
    criteria = StoppingCriteriaList(named.get("stopping_criteria") or [])
    if not any(type(criterion) is StopStringCriteria for criterion in criteria):  # the caller's own wins
        criteria.insert(0, StopStringCriteria(named["tokenizer"], settings.stop_strings))
    return {"stop_strings": None, "stopping_criteria": criteria}


def with_cache(generation_config: Any) -> dict[str, Any]:
    """Return the keywords of `generate` that turn the cache on. It warns of settings beside a config."""
    if generation_config is None:
        return {"use_cache": True}
    changed = copy.copy(generation_config)
    changed.use_cache = True
    return {"generation_config": changed}


def keep_custom_keys(generation_config: Any) -> None:
    """Loading drops custom keys, the toggle among them, from a file that was saved with this flag set."""
    if generation_config._from_model_config:
        generation_config._from_model_config = False


def pad_token(generation_config: Any) -> int | None:
    token = generation_config._pad_token_tensor
    return None if token is None else int(token)


def prefill(model: Any, ids: Tensor, generation_config: Any, model_kwargs: dict[str, Any]) -> Any:
    """Plain decoding's own pass over the prompt."""
    return model._prefill(ids, generation_config, model_kwargs)


def prefill_inputs(model: Any, ids: Tensor, generation_config: Any, model_kwargs: dict[str, Any]) -> list[Any]:
    """Return what that pass would hand to `forward`, for each of its chunks."""
    chunks = []

    @wraps(model.forward)  # transformers reads its signature
    def capture(**inputs: Any) -> Any:
        chunks.append(inputs)
        return SimpleNamespace(**{CACHE_KEY: inputs.get(CACHE_KEY)})

    twin = copy.copy(model)
    vars(twin).update(forward=capture, _compiled_call_impl=None, _forward_hooks=OrderedDict())
    prefill(twin, ids, generation_config, dict(model_kwargs))
    return chunks


def for_another_prompt(generation_config: Any) -> Any:
    """Return a copy for `prefill` to read a short prompt with, which holds no token that is cached."""
    config = copy.copy(generation_config)
    config.prefill_chunk_size = None
    config._mask_length = -1
    return config


def continued(model: Any, model_kwargs: dict[str, Any], steps: int) -> dict[str, Any]:
    """`model_kwargs` as plain decoding has them after `steps` new tokens."""
    return model._update_model_kwargs_for_generation({}, dict(model_kwargs), model.config.is_encoder_decoder, steps)


def keeps_some_logits(model: Any) -> bool:
    return model._supports_logits_to_keep()


def attention_backend(model: Any) -> str:
    return model.config.get_text_config(decoder=True)._attn_implementation or model.config._attn_implementation


def attention_function(model: Any) -> Any:
    """Return the function registered for the model's back end. Eager attention has none: each model brings its own."""
    return ALL_ATTENTION_FUNCTIONS.get(attention_backend(model))


def mask_function(model: Any) -> Any:
    """Return the function that is registered to make the masks of the model's back end."""
    return masking_utils.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping.get(attention_backend(model))


def has_standard_experts(config: Any) -> bool:
    """Return whether experts run on one of transformers' own implementations, which all compute the same."""
    return getattr(config, "_experts_implementation", None) in (None, "auto", "eager", "grouped_mm", "batched_mm")


def is_fused_experts(module: Any) -> bool:
    """Return whether `module` holds gated experts in transformers' standard form, and adds nothing of its own."""
    is_standard = type(module).__module__.startswith("transformers.") and hasattr(type(module), "_apply_gate")
    return is_standard and getattr(module, "has_gate", False) and not getattr(module, "has_post_expert_norm", False)


def gated(experts_class: Any, experts: Any, gate_up: Tensor) -> Tensor:
    """Apply the activation of `experts_class`, with the settings of `experts`."""
    return experts_class._apply_gate(experts, gate_up)


def own_state(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's own parameters and buffers that a checkpoint holds."""
    tensors = {**module._parameters, **module._buffers}
    computed = module._non_persistent_buffers_set
    return {name: tensor for name, tensor in tensors.items() if tensor is not None and name not in computed}


def compute_buffers(model: Any) -> None:
    """Fill the buffers that no checkpoint holds, in a model that was built on the meta device."""
    for module in model.modules():
        if names := [name for name, buffer in module.named_buffers(recurse=False) if buffer.is_meta]:
            module._buffers.update({name: torch.empty_like(module._buffers[name], device="cpu") for name in names})
            parameters = module._parameters
            module._parameters = {name: nn.Parameter(weight.to("meta")) for name, weight in parameters.items()}
            model._init_weights(module)  # it would overwrite the weights too
            module._parameters = parameters


def loop_over_experts(config: Any) -> None:
    config._experts_implementation = "eager"


def is_repeating_kv() -> bool:
    """For a `__torch_function__` to ask: whether its operator is the sdpa back end's, in `repeat_kv`.

    That copies each key head for every query head of its group, by a `reshape` of [rows, key heads, group, positions,
    size]. If the answer is yes, nothing but PyTorch's own `scaled_dot_product_attention` will read the copy.
    """
    if torch.compiler.is_compiling() or not inspect.isbuiltin(torch.nn.functional.scaled_dot_product_attention):
        return False
    frame = sys._getframe(2)
    callers = frame, frame.f_back or frame
    return frame.f_code.co_name == "repeat_kv" and all(caller.f_globals is vars(sdpa_attention) for caller in callers)


def has_grouped_keys(args: Sequence[Tensor]) -> bool:
    """Whether an attention's keys have fewer heads than its queries, as they do once that copy has been skipped."""
    if len(args) < 2:  # they came as keywords, and so not from transformers
        return False
    queries, keys = args[:2]
    return queries.dim() == keys.dim() == 4 and queries.shape[1] > keys.shape[1]


def first_layer_config(config: Any) -> Any:
    """A config raises when it is asked for a setting in which its layers differ."""
    return config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config


def supports_static_shapes(model: Any) -> bool:
    """Whether transformers compiles the model, and its inputs need no preparing beyond Phi-3's change of cache."""
    preparer = type(model).prepare_inputs_for_generation
    standard = preparer is GenerationMixin.prepare_inputs_for_generation or model.config.model_type == "phi3"
    return standard and prepares_inputs_as_its_class(model) and model._can_compile_fullgraph


def prepares_inputs_as_its_class(model: Any) -> bool:
    return getattr(model.prepare_inputs_for_generation, "__func__", None) is type(model).prepare_inputs_for_generation


def kept_in_float(model: Any) -> set[str]:
    """The names of modules that the model's own code expects to be unquantized."""
    return set(getattr(model, "_keep_in_fp32_modules", None) or ())


def has_standard_loop(model: Any, generate: Any) -> bool:
    """Whether `generate`, the model's plain one, runs the loop that ours reproduces."""
    innermost = inspect.unwrap(generate)  # through decorators and functools.wraps
    innermost = getattr(innermost, "__func__", innermost)
    known = (
        innermost is inspect.unwrap(GenerationMixin.generate) or getattr(innermost, "__qualname__", "") in _OUTER_LOOPS
    )
    return known and all(
        getattr(type(model), name) is getattr(GenerationMixin, name)
        for name in ("_sample", "_update_model_kwargs_for_generation")
    )


def is_autocast(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def rounds_float32_products(device: torch.device) -> bool:
    """Whether they may run in TF32 or bfloat16. The older getter raises once the newer setting has been used."""
    backend: Any = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
    return backend.matmul.fp32_precision not in ("none", "ieee")


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    """Return the module's hooks, but for transformers' own, which collect hidden states only when asked to."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return [hook for hook in hooks if not getattr(hook, "__module__", "").startswith("transformers.")]


def has_dispatch_mode() -> bool:
    """Whether this thread's operators are being traced, counted or replaced."""
    return torch._C._len_torch_dispatch_stack() > 0


def global_hook_tables() -> list[dict[int, Any]]:
    return [torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks]


def has_global_hooks(count_observers: bool = True) -> bool:
    """The observers are those with which PyTorch's counters follow a pass. They change nothing."""
    sources = {getattr(hook, "__module__", None) for table in global_hook_tables() for hook in list(table.values())}
    return bool(sources if count_observers else sources - {"torch.utils.module_tracker"})


def uncompiled(model: Any) -> Any:
    """The model inside torch.compile's wrapper, whose `generate` is the one that runs."""
    return getattr(model, "_orig_mod", model)


def has_standard_cache(model: Any) -> bool:
    """The versions that cannot roll a recurrent state back mark the models that have one."""
    return model._supports_default_dynamic_cache() and not getattr(model, "_is_stateful", False)


def checkpoints_activations(model: Any) -> bool:
    """Whether gradient checkpointing is at work, which turns the cache off."""
    renamed = hasattr(type(model), "is_activation_checkpointing")
    return model.training and (model.is_activation_checkpointing if renamed else model.is_gradient_checkpointing)


def given_cache(arguments: Mapping[str, Any]) -> Any:
    """The cache among the arguments of `generate`, or None."""
    return next((arguments[key] for key in CACHE_KEYS if arguments.get(key) is not None), None)


def is_sharded(model: Any) -> bool:
    """Whether DeepSpeed, FSDP or a tensor-parallel plan has sharded the model."""
    group = torch.distributed
    has_peers = group.is_available() and group.is_initialized() and group.get_world_size() > 1
    if has_peers and (is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model)):
        return True
    return (getattr(model, "_tp_size", None) or 1) > 1


def tensor_parallel_group(model: Any) -> Any:
    """The process group of a model that is sharded by transformers' tensor-parallel plan and in no other way."""
    mesh = getattr(model, "_device_mesh", None)
    size = getattr(model, "_tp_size", None) or 1
    if mesh is None or size == 1 or mesh.size() != size:
        return None
    return mesh.get_group() if mesh.ndim == 1 else mesh.get_group("tp")


def holds_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None and layer.keys.numel() > 0


def is_sliding(layer: Any) -> bool:
    return getattr(layer, "is_sliding", False)


def count_dropped_positions(layer: Any, count: int) -> None:
    """Tell a sliding-window layer of positions that came and left its window without passing through it."""
    if count:
        name = "cumulative_length_int" if hasattr(layer, "cumulative_length_int") else "cumulative_length"
        setattr(layer, name, getattr(layer, name) + count)


def states(layer: Any) -> dict[StateName, Tensor]:
    """Return a cache layer's convolution and recurrent states, each [batch, ...]."""
    tables = {kind: getattr(layer, kind, {}) for kind in ("conv_states", "recurrent_states")}
    return {(kind, index): state for kind in tables for index, state in tables[kind].items() if state is not None}


def set_states(layer: Any, new_states: Mapping[StateName, Tensor], length: int) -> None:
    """Give a layer its own copies of states that have read `length` tokens. A pass overwrites them in place."""
    changed: dict[str, Any] = {name: dict(value) for name, value in vars(layer).items() if isinstance(value, dict)}
    for (kind, index), state in new_states.items():
        changed[kind][index] = state.clone()
    if hasattr(layer, "cumulative_length_linear"):
        changed["cumulative_length_linear"] = torch.full_like(layer.cumulative_length_linear, length)
    vars(layer).update(changed)


def conv_and_recurrent_state(layer: Any) -> tuple[Tensor, Tensor]:
    """Return those of a cache layer that has one of each."""
    return layer.conv_states[0], layer.recurrent_states[0]


def set_conv_and_recurrent_state(layer: Any, conv_state: Tensor, recurrent_state: Tensor, length: int) -> None:
    """Leave such a layer, which may be empty, as it is after reading `length` tokens."""
    if not layer.is_conv_states_initialized[0]:
        layer.lazy_initialization(conv_states=conv_state, recurrent_states=recurrent_state)
    layer.has_previous_state[0] = True
    set_states(layer, {("conv_states", 0): conv_state, ("recurrent_states", 0): recurrent_state}, length)


def recorded_state(layer: Any, name: StateName, num_undone: int) -> Tensor:
    """Return a state of a recording layer, as it was so many tokens ago."""
    kind, index = name
    if kind == "conv_states":
        stop = layer.conv_states[index].shape[-1] - num_undone
        return layer.conv_states[index][..., stop - layer.conv_kernel_size[index] : stop]
    return layer.recurrent_states_history[index][-num_undone] if num_undone else layer.recurrent_states[index]


def start_recording(layer: Any) -> None:
    """While it records, a layer keeps what `crop` needs."""
    if hasattr(layer, "activate_past_recording"):
        layer.activate_past_recording()


def record_states(layer: Any, count: int) -> None:
    """Have the next pass keep the recurrent state before each of its last `count` tokens."""
    if hasattr(layer, "recurrent_states_to_keep"):
        layer.recurrent_states_to_keep = count


def can_undo(layer: Any, count: int) -> bool:
    states = [index for index, used in getattr(layer, "is_recurrent_states_initialized", {}).items() if used]
    return all(len(getattr(layer, "recurrent_states_history", {}).get(index, ())) >= count for index in states)


def stop_recording(layer: Any) -> None:
    if hasattr(layer, "record_past"):
        layer.record_past = False


def decoder_hidden_states(model: Any, outputs: Any) -> tuple[Tensor, ...]:
    """Return the hidden states in the `outputs` of a pass. Custom code may return none."""
    return tuple(outputs.get("decoder_hidden_states" if model.config.is_encoder_decoder else "hidden_states") or ())


def generate_output(
    model: Any, model_kwargs: Mapping[str, Any], sequences: Tensor, scores: Any, logits: Any, hidden_states: Any
) -> Any:
    """Return what plain decoding does with `return_dict_in_generate`."""
    fields = {"sequences": sequences, "scores": scores, "logits": logits, CACHE_KEY: model_kwargs[CACHE_KEY]}
    if not model.config.is_encoder_decoder:
        return GenerateDecoderOnlyOutput(**fields, hidden_states=hidden_states)
    encoder_states = model_kwargs["encoder_outputs"].get("hidden_states") if hidden_states else None
    return GenerateEncoderDecoderOutput(
        **fields, encoder_hidden_states=encoder_states, decoder_hidden_states=hidden_states
    )
