"""A stand-in for the target, on which the probe runs: the same weights and code, with state of its own."""

import copy
from collections.abc import Set
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

from torch import Tensor, nn

from spec_plugins import traits
from spec_plugins.probe import hooks
from spec_plugins.running import caches

_MIN_LAYERS = 2  # the second reads keys that depend on the first's attention
_MAX_STATE_BYTES = 1 << 20  # a larger tensor is a table or a weight, and is shared


def stand_in(model: Any, live_hooks: Set[int], shallow: bool) -> Any:
    """Return one that runs only the user's `live_hooks`. If `shallow`, it stops once each kind of layer has run."""
    twins: dict[nn.Module, nn.Module] = {}
    twin = _twin(model, live_hooks, twins)
    for stack, depth in _shallow_stacks(model).items() if shallow else ():
        twins[stack]._modules = dict(list(twins[stack]._modules.items())[:depth])
    return twin


def can_be_shallow(model: Any) -> bool:
    return bool(_shallow_stacks(model))


def signature(module: nn.Module) -> tuple[Any, ...]:
    """Return what decides which code runs in `module` itself. Numbers are left out: they count layers or passes."""
    switches = tuple((name, value) for name, value in vars(module).items() if isinstance(value, bool | str))
    weights = tuple((type(each), each.dtype) for each in module._parameters.values() if each is not None)
    return type(module), type(module).forward, "forward" in vars(module), switches, weights


def _shallow_stacks(model: Any) -> dict[nn.Module, int]:
    """Return the decoder's list of layers, with how many of them hold every kind. Unknown code runs whole."""
    windows, types = caches.windows(model), getattr(traits.text_config(model), "layer_types", None)
    stepped = set(traits.stepped_modules(model))
    stacks: dict[nn.Module, int] = {}
    for parent in stepped:
        for stack in parent.children():
            if stack not in stepped or type(stack) is not nn.ModuleList or len(stack) != len(windows):
                continue
            if not all(hooks.is_from_a_library(type(module).forward) for module in parent.modules()):
                continue
            kinds = [
                (windows[index], types and types[index : index + 1], list(map(signature, layer.modules())))
                for index, layer in enumerate(stack)
            ]
            depth = max(_MIN_LAYERS, 1 + max(map(kinds.index, kinds), default=0))
            if depth < len(stack) and _are_layers(stack):
                stacks[stack] = depth
    return stacks


def _are_layers(stack: nn.ModuleList) -> bool:
    """A mixture may have as many experts as layers."""
    return any("layer_idx" in vars(module) for module in stack.modules())


def _twin(module: nn.Module, live_hooks: Set[int], twins: dict[nn.Module, nn.Module]) -> nn.Module:
    if module in twins:
        return twins[module]
    muted = {key for _, key in hooks.user_hooks(module)}
    if module._parameters and not module._modules and not muted and hooks.is_from_a_library(type(module)):
        return module  # a quantizer may repack its weight at the first pass, and note that on the layer
    twins[module] = twin = object.__new__(type(module))
    state = {name: _own(value, module, twin) for name, value in list(vars(module).items())}
    state |= {"_parameters": module._parameters, "_compiled_call_impl": None}
    state["_buffers"] = {name: _own(buffer, module, twin) for name, buffer in module._buffers.items()}
    state["_modules"] |= {
        name: _twin(child, live_hooks, twins) for name, child in module._modules.items() if child is not None
    }
    for table in map(state.__getitem__, hooks.TABLES):
        for key, hook in list(table.items()):
            table[key] = hooks.unwatched(hook)
            if key in live_hooks:
                table[key] = partial(_on_original, table[key], module)
            elif key in muted:
                del table[key]
    vars(twin).update(state)
    return twin


def _on_original(hook: Any, module: nn.Module, twin: nn.Module, *values: Any) -> Any:
    return hook(module, *values)


def _own(value: Any, module: nn.Module, twin: nn.Module) -> Any:
    """Return the twin's version of an attribute: its own copy of state, and methods that are bound to it."""
    if isinstance(value, list | dict | set):
        return copy.copy(value)
    if type(value) is Tensor:
        return value.clone() if value.nbytes <= _MAX_STATE_BYTES else value
    if not callable(value):
        return value
    value = getattr(value, "_torchdynamo_orig_callable", value)  # the probe's shapes are not worth compiling
    if isinstance(value, MethodType) and value.__self__ is module:
        return MethodType(value.__func__, twin)
    if isinstance(value, partial) and value.args and value.args[0] is module:  # as accelerate's hooks make it
        return update_wrapper(partial(value.func, twin, *value.args[1:], **value.keywords), value)
    return value
