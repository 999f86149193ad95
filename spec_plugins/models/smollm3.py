"""SmolLM3: Llama with no rotary embeddings in some layers."""

from typing import Any

from spec_plugins.kernels.graph import Rope
from spec_plugins.models.llama import Llama


class SmolLM3(Llama):
    def rope(self, attention: Any, layer_type: str) -> Rope | None:
        return () if attention.use_rope else None
