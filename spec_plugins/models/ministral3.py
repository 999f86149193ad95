"""Ministral 3 and Devstral 2: Mistral whose queries grow with the logarithm of their position."""

from typing import Any

from torch import Tensor

from spec_plugins.kernels.operands import Operand
from spec_plugins.models.llama import Llama


class Ministral3(Llama):
    def heads(self, attention: Any, x: Operand) -> list[Operand]:
        queries, keys, values = super().heads(attention, x)
        self.graph.scale(queries, self.by_position("query scale", 1, Ministral3._query_scale))
        return [queries, keys, values]

    def _query_scale(self, position_ids: Tensor) -> Tensor:
        rope = self.config.rope_parameters
        stretches = (position_ids[:, None] / rope["original_max_position_embeddings"]).floor()
        return 1 + rope["llama_4_scaling_beta"] * (1 + stretches).log()
