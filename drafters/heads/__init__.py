"""Trained heads: small networks that draft from the target's own hidden states.

Each kind's network is imported when it first starts, since transformers' layers take a second to import.
"""

import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn

from spec_plugins import Call, ConfigError, Drafter, DraftState

from .._shared import Bits, check_device, for_drafting
from .checkpoint import Checkpoint, head_kind, takes_4d_masks
from .mtp import cached_layers
from .mtp_rows import MtpRowState
from .mtp_state import MtpState

if TYPE_CHECKING:
    from .model import HeadModel


@dataclass(frozen=True)
class _HeadDrafter(Drafter):
    model: Any  # a hub id, a folder, or a head that its own package has loaded
    bits: Bits = "auto"
    device: str | None = None  # by default the target's

    kinds: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike | nn.Module):
            type_name = type(self.model).__name__
            raise ConfigError(f"The option 'model' must be a hub id, a folder or a loaded head, not {type_name}.")

    def _cached(self, call: Call, build: Callable[[Checkpoint, str], Any], *key: Any) -> Any:
        """Return `build(checkpoint, device)`, cached until the target's embeddings or output layer change.

        For a head that was given as a loaded module, a change to its own weights counts too.
        """
        is_loaded = isinstance(self.model, nn.Module)
        device = self.device or str(call.device)

        def load() -> Any:
            check_device(device)
            checkpoint = Checkpoint(self.model)
            kind = head_kind(checkpoint.config)
            if kind not in self.kinds:
                reason = f"it is for the drafter {kind!r}" if kind else "it is no head. Is it a draft model?"
                raise ConfigError(f"The drafter {self.kinds[0]!r} cannot load {checkpoint.name!r}: {reason}")
            return build(checkpoint, device)

        watched = [call.target.get_input_embeddings(), call.target.get_output_embeddings()]
        if is_loaded:
            watched.append(self.model)
        source = self.model if is_loaded else os.fspath(self.model)
        return call.cached((*key, source, self.bits, device), load, call.version(nn.ModuleList(watched)))


@dataclass(frozen=True)
class _TappingDrafter(_HeadDrafter):
    """A head whose config says which of the target's hidden states it reads."""

    target_layers: Sequence[int] = ()  # indices in the target's `hidden_states`, in place of those in the config

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.target_layers, list | tuple) or set(map(type, self.target_layers)) - {int}:
            raise ConfigError(f"The option 'target_layers' must be a list of indices, not {self.target_layers!r}.")

    @abstractmethod
    def _classes(self) -> tuple[type["HeadModel"], Callable[[Call, Any], DraftState]]:
        """Return the classes of the network and of its draft state."""

    def start(self, call: Call) -> DraftState:
        network, state_class = self._classes()

        def build(checkpoint: Checkpoint, device: str) -> "HeadModel":
            return for_drafting(network.load(checkpoint, call.target, self.target_layers, device), self.bits)

        return state_class(call, self._cached(call, build, network, tuple(self.target_layers)))


@dataclass(frozen=True)
class Eagle3Drafter(_TappingDrafter):
    """An EAGLE-3 head (Li et al. 2025, arXiv 2503.01840), which drafts a tree a level at a time."""

    kinds = ("eagle3",)

    def _classes(self) -> tuple[type["HeadModel"], Callable[[Call, Any], DraftState]]:
        from .eagle3 import Eagle3Model
        from .eagle3_state import Eagle3State

        return Eagle3Model, Eagle3State


@dataclass(frozen=True)
class DFlashDrafter(_TappingDrafter):
    """A DFlash or DFlash 2 head (arXiv 2602.06036), which drafts a block in one pass."""

    kinds: ClassVar[tuple[str, ...]] = ("dflash", "dspark")

    def _classes(self) -> tuple[type["HeadModel"], Callable[[Call, Any], DraftState]]:
        from .dflash import DFlashModel
        from .dflash_state import DFlashState

        return DFlashModel, DFlashState


@dataclass(frozen=True)
class DSparkDrafter(DFlashDrafter):
    """A DSpark head: DFlash, with each token's logits corrected for the token before it."""

    kinds = ("dspark", "dflash")


@dataclass(frozen=True)
class Gemma4Drafter(_HeadDrafter):
    """A Gemma 4 assistant model, which attends to the target's own keys and values."""

    kinds = ("gemma4",)

    def start(self, call: Call) -> DraftState:
        from .gemma4 import Gemma4Assistant
        from .gemma4_state import Gemma4State

        def build(checkpoint: Checkpoint, device: str) -> Gemma4Assistant:
            return Gemma4Assistant(self.model, call.target, self.bits, device)

        return Gemma4State(call, self._cached(call, build, Gemma4Assistant))


@dataclass(frozen=True)
class MtpDrafter(Drafter):
    """The multi-token prediction layers in the target's own checkpoint (DeepSeek-V3, arXiv 2412.19437)."""

    bits: Bits = "auto"

    def start(self, call: Call) -> DraftState:
        layers = cached_layers(call, self.bits)
        is_plain = hasattr(layers, "kv_shapes") and takes_4d_masks(layers)
        return (MtpState if is_plain else MtpRowState)(call, layers)
