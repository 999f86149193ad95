"""The hooks that a plugin implements. Its module goes in the entry-point group `spec_plugins`."""

from collections.abc import Callable

import pluggy

from spec_plugins.api.drafter import Drafter
from spec_plugins.api.verifier import Verifier

PROJECT = "spec_plugins"

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def register_drafters(register: Callable[[str, Callable[..., Drafter]], None]) -> None:
    """Call `register(name, factory)` for each drafter. The factory's parameters are the drafter's options."""


@hookspec
def register_verifiers(register: Callable[[str, Callable[..., Verifier]], None]) -> None:
    """Call `register(name, factory)` for each verifier. The factory's parameters are the verifier's options."""
