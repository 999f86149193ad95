"""Attention masks of our own, for the passes that a causal mask does not describe: trees, and static shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from spec_plugins import compat, traits
from spec_plugins.kernels.outliers import has_llm_int8
from spec_plugins.running import caches

Reach = Mapping[str, int | None]  # for each type of layer, how far back it sees

_FULL, _SLIDING = "full_attention", "sliding_attention"
_INPUTS = {"attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep", compat.CACHE_KEY}


def obstacle(model: Any, inputs: Mapping[str, Any]) -> str | None:
    """Why a mask and position ids are not enough to run `model` with these `inputs`, if they are not."""
    if has_llm_int8(model):
        return "LLM.int8 picks its outliers anew in each pass"
    if model.config.is_encoder_decoder or caches.is_recurrent(model):
        return "it has an encoder, or recurrent layers"
    if compat.attention_backend(model) not in ("sdpa", "eager"):
        return f"{compat.attention_backend(model)} attention takes no mask of ours"
    if not traits.takes_a_ready_mask(model) or not set(windows(model)) <= {_FULL, _SLIDING}:
        return f"{type(model).__name__} makes its own masks or positions"
    if len(set(caches.windows(model).values()) - {None}) > 1:
        return "its layers have windows of several lengths"
    others = {name for name, value in inputs.items() if isinstance(value, Tensor | Mapping)} - _INPUTS
    if others or getattr(inputs.get("position_ids"), "ndim", 2) != 2:
        return f"the call has the input {min(others, default='position_ids')}"
    return None


def windows(model: Any) -> dict[str, int | None]:
    """For each type of layer, how far back it sees."""
    config = traits.text_config(model)
    window = caches.shortest_window(model) if traits.masks_its_window(model) else None
    kinds = getattr(config, "layer_types", None) or [_SLIDING if window else _FULL]
    return {kind: window if kind == _SLIDING else None for kind in kinds}


def first_columns(model: Any, layers: Sequence[Any]) -> dict[str, int]:
    """For each type of layer, the first column that these `layers` of a cache are about to show it."""
    kinds = getattr(traits.text_config(model), "layer_types", None) or [_FULL]
    firsts = {kind: layers[kinds.index(kind)].get_mask_sizes(0)[1] for kind in kinds}
    return firsts if len(firsts) > 1 else dict.fromkeys((_FULL, _SLIDING), *firsts.values())


def by_layer(
    reach: Reach, unseen: Tensor, distance: Tensor, dtype: torch.dtype, firsts: Mapping[str, int] | None = None
) -> Any:
    """What the model takes as its mask. `unseen` and `distance` are [rows, 1, queries, columns]."""
    masks = {}
    for kind, window in reach.items():
        hidden = unseen if window is None else unseen | (distance >= window)
        hidden = hidden if firsts is None else hidden[..., firsts[kind] :]
        # Each mask is a tensor of its own: CUDA's efficient attention refuses a slice that is not 16-byte aligned.
        masks[kind] = hidden.new_zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
    return masks if len(masks) > 1 else next(iter(masks.values()))


def of_trees(parents: Sequence[Sequence[int]], visible: Tensor) -> tuple[Tensor, Tensor]:
    """`unseen` and `distance` for a tree in each row, after the columns of `visible` [rows, columns]."""
    (rows, end), width = visible.shape, max(map(len, parents))
    lines = []  # for each token, which of its block it sees: itself and its ancestors
    for tree in parents:
        seen: list[list[bool]] = []
        for place in range(width):
            seen.append(list(seen[tree[place]]) if 0 < place < len(tree) else [False] * width)
            seen[-1][place] = True
        lines.append(seen)
    ancestors = torch.tensor(lines, device=visible.device)
    columns = end + ancestors.sum(-1) - 1  # where each would lie in a chain
    keys = torch.cat([torch.arange(end, device=visible.device).expand(rows, end), columns], dim=1)
    unseen = ~torch.cat([visible[:, None].expand(rows, width, end), ancestors], dim=2)
    return unseen[:, None], (columns[:, :, None] - keys[:, None])[:, None]
