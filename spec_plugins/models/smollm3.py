"""SmolLM3: Llama with no rotary embeddings in some layers."""

from typing import Any

from spec_plugins.models.builder import Rope
from spec_plugins.models.llama import Llama


class SmolLM3(Llama):
    def rope(self, attention: Any) -> Rope | None:
        return () if attention.use_rope else None
