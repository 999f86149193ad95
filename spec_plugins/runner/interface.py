"""The interface that every runner implements, for the target and for draft models alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from spec_plugins.errors import ForwardError
from spec_plugins.hf import compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kv_cache import KVCache, RowCache
from spec_plugins.runner.state import DecoderState
from spec_plugins.utils.transfers import Token


@dataclass(frozen=True)
class ForwardBatch:
    """The new tokens of one forward pass. A slot that is left out gains none."""

    tokens: Mapping[int, Sequence[Token]]  # by slot
    parents: Mapping[int, Sequence[int]] = field(default_factory=dict)  # by slot that has a tree; -1 for its root
    num_logits: int | None = None  # how many of each slot's last tokens need outputs; None for all
    layers: Sequence[int] = ()  # the hidden states to return, numbered as in transformers

    @property
    def query_len(self) -> int:
        return max(map(len, self.tokens.values()))

    def depths(self, slot: int) -> Sequence[int]:
        """Return how many tokens of the slot's block come before each token on its path."""
        if slot not in self.parents:
            return range(len(self.tokens.get(slot, ())))
        depths: list[int] = []
        for parent in self.parents[slot]:
            depths.append(depths[parent] + 1 if depths else 0)
        return depths

    def ancestors(self, slot: int, query_len: int) -> list[list[bool]]:
        """Return [query_len, query_len]: each token attends to itself and its ancestors, and padding to itself."""
        parents = self.parents.get(slot, range(-1, len(self.tokens.get(slot, ())) - 1))
        rows: list[list[bool]] = []
        for index in range(query_len):
            rows.append(list(rows[parents[index]]) if 0 < index < len(parents) else [False] * query_len)
            rows[-1][index] = True
        return rows

    def ancestor_table(self, slots: Sequence[int | None], query_len: int) -> Tensor:
        """Return `ancestors` as bools [slots, query_len, query_len] on the host. A chain includes its padding."""
        table = torch.ones((len(slots), query_len, query_len), dtype=torch.bool, device="cpu").tril_()
        for row, slot in enumerate(slots):
            if slot is not None and slot in self.parents:
                table[row] = torch.tensor(self.ancestors(slot, query_len), device="cpu")
        return table

    def first_output(self, slot: int) -> int:
        """Return the index of the slot's first token that needs outputs."""
        return 0 if self.num_logits is None else max(0, len(self.tokens[slot]) - self.num_logits)


@dataclass(frozen=True)
class ForwardOutput:
    """The outputs of all slots, flattened. They are valid until the runner's next pass."""

    logits: Tensor  # [positions, vocab]
    spans: Mapping[int, slice]  # by slot: its positions. Those in no span are padding.
    hidden_states: Mapping[int, Tensor] = field(default_factory=dict)  # by layer: [..., positions, width]

    @classmethod
    def from_padded(
        cls, batch: ForwardBatch, slots: Sequence[int], logits: Tensor, states: Sequence[Tensor], skipped: int = 0
    ) -> "ForwardOutput":
        """Flatten `logits` [rows, width, vocab], which omit `skipped` tokens, and the `states` of `batch.layers`."""
        width = logits.shape[1]
        spans = {}
        for row, slot in enumerate(slots):
            if slot in batch.tokens and (first := batch.first_output(slot)) < len(batch.tokens[slot]):
                spans[slot] = slice(row * width + first - skipped, row * width + len(batch.tokens[slot]) - skipped)
        flat = (state[..., -width:, :].flatten(-3, -2) for state in states)
        return cls(logits.flatten(0, 1), spans, dict(zip(batch.layers, flat, strict=True)))

    def logits_of(self, slot: int) -> Tensor:
        return self.logits[self.spans[slot]]


class ModelRunner(Protocol):
    """A model on a KV cache."""

    @property
    def cache(self) -> KVCache: ...

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        """Append the batch's tokens to the cache, and return their outputs."""

    def close(self) -> None:
        """Release what other calls can use."""


class RowRunner(ModelRunner, Protocol):
    """A model on contiguous rows. The native and static runners wrap another, which takes the passes they cannot."""

    state: DecoderState

    @property
    def cache(self) -> RowCache: ...

    def fork(self, traits: ModelTraits) -> "RowRunner":
        """Return a runner for a copy of the model, on a fork of the state."""


def checked_outputs(
    model: Any, outputs: Any, ids: Tensor, num_logits: int, layers: Sequence[int]
) -> tuple[Tensor, ...]:
    """Return a pass's logits, then the hidden states of `layers`. Each must cover `ids`, or its last `num_logits`."""
    hidden_states = compat.decoder_hidden_states(model, outputs) if layers else ()
    tensors = (outputs.logits, *(hidden_states[layer] for layer in layers))
    for index, tensor in enumerate(tensors):
        rows_and_width = tensor.shape[-3:-1] if index else tensor.shape[:-1]
        if rows_and_width not in (ids.shape, torch.Size((len(ids), num_logits))):
            found = f"{'hidden states' if index else 'logits'} of shape {list(tensor.shape)}"
            raise ForwardError(f"{type(model).__name__} returned {found} for tokens of shape {list(ids.shape)}.")
    return tensors
