"""A pass whose shapes do not depend on the length of the text: lengths, masks and positions are all tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from spec_plugins.hf import compat
from spec_plugins.kv_cache.ragged import KVBuffers
from spec_plugins.runner import masks
from spec_plugins.runner.interface import checked_outputs


def static_forward(
    model: Any,
    options: Mapping[str, Any],
    windows: Mapping[str, int | None],
    layers: Sequence[int],
    kv_buffers: KVBuffers,
    visible: Tensor,
    row_table: Tensor,
    ids: Tensor,
    ancestors: Tensor,
) -> tuple[Tensor, ...]:
    """Return the logits after `ids` [batch, width], then the hidden states of `layers`.

    `row_table` [3, batch] holds each row's cached length, how many of its `ids` are not padding, and its position
    offset. Keys and values go into `kv_buffers` after each row's own length. Whatever lies further is masked, so a
    rollback is only a lower length. `visible` and `ancestors` are as in `tree_mask`, and `options` go to the model.
    """
    lengths, counts, offsets = row_table[:, :, None].unbind()
    steps = torch.arange(ids.shape[1], device=ids.device)
    depths = torch.where(steps < counts, ancestors.sum(-1) - 1, -1)  # padding repeats the last cached position
    cache = DynamicCache()
    slot_mapping = lengths + steps
    cache.layers = [_StaticLayer(pair, slot_mapping) for pair in kv_buffers]
    inputs = {
        "attention_mask": masks.tree_mask(visible, lengths, ancestors, windows, model.dtype),
        "position_ids": (offsets + lengths + depths).clamp_min(0),
        compat.CACHE_KEY: cache,
        **options,
        **({"output_hidden_states": True} if layers else {}),
    }
    outputs = model(input_ids=ids, **inputs, use_cache=True, return_dict=True)
    return checked_outputs(model, outputs, ids, ids.shape[1], layers)


class _StaticLayer(DynamicLayer):
    """One layer of the KV cache, for one pass. `slot_mapping` [batch, width] is each token's index in its row."""

    def __init__(self, kv_buffers: tuple[Tensor, ...], slot_mapping: Tensor) -> None:
        super().__init__()
        self._kv_buffers = kv_buffers
        self._slot_mapping = slot_mapping

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        slot_mapping = self._slot_mapping.to(keys.device)[:, None, :, None]
        for buffer, block in zip(self._kv_buffers, (keys, values), strict=True):
            buffer.scatter_(2, slot_mapping.expand_as(block), block.to(buffer.dtype))
        self.keys = self._kv_buffers[0].to(keys.dtype)
        self.values = self._kv_buffers[1].to(values.dtype)
        return self.keys, self.values
