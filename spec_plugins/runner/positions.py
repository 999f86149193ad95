"""The inputs that have an entry for each position: masks, position ids and token types, continued past the prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins.hf.traits import TOKEN_TYPES, ModelTraits
from spec_plugins.utils.transfers import to_device, upload

_ZEROED = "mm_token_type_ids"  # a new token is text. Of the other token types, it gets the last one's.


@dataclass(frozen=True)
class Positions:
    traits: ModelTraits
    batch_size: int
    mask: Tensor | None  # [batch, prompt]; every later position is visible
    offsets: Tensor | None  # [..., batch or 1, 1], on the host: a new token's position id, less its index in the cache
    token_types: Mapping[str, Tensor]  # the last of each row, [batch, 1]

    @classmethod
    def after_prompt(
        cls, traits: ModelTraits, model_kwargs: Mapping[str, Any], batch_size: int, length: int, explicit: bool
    ) -> "Positions":
        """With `explicit`, missing position ids count from 0. A padded prompt's are still left to the model."""
        mask = model_kwargs.get(traits.mask_key)
        given = model_kwargs.get(traits.position_key)
        offsets = None
        if given is not None:
            offsets = given[..., -1:].cpu() + 1 - length
        elif explicit and traits.takes_position_ids and (mask is None or mask.all()):
            offsets = torch.zeros((1, 1), dtype=torch.long, device="cpu")
        types = {name: model_kwargs[name][..., -1:] for name in TOKEN_TYPES if model_kwargs.get(name) is not None}
        return cls(traits, batch_size, mask, offsets, types)

    @property
    def left_to_the_model(self) -> bool:
        return self.traits.takes_position_ids and self.offsets is None

    @property
    def max_offset(self) -> int:
        """Left padding makes it negative."""
        return 0 if self.offsets is None else int(self.offsets.max())

    @cached_property
    def row_offsets(self) -> list[int]:
        rows = self.batch_size
        return [0] * rows if self.offsets is None else self.offsets.flatten().expand(rows).tolist()

    @cached_property
    def attended(self) -> list[np.ndarray | None]:
        """Each row's mask as bools, or None if it hides nothing."""
        if self.mask is None:
            return [None] * self.batch_size
        return [None if row.all() else row for row in (self.mask != 0).cpu().numpy()]

    def select(self, rows: list[int]) -> "Positions":
        """Return the positions of `rows`, for a batch that has no token types."""
        offsets = self.offsets if self.offsets is None or len(self.offsets) == 1 else self.offsets[rows]
        mask = None if self.mask is None else self.mask[upload(rows, self.mask.device)]
        return replace(self, batch_size=len(rows), mask=mask, offsets=offsets)

    def concat(self, other: "Positions") -> "Positions":
        """Return the positions of both batches, which have no token types."""
        device = self.traits.input_device
        both = (self, other)
        mask = offsets = None
        if given := [part.mask.shape[1] for part in both if part.mask is not None]:
            mask = torch.cat([part.padded_mask(max(given), device) for part in both])
        if self.offsets is not None:
            offsets = torch.tensor(self.row_offsets + other.row_offsets, device="cpu")[:, None]
        return replace(self, batch_size=self.batch_size + other.batch_size, mask=mask, offsets=offsets)

    def padded_mask(self, length: int, device: torch.device) -> Tensor:
        """Return the mask [batch, length]."""
        if self.mask is None:
            return torch.ones((self.batch_size, length), dtype=torch.long, device=device)
        return F.pad(self.mask.to(device), (0, length - self.mask.shape[1]), value=1)

    def for_block(
        self, lengths: Sequence[int], depths: Sequence[Sequence[int]], shifts: Tensor | None, device: torch.device
    ) -> dict[str, Any]:
        """Return the inputs of a pass in which rows of `lengths` read tokens at `depths` past them, then padding."""
        query_len = max(map(len, depths))
        inputs: dict[str, Any] = {self.traits.mask_key: self._mask_for_block(lengths, query_len, shifts, device)}
        for name, last in self.token_types.items():
            inputs[name] = (torch.zeros_like(last) if name == _ZEROED else last).repeat_interleave(query_len, dim=-1)
        if self.offsets is not None:
            # Padding repeats its row's last position, which the model is sure to have.
            indices = [
                [max(0, length + depth) for depth in (*row, *[row[-1] if row else -1] * (query_len - len(row)))]
                for length, row in zip(lengths, depths, strict=True)
            ]
            inputs[self.traits.position_key] = to_device(self.offsets + torch.tensor(indices, device="cpu"), device)
        return inputs

    def _mask_for_block(
        self, lengths: Sequence[int], query_len: int, shifts: Tensor | None, device: torch.device
    ) -> Tensor | None:
        end = max(lengths)
        if min(lengths) == end:
            return None if self.mask is None else self.padded_mask(end + query_len, device)
        mask = self.padded_mask(end, device)
        indices = torch.arange(end, device=device)
        if shifts is None:
            mask = mask * (indices < upload(lengths, device)[:, None])
        else:
            sources = indices - shifts.to(device)[:, None]
            mask = mask.gather(1, sources.clamp_min(0)) * (sources >= 0)
        return F.pad(mask, (0, query_len), value=1)
