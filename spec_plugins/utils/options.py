"""Check a table of options against the signature of the class that takes them."""

import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from spec_plugins.errors import ConfigError, unknown

T = TypeVar("T")


def _parameters(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The options that `factory` takes by name."""
    parameters = inspect.signature(factory).parameters
    return {name: p for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def construct(factory: Callable[..., T], options: Mapping[str, Any], owner: str, hint: str = "", **fixed: Any) -> T:
    """`factory(**options)`, or an error that names the option that is unknown, missing or of the wrong type.

    `factory` also gets the arguments in `fixed`, which are not options.
    """
    known = {name: parameter for name, parameter in _parameters(factory).items() if name not in fixed}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(factory).parameters.values())
    annotations = _annotations(factory)
    for name, value in options.items():
        if name not in known and not takes_any:
            raise unknown(f"{owner} option", name, known, hint)
        if not _matches(value, annotations.get(name, Any)):
            raise ConfigError(f"The {owner} option {name!r} must be {_describe(annotations[name])}, not {value!r}.")
    for name, parameter in known.items():
        if parameter.default is parameter.empty and name not in options:
            raise ConfigError(f"The {owner} needs the option {name!r}.")
    return factory(**options, **fixed)


def describe_options(factory: Callable[..., Any]) -> list[str]:
    """A line for each option: its name, the values that it takes, and its default."""
    annotations = _annotations(factory)
    lines = []
    for name, parameter in _parameters(factory).items():
        values = f": {_describe(annotations[name])}" if annotations.get(name, Any) is not Any else ""
        default = "required" if parameter.default is parameter.empty else f"default {parameter.default!r}"
        lines.append(f"{name}{values} ({default})")
    return lines


def _annotations(factory: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_type_hints(factory.__init__ if isinstance(factory, type) else factory)  # type: ignore[misc]
    except (NameError, TypeError):  # names that exist only for type checkers, or a callable object
        return {}


def _matches(value: Any, annotation: Any) -> bool:
    """Judge the types that a config file can hold. The rest is the plugin's to check."""
    if get_origin(annotation) in (Union, types.UnionType):
        return any(_matches(value, member) for member in get_args(annotation))
    if get_origin(annotation) is Literal:
        return any(type(value) is type(choice) and value == choice for choice in get_args(annotation))
    if annotation in (int, float):
        return isinstance(value, (int, annotation)) and not isinstance(value, bool)
    return isinstance(value, annotation) if annotation in (bool, str, types.NoneType) else True


def _describe(annotation: Any) -> str:
    if get_origin(annotation) in (Union, types.UnionType):
        return " or ".join(map(_describe, get_args(annotation)))
    if get_origin(annotation) is Literal:
        return " or ".join(map(repr, get_args(annotation)))
    return "None" if annotation is types.NoneType else getattr(annotation, "__name__", str(annotation))
