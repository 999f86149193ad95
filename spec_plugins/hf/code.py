"""Which code a model runs: whether it is known, and what its behaviour depends on."""

import sys
from collections.abc import Hashable, Sequence
from types import FunctionType
from typing import Any

from torch import nn

from spec_plugins.hf import compat
from spec_plugins.hf.traits import ModelTraits

_LIBRARIES = ("torch", "transformers", "accelerate", "peft", "bitsandbytes", "torchao", "spec_plugins")
_WRAPPERS = {
    *_LIBRARIES,
    "kernels",
    "typing_extensions",
    *sys.stdlib_module_names,
}  # transformers uses their decorators


def is_from_a_library(code: Any) -> bool:
    """Whether a class or a function comes from a package whose behaviour is known. Hub code does not."""
    return str(getattr(getattr(code, "func", code), "__module__", "")).partition(".")[0] in _LIBRARIES


def is_custom(modules: Sequence[nn.Module], model: Any) -> bool:
    """Whether `modules` of `model` have a class, a `forward` or an attention function that is no library's."""
    classes: set[Any] = set(map(type, modules))
    code = [compat.attention_function(model), *classes, *(each.forward for each in classes)]
    code += [getattr(sys.modules.get(each.__module__), "eager_attention_forward", None) for each in classes]
    code += [vars(module).get(name) for module in modules for name in ("forward", "_old_forward")]
    return not all(is_from_a_library(each) for each in code if each is not None)


def functions(modules: Sequence[nn.Module]) -> list[Any]:
    """Return what can be called in the modules' classes and in the model's file."""
    owners = {sys.modules[type(modules[0]).__module__], *map(type, modules)}
    return [value for each in owners for value in vars(each).values() if callable(value) or hasattr(value, "func")]


def is_patched(modules: Sequence[nn.Module]) -> bool:
    """Whether a module has a `forward` of its own, or a method or a function of the model's file is no library's.

    A wrapper may copy the name of what it wraps, so this goes by where each function was defined.
    """
    for function in functions(modules):
        while isinstance(function := getattr(function, "func", function), FunctionType):
            if str(function.__globals__.get("__name__")).partition(".")[0] not in _WRAPPERS:
                return True
            function = vars(function).get("__wrapped__")
    return any("forward" in vars(module) for module in modules)


def kind(module: nn.Module) -> tuple[Any, ...]:
    """Return what decides which code runs in `module` itself. Numbers are left out, since one counts the layers."""
    switches = tuple(item for item in vars(module).items() if type(item[1]) in (bool, str))
    weights = tuple((type(each), each.dtype) for each in module._parameters.values() if each is not None)
    return type(module), type(module).forward, "forward" in vars(module), switches, weights


def facts(traits: ModelTraits) -> set[Hashable]:
    """Return all that a verdict depends on, but for the values of the weights. Some of it may be state."""
    device = traits.input_device
    found: set[Hashable] = {(device, compat.is_autocast(device), compat.rounds_float32_products(device))}
    found.add(compat.attention_function(traits.model))
    settings = vars(traits.config).items()
    found.update((name, repr(value)) for name, value in settings if not hasattr(value, "to_dict"))
    for index, module in enumerate(traits.modules):
        found.add((index, kind(module)))
        found.update((index, name, value) for name, value in vars(module).items() if type(value) in (int, float))
    return found
