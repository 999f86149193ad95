"""What a mixture of experts adds to a pass. A draft token costs the experts that no other token of the pass has."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch

from spec_plugins.kernels.graph import Graph, floats
from spec_plugins.kernels.products import Weight
from spec_plugins.kernels.program import Call, Program
from spec_plugins.kernels.quantized_experts import PROJECTIONS
from spec_plugins.models import weights

# Neighbouring tokens favour the same experts: n of them touch as many as n ** 0.7 independent ones (on Granite).
_INDEPENDENCE = 0.7


class Mixture(NamedTuple):
    num_experts: int
    top_k: int

    @classmethod
    def of(cls, config: Any) -> "Mixture | None":
        num_experts = _first_count(config, "num_local_experts", "num_experts", "n_routed_experts")
        top_k = _first_count(config, "num_experts_per_tok", "top_k_experts")
        return cls(num_experts, top_k) if num_experts and top_k else None

    def share_read(self, tokens: int) -> float:
        """Return the share of a layer's experts that a pass over so many tokens is expected to read."""
        return 1 - (1 - self.top_k / self.num_experts) ** (tokens**_INDEPENDENCE)

    def products(self, experts: Any, tokens: int) -> Callable[[], None]:
        """Return a program with a layer's expert products, for tokens that are spread as `share_read` expects."""
        num_read = max(self.top_k, round(self.num_experts * self.share_read(tokens)))
        choices = torch.arange(tokens * self.top_k, device="cpu").view(tokens, -1) % num_read
        logits = torch.zeros((tokens, self.num_experts), dtype=torch.float32, device="cpu").scatter_(1, choices, 1.0)
        graph = Graph(logits)
        routing = graph.route(graph.hidden, self.top_k)
        for name in PROJECTIONS:
            layer = weights.expert_linear(experts, name)
            width = layer.weights.K if isinstance(layer.weights, Weight) else layer.weights.K // self.num_experts
            x = torch.arange(routing.rows.limit * width, device="cpu").sin().view(-1, width)
            graph.expert_linear(floats(x), layer, routing)
        for tensor in graph.tensors.values():
            if tensor is not logits:
                tensor.zero_()  # or the timing would include the system's work on fresh pages
        return Program(cast(list[Call], graph.steps)).run


def _first_count(config: Any, *names: str) -> int:
    return next((count for name in names if isinstance(count := getattr(config, name, None), int)), 0)
