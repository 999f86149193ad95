"""The plugin protocols. They import no torch, and they only ever gain members.

Plugins build only `Draft` and `Team`, and read the other dataclasses by name.
"""

from spec_plugins.api.drafter import (
    Call,
    Draft,
    Drafter,
    DraftRequest,
    DraftRunner,
    DraftState,
    Features,
    Feedback,
    Sampler,
    Scored,
    Team,
)
from spec_plugins.api.verifier import Block, Position, Verifier

__all__ = [
    "Block",
    "Call",
    "Draft",
    "DraftRequest",
    "DraftRunner",
    "DraftState",
    "Drafter",
    "Features",
    "Feedback",
    "Position",
    "Sampler",
    "Scored",
    "Team",
    "Verifier",
]
