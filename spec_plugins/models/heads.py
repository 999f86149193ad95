"""The layers of trained heads: EAGLE-3, DFlash and DSpark, Qwen3.5's MTP layer, and Gemma 4's assistants.

No probe checks these builders. The target verifies every draft, so a fault here cannot change the output.

Each has two passes. `context` caches the keys and values of tokens whose outputs nobody reads, and `draft` runs
every layer.
"""

from typing import Any

from torch import nn

from spec_plugins.kernels.attention import Softmax
from spec_plugins.kernels.graph import Attention
from spec_plugins.kernels.operands import Operand, require
from spec_plugins.models.builder import EXTRAS, LayerFacts
from spec_plugins.models.gemma4 import Gemma4
from spec_plugins.models.llama import Llama
from spec_plugins.models.qwen3_5 import Qwen35


class _OwnLayers(Llama):
    """A head that `spec_drafters` defines. Its drafter supplies the attention masks."""

    @property
    def rotary(self) -> Any:
        return self.tower.rotary

    def draft(self) -> None:
        self.add_layers(self.tower.layers)

    def attention(self, attention: Any, x: Operand) -> Operand:
        queries = self._rotated_heads(x, attention, attention.q_proj, attention.q_norm)
        return self.linear(self.graph.attend(self._step(attention, x, queries)), attention.o_proj)

    def cache(self, attention: Any, x: Operand) -> None:
        self.facts.append(LayerFacts(attention.index, ""))
        self.graph.steps.append(self._step(attention, x, queries=None))

    def _step(self, attention: Any, x: Operand, queries: Operand | None) -> Attention:
        keys = self._rotated_heads(x, attention, attention.k_proj, attention.k_norm)
        values = self.graph.split_heads(self.linear(x, attention.v_proj), attention.head_size)
        return Attention(queries, keys, values, Softmax(attention.head_size**-0.5), None, attention.index)

    def _rotated_heads(self, x: Operand, attention: Any, projection: Any, norm: Any) -> Operand:
        heads = self.graph.split_heads(self.linear(x, projection), attention.head_size)
        if not isinstance(norm, nn.Identity):
            self.norm(heads, norm, in_place=True)
        self.rotate((), heads)
        return heads


class Eagle3(_OwnLayers):
    """The residual stream starts as a token's feature, and the extra columns are its embedding."""

    def context(self) -> None:
        *earlier, last = self.tower.layers
        self.add_layers(earlier)
        self.cache(last.self_attn, self._attention_input(last))

    def layer(self, layer: Any) -> None:
        graph = self.graph
        graph.add_residual(self.attention(layer.self_attn, self._attention_input(layer)))
        graph.add_residual(self.mlp(layer.mlp, self.norm(graph.hidden, layer.post_attention_layernorm)))

    def _attention_input(self, layer: Any) -> Operand:
        graph = self.graph
        if layer.hidden_norm is None:
            return self.norm(graph.hidden, layer.input_layernorm)
        embeddings = self.norm(graph.input(EXTRAS, graph.hidden.shape[1]), layer.input_layernorm)
        return graph.concat(embeddings, self.norm(graph.hidden, layer.hidden_norm, in_place=layer.norms_residual))


class DFlash(_OwnLayers):
    """Also DSpark. In the context, every layer reads the same features."""

    def context(self) -> None:
        for layer in self.tower.layers:
            self.cache(layer.self_attn, self.graph.hidden)

    def layer(self, layer: Any) -> None:
        require(layer.attention_conv is None, "a head without DFlash 2's convolutions")
        super().layer(layer)


class Qwen35Mtp(Qwen35):
    """The residual stream starts as the target's hidden state, and the extra columns are the next token's embedding."""

    def context(self) -> None:
        self.draft()

    def draft(self) -> None:
        graph = self.graph
        layers = self.tower.layers
        require(len(layers) == 1 and self.config.model_type.startswith("qwen3_5"), "the one MTP layer of a Qwen3.5")
        embeddings = self.norm(graph.input(EXTRAS, graph.hidden.shape[1]), layers[0].enorm)
        joined = graph.concat(embeddings, self.norm(graph.hidden, layers[0].hnorm))
        graph.set_hidden(self.linear(joined, layers[0].eh_proj))
        self.add_layers([layers[0].mtp_block])
        self.norm(graph.hidden, layers[0].post_norm, in_place=True)


class Gemma4Assistant(Gemma4):
    """The assistant has no key or value projections.

    Its drafter writes the target's keys and values into the cache: one layer for each type, in alphabetical order.
    """

    def context(self) -> None:
        pass

    def draft(self) -> None:
        self.add_layers(self.tower.layers)
        self.norm(self.graph.hidden, self.tower.norm, in_place=True)

    def source_of(self, attention: Any) -> int:
        return sorted(set(self.config.layer_types)).index(attention.layer_type)


# By the class of the network.
HEAD_BUILDERS: dict[str, type[Eagle3 | DFlash | Qwen35Mtp | Gemma4Assistant]] = {
    "DFlashModel": DFlash,
    "Eagle3Model": Eagle3,
    "Gemma4AssistantForCausalLM": Gemma4Assistant,
    "Gemma4UnifiedAssistantForCausalLM": Gemma4Assistant,
    "MtpModel": Qwen35Mtp,
}
