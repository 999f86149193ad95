"""Tell the user's forward hooks that only watch from those that steer, which are part of what the model computes."""

import threading
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from spec_plugins.hf.code import is_from_a_library

TABLES = ("_forward_pre_hooks", "_forward_hooks")

_lock = threading.Lock()


def unwatched(hook: Any) -> Any:
    return hook.hook if isinstance(hook, _Watcher) else hook


def user_hooks(module: nn.Module) -> list[tuple[dict[int, Any], int]]:
    """Return the table and the key of each. Libraries' hooks shard, offload or normalize, and always run."""
    tables = (vars(module)[name] for name in TABLES)
    return [
        (table, key) for table in tables for key, hook in [*table.items()] if not is_from_a_library(unwatched(hook))
    ]


def identities(modules: Sequence[nn.Module]) -> dict[int, tuple[int, Any]]:
    """Return each user hook's module, by index, and its code. They stay the same if it is removed and added again."""
    found = {}
    for index, module in enumerate(modules):
        for table, key in user_hooks(module):
            hook = unwatched(table.get(key))
            found[key] = index, getattr(getattr(hook, "func", hook), "__code__", type(hook))
    return found


@contextmanager
def steering_hooks(model: nn.Module, keys: Container[int]) -> Iterator[dict[int, bool]]:
    """Watch the hooks with these `keys`. Afterwards the dict has each that returned a value or changed a tensor.

    Its value says whether a tensor did change: a hook may have a strength that is zero for now.
    """
    steering: dict[int, bool] = {}
    watched, modules = [], model.modules() if keys else ()
    try:
        with _lock:  # threads that share a model share its watchers
            for table, key in (each for module in modules for each in user_hooks(module) if each[1] in keys):
                watcher = table[key] if isinstance(table[key], _Watcher) else _Watcher(table[key])
                watcher.users += 1
                watched.append((table, key, watcher))
                table[key] = watcher
        yield steering
    finally:
        with _lock:
            for table, key, watcher in watched:
                watcher.users -= 1
                steering |= {key: watcher.changed} if watcher.returned or watcher.changed else {}
                if not watcher.users and key in table:
                    table[key] = watcher.hook


class _Watcher:
    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook, self.users, self.returned, self.changed = hook, 0, False, False

    def __call__(self, module: nn.Module, *values: Any) -> Any:
        before = [tensor.clone() for tensor in _tensors(values)]
        result = self.hook(module, *values)
        after = list(_tensors(values))
        self.returned |= result is not None
        self.changed |= len(before) != len(after) or not all(map(_equal, before, after))
        self.changed |= not all(any(_equal(new, old) for old in before) for new in _tensors(result))
        return result


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and torch.equal(first, second)
