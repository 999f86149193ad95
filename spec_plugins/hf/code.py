"""Which code a model runs: whether it is known, and what its behaviour depends on."""

import inspect
import sys
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch.nn.functional as F
from torch import nn

from spec_plugins.hf import compat
from spec_plugins.hf.traits import ModelTraits

_LIBRARIES = ("torch", "transformers", "accelerate", "peft", "bitsandbytes", "torchao", "spec_plugins")
# The libraries, and the other packages whose decorators transformers uses.
_WRAPPERS = {*_LIBRARIES, "kernels", "typing_extensions", *sys.stdlib_module_names}
_MIXED_PRECISION = ("accelerate.utils.operations", "torch.amp.autocast_mode")
_OPERATORS = ("linear", "silu", "gelu", "softmax", "scaled_dot_product_attention")  # that the native runner replaces
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {"layer_idx", "forward"}
_SCALARS = bool, int, float, str, type(None)


def is_from_a_library(code: Any) -> bool:
    """Whether a class or a function comes from a package whose behaviour is known. Hub code does not."""
    return str(getattr(getattr(code, "func", code), "__module__", "")).partition(".")[0] in _LIBRARIES


def is_custom(modules: Sequence[nn.Module], model: Any) -> bool:
    """Whether `modules` of `model` have a class, a `forward` or another function that is no library's."""
    classes: set[Any] = set(map(type, modules))
    code = [
        compat.attention_function(model),
        compat.mask_function(model),
        *classes,
        *(kind.forward for kind in classes),
    ]
    code += [getattr(sys.modules.get(kind.__module__), "eager_attention_forward", None) for kind in classes]
    if model in modules:
        code += [vars(model).get(name) for name in ("forward", "_old_forward", "prepare_inputs_for_generation")]
    code += [value for module in modules if module is not model for value in filter(callable, vars(module).values())]
    return not all(is_from_a_library(function) for function in code if function is not None)


def functions(modules: Sequence[nn.Module]) -> list[Any]:
    """Return what can be called in the modules' classes, in the model's files, and in the shared code of its passes."""
    classes = set(map(type, modules))
    files = {kind.__module__ for kind in classes if kind.__module__.startswith("transformers.models.")}
    owners = {*map(sys.modules.get, {type(modules[0]).__module__, *files}), *classes, *compat.PASS_MODULES}
    callables = [
        value for owner in owners for value in vars(owner).values() if callable(value) or hasattr(value, "func")
    ]
    return callables + [getattr(F, name) for name in _OPERATORS]


def is_patched(modules: Sequence[nn.Module]) -> bool:
    """Whether a module has a `forward` of its own, or a method or a function of the model's file is no library's.

    A wrapper may copy the name of what it wraps, so this goes by where each function was defined.
    """
    for function in functions(modules):
        for layer in _unwrapped(function):
            if str(layer.__globals__.get("__name__")).partition(".")[0] not in _WRAPPERS:
                return True
    return any(own_forward(module) and not is_wrapped_for_training(module) for module in modules)


def is_wrapped_for_training(model: nn.Module) -> bool:
    """Whether the model's own `forward` is that of its class, inside nothing but two wrappers that trainers add.

    accelerate's mixed precision changes only the rounding. TRL's fused output layer acts only when a loss asks for it.
    """
    function: Any = own_forward(model)
    if not (isinstance(function, MethodType) and hasattr(model, "generate")):
        return False
    while function is not type(model).forward:
        origin = (
            function.__globals__.get("__name__") if isinstance(function, FunctionType) else type(function).__module__
        )
        if isinstance(function, MethodType) and function.__self__ is model:
            function = function.__func__
        elif origin in _MIXED_PRECISION:
            function = getattr(function, "__wrapped__", None)
        elif origin == "trl.trainer.utils" and function.__code__.co_name == "_fused_forward":
            function = inspect.getclosurevars(function).nonlocals.get("original_forward")
        else:
            return False
    return True


def own_forward(module: nn.Module) -> Any:
    """Return the `forward` that is set on `module` itself, if it differs from that of its class.

    When accelerate takes its wrappers off, it leaves the class's function behind as an attribute, at times undecorated.
    """
    forward = vars(module).get("forward")
    if isinstance(forward, MethodType) and forward.__self__ is module:
        return None if forward.__func__ in list[Any](_unwrapped(type(module).forward)) else forward
    return forward


def kind(module: nn.Module) -> tuple[Any, ...]:
    """Return all that decides what `module` itself computes from its weights, but for the number of its layer."""
    return _code_of(module), *_settings(module)


def facts(traits: ModelTraits) -> set[Hashable]:
    """Return all that a probe's verdict depends on, but for the values of the weights. Some of it may be state."""
    device = traits.input_device
    result: set[Hashable] = {(device, compat.is_autocast(device), compat.rounds_float32_products(device))}
    result.add((compat.attention_function(traits.model), compat.mask_function(traits.model)))
    result.update(map(_identity, functions(traits.modules)))
    settings = vars(traits.config).items()
    result.update((name, repr(value)) for name, value in settings if not hasattr(value, "to_dict"))
    for index, module in enumerate(traits.modules):
        result.add((index, _code_of(module), vars(module).get("layer_idx")))
        result.update((index, *setting) for setting in _settings(module))
    return result


def _code_of(module: nn.Module) -> tuple[Any, ...]:
    weights = tuple((type(weight), weight.dtype) for weight in module._parameters.values() if weight is not None)
    return type(module), type(module).forward, _identity(own_forward(module)), tuple(module._modules), weights


def _settings(module: nn.Module) -> Iterator[tuple[str, Hashable]]:
    """Yield the attributes that are plain values, sequences of them, or functions."""
    attributes = vars(module)
    for name in sorted(attributes.keys() - _BOOKKEEPING):
        value = attributes[name]
        if isinstance(value, _SCALARS):
            yield name, value
        elif isinstance(value, list | tuple):
            yield name, tuple(map(_identity, value))
        elif callable(value):
            yield name, _identity(value)


def _identity(value: Any) -> Any:
    """Return what tells a function from another, and is the same for each module that it is bound to."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, partial):
        return _identity(value.func), *map(_identity, (*value.args, *value.keywords, *value.keywords.values()))
    function = getattr(value, "__func__", value)
    return function if hasattr(function, "__name__") and isinstance(function, Hashable) else type(function)


def _unwrapped(function: Any) -> Iterator[FunctionType]:
    """Yield a function, and then each function that it wraps."""
    while isinstance(function := getattr(function, "func", function), FunctionType):
        yield function
        function = vars(function).get("__wrapped__")
