"""Find out whether a callback can reach an object."""

import gc
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

_MAX_OBJECTS = 5000  # the search is breadth first, and goes no deeper once it has this many
_MAX_ITEMS = 100  # of one container; a longer one holds data, such as a vocabulary


def reaches(callbacks: Iterable[Any], targets: Iterable[Any]) -> bool:
    """Follow attributes, closures and the globals that a function names, in code that is not a library's."""
    wanted = set(map(id, targets))
    pending = list(callbacks)
    seen = set(map(id, pending))
    for value in pending:
        if id(value) in wanted:
            return True
        if len(pending) >= _MAX_OBJECTS:
            continue
        for held in _held_by(value):
            if id(held) not in seen:
                seen.add(id(held))
                pending.append(held)
    return False


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, Tensor | nn.Module | ModuleType):
        return []
    if isinstance(value, FunctionType):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [*named, value.__closure__, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, type):
        is_known = value.__module__.partition(".")[0] in ("builtins", "transformers", "torch")
        return [] if is_known else [*vars(value).values(), *value.__bases__]
    held = gc.get_referents(value)
    return held if len(held) <= _MAX_ITEMS else []
