"""The conformance kit: checks for a drafter or a verifier, on tiny random models, with no network."""

import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from spec_plugins.conformance.checks import CHECKS, NotApplicable
from spec_plugins.conformance.spy import Failure
from spec_plugins.conformance.subject import Subject
from spec_plugins.errors import ConfigError, PluginError, unknown


def check(plugin: Any, only: str | None = None) -> None:
    """Raise `PluginError` unless `plugin` passes every check, or the `only` one.

    `plugin` is a drafter's or a verifier's name, such an object, or an `assistant=` dict.
    """
    failed = [f"{name}: {detail}" for name, outcome, detail in run(plugin, only) if outcome == "FAILED"]
    if failed:
        raise PluginError("\n".join(["The plugin fails the conformance kit.", *failed]))


def run(plugin: Any, only: str | None = None) -> Iterator[tuple[str, str, str]]:
    """Yield each check's name, its verdict (passed, skipped or FAILED), and the reason."""
    if only is not None and only not in CHECKS:
        raise unknown("check", only, CHECKS)
    subject = Subject(plugin)

    def seeded(name: str) -> None:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(0)
            CHECKS[name](subject)

    names = list(CHECKS) if only is None else [only]
    for name in names:
        yield name, *verdict(partial(seeded, name), fatal=(ConfigError,))


def verdict(check: Callable[[], str | None], fatal: tuple[type[Exception], ...] = ()) -> tuple[str, str]:
    """Run `check`. Return its verdict, and the reason or what it returned. Only a `fatal` error is raised."""
    try:
        return "passed", check() or ""
    except NotApplicable as reason:
        return "skipped", str(reason)
    except Failure as failure:
        return "FAILED", str(failure)
    except fatal:
        raise
    except Exception as error:
        return "FAILED", _described(error)


def _described(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {error}"
