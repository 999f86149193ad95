"""Gemma 4: embeddings for each layer, last layers that read an earlier one's keys, and experts beside the MLP."""

from typing import Any

import torch
from torch import Tensor

from spec_plugins.kernels.graph import Norm, floats
from spec_plugins.kernels.operands import Operand, require
from spec_plugins.models.builder import EXTRAS, epsilon, soft_cap
from spec_plugins.models.llama import Llama


class Gemma4(Llama):
    _per_layer_inputs: Operand  # [tokens, layers * size]

    @property
    def _per_layer_size(self) -> int:
        return getattr(self.tower, "hidden_size_per_layer_input", None) or 0

    def embed(self, ids: Tensor) -> Tensor:
        if self.traits.is_multimodal:  # the wrapper reads a placeholder that has no image as padding
            placeholders = ids.new_tensor(list(self.traits.placeholders))
            ids = torch.where(torch.isin(ids, placeholders), self.config.pad_token_id, ids)
        embeddings = super().embed(ids)
        if not self._per_layer_size:
            return embeddings
        return torch.cat([embeddings, self.tower.embed_tokens_per_layer(ids)], dim=-1)

    def given_embeddings(self, inputs: dict[str, Any]) -> Tensor:
        embeddings = super().given_embeddings(inputs)
        if not self._per_layer_size:
            return embeddings
        if (per_layer := inputs.pop("per_layer_inputs", None)) is None:
            per_layer = self.tower.get_per_layer_inputs(None, embeddings)
        return torch.cat([embeddings, per_layer.flatten(2)], dim=-1)

    def prologue(self) -> None:
        if not self._per_layer_size:
            return
        graph = self.graph
        tower = self.tower
        x = graph.pin(self.linear(graph.hidden, tower.per_layer_model_projection))
        graph.scale(x, tower.per_layer_model_projection_scale)
        self.norm(graph.split_heads(x, self._per_layer_size), tower.per_layer_projection_norm, in_place=True)
        graph.add(x, graph.input(EXTRAS, x.shape[1]))
        self._per_layer_inputs = graph.scale(x, tower.per_layer_input_scale)

    def layer(self, layer: Any) -> None:
        graph = self.graph
        x = self.attention(layer.self_attn, self.norm(graph.hidden, layer.input_layernorm))
        graph.add_residual(self.norm(x, layer.post_attention_layernorm, in_place=True))
        x = self.mlp(layer.mlp, self.norm(graph.hidden, layer.pre_feedforward_layernorm))
        if getattr(layer, "enable_moe_block", False):
            graph.add(self.norm(x, layer.post_feedforward_layernorm_1, in_place=True), self.mixture(layer))
        graph.add_residual(self.norm(x, layer.post_feedforward_layernorm, in_place=True))
        if size := self._per_layer_size:
            own = graph.columns(self._per_layer_inputs, self.facts[-1].index * size, size)
            x = self.activate(layer.act_fn, self.linear(graph.hidden, layer.per_layer_input_gate), own)
            graph.add_residual(self.norm(self.linear(x, layer.per_layer_projection), layer.post_per_layer_input_norm))
        graph.scale(graph.hidden, float(layer.layer_scalar))

    def attention(self, attention: Any, x: Operand) -> Operand:
        rope = (self.facts[-1].layer_type,)
        softmax = self.softmax(attention)
        queries = self.norm(self._project(x, attention.q_proj, attention), attention.q_norm, in_place=True)
        if getattr(attention, "is_kv_shared_layer", False):
            self.rotate(rope, queries)
            x = self.attend(attention, (queries, None, None), softmax, cache=self.source_of(attention))
        else:
            keys = self._project(x, attention.k_proj, attention)
            values = keys if attention.v_proj is None else self._project(x, attention.v_proj, attention)
            values = self.graph.norm(values, _unweighted(attention.v_norm, attention.head_dim))
            self.rotate(rope, queries, self.norm(keys, attention.k_norm, in_place=True))
            x = self.attend(attention, (queries, keys, values), softmax)
        return self.linear(x, attention.o_proj)

    def mixture(self, layer: Any) -> Operand:
        graph = self.graph
        router = layer.router
        scale = floats(router.scale.float() * router.scalar_root_size)
        logits = self.linear(graph.norm(graph.hidden, Norm(scale, epsilon(router.norm))), router.proj)
        routing = graph.route(logits, self.config.top_k_experts, scales=floats(router.per_expert_scale))
        x = self.experts(layer.experts, self.norm(graph.hidden, layer.pre_feedforward_layernorm_2), routing)
        return self.norm(x, layer.post_feedforward_layernorm_2, in_place=True)

    def finish_logits(self, logits: Tensor) -> None:
        soft_cap(logits, self.config.final_logit_softcapping)

    def _project(self, x: Operand, projection: Any, attention: Any) -> Operand:
        return self.graph.split_heads(self.linear(x, projection), attention.head_dim)

    def source_of(self, attention: Any) -> int:
        """Return the index of the layer whose keys and values a later one shares."""
        same_type = (facts for facts in self.facts[:-1] if facts.layer_type == attention.layer_type)
        sources = [facts.index for facts in same_type if facts.attention.store_full_length_kv]
        require(sources, "a layer with keys for each one that shares them")
        return sources[-1]


def _unweighted(norm: Any, width: int) -> Norm:
    return Norm(floats(torch.ones(width, device="cpu")), epsilon(norm))
