"""Gemma 4's assistant models, which make no keys or values and attend to those of two of the target's layers.

Those keys and values are recomputed here from the layers' inputs, so that every kind of target and KV cache works. All
steps of a draft have the newest token's position. A step reads a token's embedding and the previous step's output,
which for the first step is the target's last hidden state.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.gemma4.modeling_gemma4 import apply_rotary_pos_emb

from spec_plugins import ConfigError

from .._loading import load_whole
from .._shared import Bits, for_drafting
from .checkpoint import Checkpoint, takes_4d_masks, target_matrix, target_weight


class SharedLayer:
    """The part of one of the target's layers that makes keys and values."""

    def __init__(self, decoder: Any, index: int, local: Callable[[Any], Any]) -> None:
        layer = decoder.layers[index]
        attention = layer.self_attn
        self.index = index
        self.kind = attention.layer_type
        self._head_size = attention.head_dim
        self._rotary = decoder.rotary_emb
        self.kv_shape = attention.k_proj.out_features // attention.head_dim, attention.head_dim
        self._norm = local(layer.input_layernorm)
        self._k_proj = local(attention.k_proj)
        self._v_proj = local(attention.v_proj)
        self._k_norm = local(attention.k_norm)
        self._v_norm = local(attention.v_norm)

    def __call__(self, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and values [rows, heads, tokens, head size] for the layer's input [rows, tokens, width]."""
        x = self._norm(hidden)
        keys = self._k_proj(x).unflatten(-1, (-1, self._head_size))
        values = keys if self._v_proj is None else self._v_proj(x).unflatten(-1, (-1, self._head_size))
        cos, sin = self._rotary(keys, positions.to(keys.device), self.kind)
        keys = apply_rotary_pos_emb(self._k_norm(keys), cos.to(keys), sin.to(keys), unsqueeze_dim=2)
        return keys.transpose(1, 2), self._v_norm(values).transpose(1, 2)


class Gemma4Assistant:
    def __init__(self, source: Any, target: Any, bits: Bits, device: str) -> None:
        name = Checkpoint(source).name
        model: Any = source if isinstance(source, nn.Module) else load_whole(source, str(device))
        if problem := _mismatch(model.config, target):
            raise ConfigError(f"The head {name!r} is for another target: {problem}.")
        if not takes_4d_masks(model):  # a twin on the same weights, since the user's own settings must not change
            model = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
            model.set_attn_implementation("sdpa")
        self.model = for_drafting(model, bits, widen=False)
        if model.masked_embedding is not None:  # it gathers a few rows of `lm_head`, which must stay unquantized
            self.model.lm_head = model.lm_head
        self._embeddings = target_matrix(target, output=False).to(model.device)
        self._scale = float(torch.tensor(self._embeddings.shape[1] ** 0.5, dtype=self._embeddings.dtype, device="cpu"))
        self.reach = {"sliding_attention": model.config.get_text_config().sliding_window + 1}  # in keys, by layer type
        self._whole_copies: dict[Any, Any] = {}

    def step_input(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        """Return [rows, 1, 2 * target width] for `tokens` [rows] and the last step's output."""
        embeddings = self._embeddings[tokens.clamp(0, len(self._embeddings) - 1)] * self._scale
        return torch.cat([embeddings.to(hidden), hidden], dim=-1)[:, None]

    def shared_layers(self, target: Any) -> list[SharedLayer]:
        """Return the target's last layer of each kind that makes its own keys and values, by the kinds' names.

        They are looked up in each call, since a layer may have gained an adapter.
        """
        decoder = target.get_decoder()
        attentions = enumerate(layer.self_attn for layer in decoder.layers)
        last = {attention.layer_type: index for index, attention in attentions if not attention.is_kv_shared_layer}
        kinds = sorted(set(self.model.config.get_text_config().layer_types))
        return [SharedLayer(decoder, last[kind], partial(self._local, target)) for kind in kinds]

    def _local(self, target: Any, module: Any) -> Any:
        """Return `module`, or an unsharded copy if it is sharded, since only one process runs the drafters."""
        if not hasattr(getattr(module, "weight", None), "device_mesh"):
            return module
        if module not in self._whole_copies:
            weight = target_weight(target, module).to(module.weight.device, module.weight.dtype)
            whole = nn.Linear(1, 1, False, "meta") if weight.dim() == 2 else type(module)(len(weight), module.eps)
            whole.weight = nn.Parameter(weight, requires_grad=False)
            self._whole_copies[module] = whole
        return self._whole_copies[module]


def _mismatch(config: Any, target: Any) -> str | None:
    head_text = config.get_text_config()
    text = target.config.get_text_config(decoder=True)
    if not text.model_type.startswith("gemma4"):
        return f"it reads the keys and values of a Gemma 4, and this is a {type(target).__name__}"
    if config.backbone_hidden_size != text.hidden_size:
        return f"it reads hidden states of width {config.backbone_hidden_size}, and this one has {text.hidden_size}"
    if head_text.vocab_size != text.vocab_size:
        return f"its vocabulary has {head_text.vocab_size} tokens, and this one's has {text.vocab_size}"
    return None
