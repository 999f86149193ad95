"""The text towers of Qwen-VL, whose rotary embeddings have a section for each of time, height and width."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins.models.builder import EXTRAS, FLOAT32, Rope
from spec_plugins.models.llama import Llama
from spec_plugins.models.moe import Qwen3Moe


class Qwen2VL(Llama):
    def rotary_embedding(self, position_ids: Tensor, rope: Rope) -> Sequence[Tensor]:
        """`position_ids` are [tokens, 3], or [tokens] for text, on which the axes agree."""
        by_axis = position_ids.T if position_ids.dim() == 2 else position_ids.expand(3, -1)
        return self.rotary(FLOAT32, by_axis[:, None])


class Qwen3VL(Qwen2VL, Qwen3Moe):
    """DeepStack: after each of its first layers, an image's tokens gain features from another layer of the encoder."""

    @property
    def _depth(self) -> int:
        return len(self.traits.model.config.vision_config.deepstack_visual_indexes)

    def embed(self, ids: Tensor) -> Tensor:
        embeddings = super().embed(ids)
        return F.pad(embeddings, (0, self._depth * embeddings.shape[-1]))

    def given_embeddings(self, inputs: dict[str, Any]) -> Tensor:
        embeddings = super().given_embeddings(inputs)
        is_visual = inputs.pop("visual_pos_masks", None)
        features = embeddings.new_zeros((self._depth, *embeddings.shape))
        for stacked, given in zip(features, inputs.pop("deepstack_visual_embeds", None) or (), strict=False):
            stacked[is_visual] = given.to(stacked.dtype)
        return torch.cat([embeddings, *features], dim=-1)

    def layer(self, layer: Any) -> None:
        graph = self.graph
        width = graph.hidden.shape[1]
        previous = self.facts[-1].index - 1
        if 0 <= previous < self._depth:  # transformers records a hidden state before it adds the features
            graph.add_residual(graph.columns(graph.input(EXTRAS, self._depth * width), previous * width, width))
        super().layer(layer)
