"""Find plugins, and look up drafters and verifiers by name."""

import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, Literal

import pluggy

from spec_plugins.api import hookspecs
from spec_plugins.api.drafter import Drafter
from spec_plugins.api.verifier import Verifier
from spec_plugins.config import OWN_KEYS
from spec_plugins.errors import PluginError, unknown
from spec_plugins.utils.options import construct

Kind = Literal["drafter", "verifier"]
_BASES: dict[Kind, type] = {"drafter": Drafter, "verifier": Verifier}
_MODEL_HINT = "A model needs a slash: a hub id such as 'openai-community/gpt2', or a folder such as './draft'."
_KEY_HINT = "A draft model goes under the key 'model'."


@dataclass(frozen=True)
class Entry:
    """One registered drafter or verifier."""

    kind: Kind
    name: str
    factory: Callable[..., Any]
    package: str

    def create(self, options: Mapping[str, Any]) -> Any:
        hint = f"The assistant's own keys are {', '.join(OWN_KEYS)}." if self.kind == "drafter" else ""
        instance = construct(self.factory, options, f"{self.name!r} {self.kind}", hint)
        if not isinstance(instance, _BASES[self.kind]):
            raise PluginError(
                f"The {self.kind} {self.name!r} from {self.package} is not a spec_plugins.{self.kind.title()}."
            )
        return instance


class Registry:
    """Every installed plugin. One that fails is set aside with a warning, and the others load."""

    def __init__(self) -> None:
        self._manager = pluggy.PluginManager(hookspecs.PROJECT)
        self._manager.add_hookspecs(hookspecs)
        self._entries: dict[int, list[Entry]] = {}  # by the id of their plugin
        self.failures: list[str] = []

    def load_installed(self) -> None:
        # pluggy's own loader stops at the first plugin that fails, and skips one whose entry-point name is taken.
        for point in entry_points(group=hookspecs.PROJECT):
            package = f"{point.dist.name} {point.dist.version}" if point.dist else point.module
            try:
                self.add(point.load(), package)
            except (Exception, SystemExit) as error:
                self.failures.append(
                    f"The plugin {point.name!r} from {package} failed to load: {type(error).__name__}: {error}"
                )
        for failure in self.failures:
            warnings.warn(failure, RuntimeWarning, stacklevel=1)

    def add(self, plugin: object, package: str) -> None:
        if self._manager.is_registered(plugin):
            return
        try:
            self._manager.register(plugin, name=str(id(plugin)))
            self._entries[id(plugin)] = [entry for kind in _BASES for entry in self._collect(plugin, kind, package)]
        except BaseException:
            self.remove(plugin)
            raise

    def remove(self, plugin: object) -> None:
        self._entries.pop(id(plugin), None)
        if self._manager.is_registered(plugin):
            self._manager.unregister(plugin)

    def entries(self, kind: Kind) -> list[Entry]:
        matches = [entry for entries in list(self._entries.values()) for entry in entries if entry.kind == kind]
        return sorted(matches, key=lambda entry: entry.name)

    def find(self, kind: Kind, name: str) -> Entry:
        entries = self.entries(kind)
        claims = [entry for entry in entries if entry.name == name]
        if not claims:
            hints = [_KEY_HINT if "/" in name else _MODEL_HINT] if kind == "drafter" else []
            raise unknown(kind, name, {entry.name for entry in entries}, " ".join(hints + self.failures))
        if len(claims) > 1:
            packages = " and ".join(entry.package for entry in claims)
            raise PluginError(f"The {kind} name {name!r} is claimed by {packages}. Uninstall or rename one of them.")
        return claims[0]

    def _collect(self, plugin: object, kind: Kind, package: str) -> list[Entry]:
        entries: list[Entry] = []

        def register(name: str, factory: Callable[..., Any]) -> None:
            if not isinstance(name, str) or "/" in name or not callable(factory):
                raise PluginError(f"register takes a name without a slash and a class, not {name!r} and {factory!r}.")
            entries.append(Entry(kind, name, factory, package))

        other_plugins = self._manager.get_plugins() - {plugin}
        self._manager.subset_hook_caller(f"register_{kind}s", other_plugins)(register=register)
        return entries


_lock = threading.RLock()  # re-entrant: a plugin may use the registry as it is imported
_registry: Registry | None = None


def registry() -> Registry:
    """The process's registry. Installed plugins load on first use."""
    global _registry
    with _lock:
        if _registry is None:
            _registry = Registry()
            try:
                _registry.load_installed()
            except KeyboardInterrupt:
                _registry = None
                raise
        return _registry


def register_plugin(plugin: object) -> None:
    """Add a module or object with `@hookimpl` functions, for a plugin that is not an installed package."""
    with _lock:
        registry().add(plugin, getattr(plugin, "__name__", type(plugin).__name__))


def unregister_plugin(plugin: object) -> None:
    """Undo `register_plugin`."""
    with _lock:
        registry().remove(plugin)


def name_of(plugin: object) -> str:
    """Return the name of a drafter or a verifier that is given by name or as an object."""
    return plugin if isinstance(plugin, str) else type(plugin).__name__
