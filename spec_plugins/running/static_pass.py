"""A pass whose shapes do not depend on the length of the text: lengths, masks and positions are all tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from spec_plugins import compat, traits
from spec_plugins.kernels.decoder import Rooms
from spec_plugins.running import masks


def obstacle(model: Any, inputs: Mapping[str, Any]) -> str | None:
    """Why `model` needs dynamic shapes with these `inputs`, if it does."""
    if compat.is_sharded(model) or traits.is_offloaded(model) or len(traits.devices(model)) > 1:
        return "it is offloaded, or spread over devices"
    return masks.obstacle(model, inputs)


def forward(
    model: Any,
    options: Mapping[str, Any],
    reach: masks.Reach,
    rooms: Rooms,
    visible: Tensor,
    ids: Tensor,
    places: Tensor,
) -> Tensor:
    """Logits [rows, width, vocab] after `ids`, whose keys and values go into `rooms` after each row's own length.

    `visible` [rows, capacity] is false at padding. `places` [3, rows] holds each row's length, how many of its `ids`
    are not filler, and its position less its column. Whatever lies past a row's length is masked, so a rollback is
    only a lower length. `options` are further keywords of the model.
    """
    lengths, counts, offsets = places[:, :, None].unbind()
    steps = torch.arange(ids.shape[1], device=ids.device)
    columns = lengths + steps
    positions = (offsets + lengths + torch.minimum(steps, counts - 1)).clamp_min(0)  # filler repeats the last
    distance = columns[:, None, :, None] - torch.arange(visible.shape[1], device=ids.device)
    unseen = (distance < 0) | ~visible[:, None, None, :]
    mask = masks.by_layer(reach, unseen, distance, model.dtype)
    cache = DynamicCache()
    cache.layers = [_Slots(pair, columns) for pair in rooms]
    inputs = {"attention_mask": mask, "position_ids": positions, compat.CACHE_KEY: cache, **options}
    return model(input_ids=ids, **inputs, use_cache=True, return_dict=True).logits


class _Slots(DynamicLayer):
    """One layer of the cache, for one pass."""

    def __init__(self, rooms: tuple[Tensor, ...], columns: Tensor) -> None:
        super().__init__()
        self._rooms, self._columns = rooms, columns

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        for room, block in zip(self._rooms, (keys, values), strict=True):
            room.scatter_(2, self._columns[:, None, :, None].expand_as(block), block.to(room.dtype))
        self.keys, self.values = self._rooms[0].to(keys.dtype), self._rooms[1].to(values.dtype)
        return self.keys, self.values
