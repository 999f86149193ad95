"""What this package raises."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class SpecPluginsError(Exception):
    """The base of this package's own errors."""


class ConfigError(SpecPluginsError, ValueError):
    """`assistant=`, a config file or a flag is wrong."""


class UnsupportedError(SpecPluginsError, ValueError):
    """The call is valid, but speculation cannot serve it exactly."""


class ForwardError(UnsupportedError):
    """A model cannot read a block of tokens: its output has the wrong shape, or it is a draft model and has raised."""


class PluginError(SpecPluginsError, RuntimeError):
    """A plugin is at fault: it claims a name that is taken, or it breaks the protocol."""


def unknown(kind: str, name: object, choices: Iterable[str], hint: str = "") -> ConfigError:
    """The error for a name that is not among `choices`."""
    names = sorted(choices)
    message = f"Unknown {kind} {name!r}. Choices: {', '.join(names) or '(none)'}."
    if close := get_close_matches(str(name), names, n=1):
        message += f" Did you mean {close[0]!r}?"
    return ConfigError(f"{message} {hint}".rstrip())


def describe(error: Exception) -> str:
    """Return another library's error as part of one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def require(feature: str, *packages: str) -> None:
    """Raise unless the optional `packages` are installed."""
    if missing := [package for package in packages if find_spec(package) is None]:
        raise ConfigError(f"{feature} needs {' and '.join(missing)}: pip install {' '.join(missing)}")
