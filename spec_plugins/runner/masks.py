"""4D attention masks, for the passes that a causal mask does not describe: trees, and static shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from spec_plugins.hf.traits import FULL_ATTENTION, SLIDING_ATTENTION, ModelTraits


def tree_mask(
    visible: Tensor,
    starts: Tensor,
    ancestors: Tensor,
    windows: Mapping[str, int | None],
    dtype: torch.dtype,
    first_keys: Mapping[str, int] | None = None,
) -> Any:
    """Return the additive mask [batch, 1, query_len, keys], or a dict of them by layer type if `windows` has several.

    Each row's block lies at the key index in `starts` [batch, 1]. A query attends to the keys before the block that are
    `visible` [batch, keys], and to its `ancestors` [batch, query_len, query_len] in the block. `first_keys` gives, by
    layer type, the first key that the cache will return.
    """
    query_len = ancestors.shape[-1]
    offsets = torch.arange(visible.shape[1], device=visible.device) - starts  # [batch, keys]; negative before the block
    in_block = offsets.clamp(0, query_len - 1)
    attended = ancestors.gather(2, in_block[:, None].expand(-1, query_len, -1)) & (offsets < query_len)[:, None]
    attended = torch.where(offsets[:, None] < 0, visible[:, None], attended)
    masks = {}
    for kind, window in windows.items():
        hidden = ~attended
        if window is not None:  # distance counts along the path, as if the block were a chain
            depths = ancestors.sum(-1) - 1
            key_depths = torch.where(offsets < 0, offsets, depths.gather(1, in_block))
            hidden = hidden | (depths[:, :, None] - key_depths[:, None] >= window)
        hidden = hidden[:, None, :, 0 if first_keys is None else first_keys[kind] :]
        # Each mask is a tensor of its own: CUDA's efficient attention refuses a slice that is not 16-byte aligned.
        masks[kind] = hidden.new_zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
    return masks if len(masks) > 1 else next(iter(masks.values()))


def first_keys(traits: ModelTraits, layers: Sequence[Any]) -> dict[str, int]:
    """Return, for each layer type, the first position that these `layers` of a cache are about to return."""
    kinds = getattr(traits.config, "layer_types", None) or [FULL_ATTENTION]
    firsts = {kind: layers[kinds.index(kind)].get_mask_sizes(0)[1] for kind in kinds}
    return firsts if len(firsts) > 1 else dict.fromkeys((FULL_ATTENTION, SLIDING_ATTENTION), *firsts.values())
