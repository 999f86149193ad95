"""The attention of EAGLE-3's and DFlash's networks, over a workspace's whole capacity."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention import Pass, within_reach
from .state import slots_from, write


def kv_shapes(head: Any) -> list[tuple[int, int, torch.dtype]]:
    config = head.config
    return 2 * config.num_hidden_layers * [(config.num_key_value_heads, config.head_dim, head.norm.weight.dtype)]


class PaddedPass(Pass):
    """A pass in which every row has the same number of tokens. They lie end to end, as in any `Pass`."""

    def __init__(
        self, head: Any, buffers: Sequence[Tensor], slots: Tensor, key_positions: Tensor, visible: Tensor
    ) -> None:
        """`slots` [rows, width] are the tokens' own. `key_positions` [rows, capacity] gives the position of each slot.

        `visible` [rows, width or 1, capacity] says which slots a token may see, before causality and any window.
        """
        self._buffers = buffers
        self._slots = slots
        self._visible = visible
        self._keys = key_positions[:, None]
        self._queries = key_positions.gather(1, slots)[..., None]
        self._masks: dict[tuple[bool, int | None], Tensor] = {}
        super().__init__(self._queries.view(1, -1), head.rotary, head.norm.weight)

    @classmethod
    def after(cls, head: Any, buffers: Sequence[Tensor], starts: Tensor, width: int) -> "PaddedPass":
        """Return a pass over `width` consecutive positions of each row, from `starts` [rows] on."""
        capacity = buffers[0].shape[2]
        keys = torch.arange(capacity, device=starts.device).expand(len(starts), -1)
        return cls(head, buffers, slots_from(starts, width, capacity), keys, (keys < starts[:, None] + width)[:, None])

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        for buffer, new in zip(self._buffers[2 * layer :], (keys, values), strict=False):
            write(buffer, self._slots, new.unflatten(0, self._slots.shape).transpose(1, 2))

    def attend(self, layer: int, queries: Tensor, is_causal: bool, window: int | None) -> Tensor:
        """The query heads that share a key head are folded into the token axis, so no kernel has to repeat the keys."""
        keys, values = self._buffers[2 * layer : 2 * layer + 2]
        rows, width = self._slots.shape
        group = queries.shape[1] // keys.shape[1]
        if (is_causal, window) not in self._masks:
            visible = self._visible & within_reach(self._queries, self._keys, is_causal, window or keys.shape[2])
            self._masks[is_causal, window] = visible.repeat(1, group, 1)[:, None]
        grouped = queries.view(rows, width, keys.shape[1], group, -1).permute(0, 2, 3, 1, 4).flatten(2, 3).contiguous()
        outputs = F.scaled_dot_product_attention(grouped, keys, values, self._masks[is_causal, window])
        return outputs.unflatten(2, (group, width)).permute(0, 3, 1, 2, 4).reshape(rows * width, -1)
