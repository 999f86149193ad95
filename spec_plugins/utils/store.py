"""A cache for the objects that outlive a call: drafters, draft models and quantized copies."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from pathlib import PurePath
from typing import Any, TypeVar

from spec_plugins.utils.generators import OwnGenerators

T = TypeVar("T")

CAPACITY = 16


class Store:
    """Builds each value once, and keeps the `CAPACITY` most recently used."""

    def __init__(self) -> None:
        self._items: OrderedDict[Hashable, tuple[Any, Any]] = OrderedDict()
        self._lock = threading.RLock()

    def get(self, key: Any, build: Callable[[], T], version: Any = None) -> T:
        frozen = _freeze(key)
        with self._lock:
            if frozen not in self._items or self._items[frozen][1] != version:
                self._items.pop(frozen, None)  # free the outdated value before its successor is built
                with OwnGenerators():  # or a seed would give one output in the call that builds, and another later
                    self._items[frozen] = (build(), version)
            self._items.move_to_end(frozen)
            while len(self._items) > CAPACITY:
                self._items.popitem(last=False)
            return self._items[frozen][0]

    def clear(self) -> None:
        with self._lock:
            self._items.clear()


def _freeze(key: Any) -> Any:
    """Plain values compare by content, and other objects by identity."""
    if isinstance(key, Mapping):
        return frozenset((name, _freeze(value)) for name, value in key.items())
    if isinstance(key, list | tuple):
        if set(map(type, key)) == {int}:  # a document may hold a million token ids
            return int, tuple(key)
        return tuple(map(_freeze, key))
    return type(key), key if isinstance(key, str | int | float | PurePath | None) else _Identity(key)


class _Identity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value
