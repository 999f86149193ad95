"""What a native pass reads of a `generate` call's prompts. Images and sounds go through the model's own encoder."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from spec_plugins.config import Kernels
from spec_plugins.hf import compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.routing import routed
from spec_plugins.kernels.segments import Segment
from spec_plugins.models.decoder import MAX_TOKENS, Decoder
from spec_plugins.probe.stand_in import stand_in

_WITHOUT_EFFECT = {"use_cache", "return_dict", "logits_to_keep", "output_hidden_states", compat.CACHE_KEY}


class NotNative(Exception):
    """The native pass cannot read these inputs as the model would. The text is the reason."""


@dataclass(frozen=True)
class TowerInputs:
    """Each tensor has the positions that a given cache lacks."""

    position_ids: Tensor | None  # [rows or 1, positions], or with a last dimension for Qwen-VL's three axes
    embeddings: Tensor | None = None  # [rows, positions, ...]; None where the tokens say it all
    horizons: Mapping[int | None, np.ndarray] = field(default_factory=dict)  # [rows, positions]; see `Segment`


def tower_inputs(
    decoder: Decoder, kernels: Kernels, inputs: dict[str, Any], masks: np.ndarray, past_length: int
) -> TowerInputs:
    """`inputs` are those of the model's `forward`, and `masks` [rows, length] is the call's attention mask."""
    traits = decoder.traits
    given = {name: value for name, value in inputs.items() if value is not None and name not in _WITHOUT_EFFECT}
    is_text = given.keys() <= {"input_ids", "attention_mask", "position_ids"}
    is_captured = traits.is_multimodal and not is_text
    if is_captured:
        given = _captured(traits, kernels, inputs)
    mask = given.pop("attention_mask", None)
    position_ids = _position_ids(given.pop("position_ids", None))
    embeddings = decoder.builder.given_embeddings(given) if "inputs_embeds" in given else None
    if others := given.keys() - {"input_ids"}:
        raise NotNative(f"the text model gets the input {min(others)}")
    return TowerInputs(position_ids, embeddings, _horizons(traits, mask, masks, past_length) if is_captured else {})


class _Captured(Exception):
    pass


def _captured(traits: ModelTraits, kernels: Kernels, inputs: dict[str, Any]) -> dict[str, Any]:
    """Run a multimodal model up to the call of its text tower, and return the arguments of that call."""
    twin = ModelTraits(stand_in(traits, shallow=False))
    names = inspect.signature(twin.tower.forward).parameters
    captured: dict[str, Any] = {}

    def capture(*arguments: Any, **keywords: Any) -> NoReturn:
        captured.update(zip(names, arguments, strict=False), **keywords)
        raise _Captured

    twin.tower.forward = capture
    try:
        with routed(traits, kernels)():
            twin.model(**inputs)
    except _Captured:
        pass
    # A wrapper hands on the keywords that it does not know, and the tower does nothing with those for the media.
    unused = _WITHOUT_EFFECT | (traits.media_arguments - names.keys())
    return {name: value for name, value in captured.items() if value is not None and name not in unused}


def _position_ids(position_ids: Tensor | None) -> Tensor | None:
    if position_ids is None or position_ids.dim() == 2:
        return position_ids
    by_axis = position_ids[-3:]  # time, height and width; of four axes, the first has plain text positions
    if len(by_axis) != 3 or (by_axis[..., -1] != by_axis[0, :, -1]).any():
        raise NotNative("the prompt ends within an image, where the axes of its positions differ")
    return by_axis.movedim(0, -1)


def _horizons(traits: ModelTraits, masks: Any, attended: np.ndarray, start: int) -> dict[int | None, np.ndarray]:
    """Return how far ahead each token sees in the `masks` that a wrapper has made, which are by layer type."""
    if not isinstance(masks, Mapping):
        if getattr(masks, "ndim", 2) != 2:
            masks = dict.fromkeys(traits.mask_windows, masks)
        else:
            return {}
    length = attended.shape[1]
    queries = np.arange(start, length)
    horizons = {}
    for layer_type, window in traits.mask_windows.items():
        if (mask := masks.get(layer_type)) is None or mask.dim() != 4:
            continue
        sees = (mask if mask.dtype is torch.bool else mask == 0)[:, 0].expand(len(attended), -1, -1).numpy()
        first_key = length - sees.shape[-1]
        last_visible = length - 1 - sees[..., ::-1].argmax(-1)
        horizon = np.maximum(queries, np.where(sees.any(-1), last_visible, 0))
        horizon = np.where(attended[:, start:], horizon, queries)
        for row, own in enumerate(horizon):
            segment = Segment(row, start, length, attended[row], horizons={window: own})
            is_real = attended[row, start:]
            if first_key < 0 or (segment.visible(queries, first_key, window) != sees[row])[is_real].any():
                raise NotNative("the model gives the prompt a mask of its own")
        if (horizon - queries).max() >= MAX_TOKENS:
            raise NotNative(f"more than {MAX_TOKENS} tokens of an image attend to each other")
        if (horizon != queries).any():
            horizons[window] = horizon
    return horizons
