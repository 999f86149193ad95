"""A stand-in for the target, on which the probe runs: the same weights and code, with state of its own."""

import copy
import sys
from collections import OrderedDict
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from spec_plugins.hf import code, hooks
from spec_plugins.hf.traits import ModelTraits

_MIN_LAYERS = 2  # the second layer reads keys that depend on the first layer's attention
_MAX_STATE_BYTES = 1 << 20  # a larger tensor is a table or a weight, and is shared


def stand_in(traits: ModelTraits, shallow: bool) -> Any:
    """Return a stand-in that runs none of the user's hooks. If `shallow`, it stops once each kind of layer has run."""
    twins: dict[nn.Module, nn.Module] = {}
    twin = _twin(traits.model, twins)
    if shallow:
        for stack, depth in _shallow_stacks(traits).items():
            twins[stack]._modules = dict(list(twins[stack]._modules.items())[:depth])
    return twin


def can_be_shallow(traits: ModelTraits) -> bool:
    return bool(_shallow_stacks(traits))


def _shallow_stacks(traits: ModelTraits) -> dict[nn.Module, int]:
    """Return the decoder's list of layers, with how many of them hold every kind. Unknown code runs whole."""
    windows = traits.cache_windows
    types = getattr(traits.config, "layer_types", None)
    stepped = set(traits.decoder_modules)
    stacks: dict[nn.Module, int] = {}
    for parent in stepped:
        for stack in parent.children():
            if stack not in stepped or type(stack) is not nn.ModuleList or len(stack) != len(windows):
                continue
            if code.is_custom(list(parent.modules()), traits.model):
                continue
            kinds = [
                (windows[index], types and types[index : index + 1], list(map(code.kind, layer.modules())))
                for index, layer in enumerate(stack)
            ]
            depth = max(_MIN_LAYERS, 1 + max(map(kinds.index, kinds), default=0))
            if depth < len(stack) and _are_layers(stack):
                stacks[stack] = depth
    return stacks


def _are_layers(stack: nn.ModuleList) -> bool:
    """Tell a list of layers from a list of experts, which may have the same length."""
    return any("layer_idx" in vars(module) for module in stack.modules())


def _twin(module: nn.Module, twins: dict[nn.Module, nn.Module]) -> nn.Module:
    if module in twins:
        return twins[module]
    is_leaf = module._parameters and not module._modules
    if is_leaf and not any(hooks.user_hooks([module])) and code.is_from_a_library(type(module)):
        return module  # a quantizer may repack its weight at the first pass, and note that on the layer
    twins[module] = twin = object.__new__(type(module))
    state = {name: _own(value, module, twin) for name, value in list(vars(module).items())}
    state |= {"_parameters": module._parameters, "_compiled_call_impl": None}
    state["_buffers"] = {name: _own(buffer, module, twin) for name, buffer in module._buffers.items()}
    state["_modules"] |= {name: _twin(child, twins) for name, child in module._modules.items() if child is not None}
    for table in hooks.TABLES:
        state[table] = OrderedDict((key, hook) for key, hook in state[table].items() if code.is_from_a_library(hook))
    vars(twin).update(state)
    return twin


def _own(value: Any, module: nn.Module, twin: nn.Module) -> Any:
    """Return the twin's version of an attribute: its own copy of state, and methods that are bound to it."""
    if isinstance(value, list | dict | set):
        return copy.copy(value)
    if isinstance(value, Tensor):
        is_state = type(value) is Tensor and value.layout is torch.strided and value.nbytes <= _MAX_STATE_BYTES
        return value.clone() if is_state else value
    if not callable(value):
        is_helper = hasattr(value, "__dict__") and not (code.is_from_a_library(type(value)) or _is_standard(value))
        return _own_helper(value) if is_helper else value
    value = getattr(value, "_torchdynamo_orig_callable", value)  # the probe's shapes are not worth compiling
    if isinstance(value, MethodType) and value.__self__ is module:
        return MethodType(value.__func__, twin)
    if isinstance(value, partial) and value.args and value.args[0] is module:  # as accelerate's hooks make it
        return update_wrapper(partial(value.func, twin, *value.args[1:], **value.keywords), value)
    return value


def _own_helper(helper: Any) -> Any:
    """Return a copy of an object of the model's own code, with its own lists, dicts and sets."""
    try:
        twin = copy.copy(helper)
    except (TypeError, RuntimeError):  # a handle of native code
        return helper
    containers = {name: item for name, item in vars(helper).items() if type(item) in (list, dict, set)}
    if twin is not helper:
        vars(twin).update({name: copy.copy(item) for name, item in containers.items()})
    return twin


def _is_standard(value: Any) -> bool:
    """Of Python's own objects, only a namespace is plain state. Locks, files and loggers are not to be copied."""
    return type(value).__module__.partition(".")[0] in sys.stdlib_module_names - {"types", "argparse"}
