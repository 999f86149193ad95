"""Qwen3: Llama with a norm on each query and key."""

from typing import Any

from spec_plugins.kernels.operands import Operand
from spec_plugins.models.llama import Llama


class Qwen3(Llama):
    def heads(self, attention: Any, x: Operand) -> list[Operand]:
        queries, keys, values = super().heads(attention, x)
        self.norm(queries, attention.q_norm, in_place=True)
        self.norm(keys, attention.k_norm, in_place=True)
        return [queries, keys, values]
