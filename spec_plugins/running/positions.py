"""The inputs that have an entry for each position: masks, position ids and token types, continued past the prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins import traits

_ZEROED = "mm_token_type_ids"  # a new token is text. Of the other token types, it gets the last one's.


class Positions:
    """`inputs` are a model's, as they stand for a prompt of `columns` positions."""

    def __init__(self, model: Any, inputs: Mapping[str, Any], columns: int, counted: bool) -> None:
        """`counted` makes up missing position ids, unless there is padding, which each model counts in its own way."""
        self._mask_key, self._key = traits.mask_key(model), traits.position_key(model)
        self._mask: Tensor | None = inputs.get(self._mask_key)
        self._types = {name: inputs[name][..., -1:] for name in traits.TOKEN_TYPES if inputs.get(name) is not None}
        self._offsets: Tensor | None = None  # [..., batch or 1, 1]: a new token's position, less its column
        takes_them = traits.takes(model, self._key)
        if inputs.get(self._key) is not None:
            self._offsets = inputs[self._key][..., -1:] + 1 - columns
        elif counted and takes_them and (self._mask is None or self._mask.all()):
            self._offsets = torch.zeros((1, 1), dtype=torch.long, device="cpu")
        self.left_to_the_model = takes_them and self._offsets is None

    @property
    def lead(self) -> int:
        """How far the highest position is ahead of its column. Left padding makes it negative."""
        return 0 if self._offsets is None else int(self._offsets.max())

    @property
    def mask(self) -> Tensor | None:
        """Over the prompt."""
        return self._mask

    def offsets(self, rows: int) -> list[int]:
        """For each row, a new token's position less its column."""
        return [0] * rows if self._offsets is None else self._offsets.flatten().expand(rows).tolist()

    def left_padding(self, rows: int) -> list[int] | None:
        """How many columns of each row are masked. None unless they all lie at its start."""
        if self._mask is None:
            return [0] * rows
        seen = self._mask != 0
        return (~seen).sum(1).tolist() if (seen[:, 1:] >= seen[:, :-1]).all() else None

    def of_block(
        self, lengths: Sequence[int], depths: Sequence[Sequence[int]], shifts: Tensor | None, device: torch.device
    ) -> dict[str, Any]:
        """For a pass in which rows that hold `lengths` columns read tokens at `depths` past them, and then filler."""
        width = max(map(len, depths))
        inputs: dict[str, Any] = {self._mask_key: self._full_mask(lengths, width, shifts, device)}
        for name, last in self._types.items():
            inputs[name] = (torch.zeros_like(last) if name == _ZEROED else last).repeat_interleave(width, dim=-1)
        if self._offsets is not None:
            # Filler repeats its row's last position, which the model is sure to have.
            columns = [
                [max(0, length + depth) for depth in (*row, *[row[-1] if row else -1] * (width - len(row)))]
                for length, row in zip(lengths, depths, strict=True)
            ]
            inputs[self._key] = self._offsets.to(device) + torch.tensor(columns, device=device)
        return inputs

    def _full_mask(
        self, lengths: Sequence[int], width: int, shifts: Tensor | None, device: torch.device
    ) -> Tensor | None:
        end, mask = max(lengths), self._mask
        if min(lengths) == end:
            return None if mask is None else F.pad(mask, (0, end + width - mask.shape[1]), value=1)
        mask = torch.ones((len(lengths), 0), dtype=torch.long, device=device) if mask is None else mask.to(device)
        mask, columns = F.pad(mask, (0, end - mask.shape[1]), value=1), torch.arange(end, device=device)
        if shifts is None:
            mask = mask * (columns < torch.tensor(lengths, device=device)[:, None])
        else:
            sources = columns - shifts.to(device)[:, None]
            mask = mask.gather(1, sources.clamp_min(0)) * (sources >= 0)
        return F.pad(mask, (0, width), value=1)
