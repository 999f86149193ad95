"""Trained heads: small networks that draft from the target's own hidden states.

Each kind's network is imported when it first starts, since transformers' layers take a second to import.
"""

import os
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn

from spec_plugins import Call, ConfigError, Drafter, DraftState

from .._shared import Bits, check_device, for_drafting
from .checkpoint import Checkpoint, head_kind
from .mtp import MtpState, cached_layers

if TYPE_CHECKING:
    from .model import HeadModel


@dataclass(frozen=True)
class _HeadDrafter(Drafter):
    model: Any  # a hub id, a folder, or a head that its own package has loaded
    bits: Bits = "auto"
    device: str | None = None  # by default the target's
    target_layers: Sequence[int] = ()  # indices in the target's `hidden_states`, in place of those in the config

    kinds: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike | nn.Module):
            found = type(self.model).__name__
            raise ConfigError(f"The option 'model' must be a hub id, a folder or a loaded head, not {found}.")
        if not isinstance(self.target_layers, list | tuple) or {type(each) for each in self.target_layers} - {int}:
            raise ConfigError(f"The option 'target_layers' must be a list of indices, not {self.target_layers!r}.")

    @abstractmethod
    def _classes(self) -> tuple[type["HeadModel"], Any]:
        """Return the classes of the network and of its draft state."""

    def start(self, call: Call) -> DraftState:
        network, state = self._classes()
        is_loaded, device = isinstance(self.model, nn.Module), self.device or str(call.device)
        key = network, self.model if is_loaded else os.fspath(self.model), self.bits, device, tuple(self.target_layers)
        watched = [call.target.get_input_embeddings(), call.target.get_output_embeddings(), *[self.model] * is_loaded]
        version = call.version(nn.ModuleList(watched))
        return state(call, call.cached(key, lambda: self._load(network, call.target, device), version))

    def _load(self, network: type["HeadModel"], target: Any, device: str) -> "HeadModel":
        check_device(device)
        checkpoint = Checkpoint(self.model)
        if (kind := head_kind(checkpoint.config)) not in self.kinds:
            found = f"it is for the drafter {kind!r}" if kind else "it is no head. Is it a draft model?"
            raise ConfigError(f"The drafter {self.kinds[0]!r} cannot load {checkpoint.name!r}: {found}")
        return for_drafting(network.load(checkpoint, target, self.target_layers).to(device), self.bits)


@dataclass(frozen=True)
class Eagle3Drafter(_HeadDrafter):
    """An EAGLE-3 head (Li et al. 2025, arXiv 2503.01840), which drafts a tree a level at a time."""

    kinds = ("eagle3",)

    def _classes(self) -> tuple[type["HeadModel"], Any]:
        from .eagle3 import Eagle3Model
        from .eagle3_state import Eagle3State

        return Eagle3Model, Eagle3State


@dataclass(frozen=True)
class DFlashDrafter(_HeadDrafter):
    """A DFlash or DFlash 2 head (arXiv 2602.06036), which drafts a block in one pass."""

    kinds: ClassVar[tuple[str, ...]] = ("dflash", "dspark")

    def _classes(self) -> tuple[type["HeadModel"], Any]:
        from .dflash import DFlashModel
        from .dflash_state import DFlashState

        return DFlashModel, DFlashState


@dataclass(frozen=True)
class DSparkDrafter(DFlashDrafter):
    """A DSpark head: DFlash, with each token's logits corrected for the token before it."""

    kinds = ("dspark", "dflash")


@dataclass(frozen=True)
class MtpDrafter(Drafter):
    """The multi-token prediction layers in the target's own checkpoint (DeepSeek-V3, arXiv 2412.19437)."""

    bits: Bits = "auto"

    def start(self, call: Call) -> DraftState:
        return MtpState(call, cached_layers(call, self.bits))
