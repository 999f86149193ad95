"""Start the drafters that a config stands for: a single one, or the members of a `Team`."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from spec_plugins.api.drafter import Call, Drafter, DraftState, Team
from spec_plugins.config import AssistantConfig, EngineConfig
from spec_plugins.errors import ConfigError, PluginError, UnsupportedError
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.plugins.registry import name_of
from spec_plugins.spec_decode.drafter_slot import DrafterSlot

MAX_MEMBERS = 8


def start_team(config: AssistantConfig, call: Call, find: Callable[[AssistantConfig], Drafter]) -> list[DrafterSlot]:
    """Return the drafters, each with its first state. A team in a team is flattened."""
    team: list[DrafterSlot] = []
    waiting = [config]
    with ExitStack() as on_error:
        for _ in range(2 * MAX_MEMBERS):  # bounded, because a team may contain itself
            config = waiting.pop(0)
            drafter = find(config)
            name = name_of(config.drafter)
            started = drafter.start(call)
            if isinstance(started, Team):
                waiting[:0] = map(_member_config, started.drafters)
            elif isinstance(started, DraftState):
                namesakes = sum(member.name.partition(" #")[0] == name for member in team)
                if namesakes:
                    name = f"{name} #{namesakes + 1}"
                team.append(DrafterSlot(name, started, partial(drafter.start, call)))
                on_error.callback(team[-1].states.close)
                if set(team[-1].layers) - {-1} and ModelTraits(call.target).has_residual_streams:
                    raise UnsupportedError(
                        f"The drafter {name!r} reads inner hidden states of several residual streams."
                    )
            else:
                raise PluginError(f"The drafter {name!r} must return a DraftState or a Team from start.")
            if not waiting:
                break
        if waiting or not 0 < len(team) <= MAX_MEMBERS:
            raise ConfigError(f"A team takes 1 to {MAX_MEMBERS} drafters.")
        on_error.pop_all()
    return team


def _member_config(value: object) -> AssistantConfig:
    config = AssistantConfig.parse(value)
    if (config.verifier, config.draft_tokens, config.engine) != (None, "auto", EngineConfig()):
        raise ConfigError("verifier, draft_tokens and engine are for the whole call, not for one drafter of a team.")
    return config
