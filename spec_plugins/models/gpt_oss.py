"""gpt-oss: attention sinks, and experts with biases and a clamped activation."""

from typing import Any

from spec_plugins.kernels.attention import Softmax
from spec_plugins.kernels.graph import floats
from spec_plugins.kernels.operands import Operand
from spec_plugins.models import weights
from spec_plugins.models.llama import Llama


class GptOss(Llama):
    def softmax(self, attention: Any) -> Softmax:
        return Softmax(attention.scaling, sinks=floats(attention.sinks))

    def mlp(self, mlp: Any, x: Operand) -> Operand:
        logits = self.graph.linear(x, weights.matrix(mlp.router.weight, mlp.router.bias))
        return self.experts(mlp.experts, x, self.graph.route(logits, mlp.router.top_k))

    def expert_gate(self, experts: Any, gate_up: Operand) -> Operand:
        return self.graph.clamped_swiglu(gate_up, experts.alpha, experts.limit)
