"""Tell the user's forward hooks that only watch from those that steer, which are part of what the model computes."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

TABLES = ("_forward_pre_hooks", "_forward_hooks")

_LIBRARIES = ("torch", "transformers", "accelerate", "peft", "bitsandbytes", "torchao", "spec_plugins")
_lock = threading.Lock()


def is_from_a_library(code: Any) -> bool:
    """Whether a class or a function comes from a package whose behaviour is known. Hub code does not."""
    return str(getattr(getattr(code, "func", code), "__module__", "")).partition(".")[0] in _LIBRARIES


def unwatched(hook: Callable[..., Any]) -> Callable[..., Any]:
    return hook.hook if isinstance(hook, _Watcher) else hook


def user_hooks(module: nn.Module) -> list[tuple[dict[int, Any], int]]:
    """Return the table and the key of each. Libraries' hooks shard, offload or normalize, and always run."""
    tables = (getattr(module, name) for name in TABLES)
    return [
        (table, key) for table in tables for key, hook in [*table.items()] if not is_from_a_library(unwatched(hook))
    ]


@contextmanager
def steering_hooks(model: nn.Module) -> Iterator[set[int]]:
    """Watch a pass. Afterwards the set holds the keys of the hooks that returned a value or changed a tensor."""
    steering: set[int] = set()
    watched = []
    try:
        with _lock:  # threads that share a model share its watchers
            for table, key in (place for module in model.modules() for place in user_hooks(module)):
                watcher = table[key] if isinstance(table[key], _Watcher) else _Watcher(table[key])
                watcher.users += 1
                watched.append((table, key, watcher))
                table[key] = watcher
        yield steering
    finally:
        with _lock:
            for table, key, watcher in watched:
                watcher.users -= 1
                steering.update([key] if watcher.steers else [])
                if not watcher.users and key in table:
                    table[key] = watcher.hook


class _Watcher:
    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook, self.users, self.steers = hook, 0, False

    def __call__(self, module: nn.Module, *values: Any) -> Any:
        before = [tensor.clone() for tensor in _tensors(values)]
        result = self.hook(module, *values)
        after = list(_tensors(values))
        self.steers |= result is not None or len(before) != len(after) or not all(map(_equal, before, after))
        return result


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and torch.equal(first, second)
