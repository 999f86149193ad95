"""EAGLE-3's network. The slot at position t pairs the feature at t with the token at t + 1, and predicts t + 2.

In the context, the feature is the target's hidden states through `fc`. In the draft, it is the previous slot's output.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP

from .attention import Attention, Pass
from .model import HeadModel, Settings


class Eagle3Layer(nn.Module):
    """The first layer's attention reads the token's embedding beside the feature. Later ones are Llama's."""

    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        width = config.hidden_size
        epsilon = config.rms_norm_eps
        self.norms_residual = config.norm_before_residual
        self.input_layernorm = nn.RMSNorm(width, epsilon)
        self.hidden_norm = None if index else nn.RMSNorm(width, epsilon)
        self.self_attn = Attention(config, index, width if index else 2 * width)
        self.post_attention_layernorm = nn.RMSNorm(width, epsilon)
        self.mlp = Qwen3MLP(config)

    def attention_input(self, embeddings: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the attention's input, and the residual."""
        if self.hidden_norm is None:
            return self.input_layernorm(hidden), hidden
        normed = self.hidden_norm(hidden)
        return torch.cat([self.input_layernorm(embeddings), normed], dim=-1), normed if self.norms_residual else hidden

    def forward(self, embeddings: Tensor, hidden: Tensor, batch: Pass) -> Tensor:
        x, hidden = self.attention_input(embeddings, hidden)
        hidden = hidden + self.self_attn(x, batch)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class Eagle3Model(HeadModel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        num_taps = len(config.target_layers)
        width = config.target_hidden_size
        epsilon = config.rms_norm_eps
        self.fc: Any = self.fc if config.has_fc else nn.Identity()
        self.input_norm = nn.RMSNorm(num_taps * width, epsilon) if config.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(nn.RMSNorm(width, epsilon) for _ in range(num_taps * config.fc_norm))
        self.layers: Any = nn.ModuleList(Eagle3Layer(config, index) for index in range(config.num_hidden_layers))

    @classmethod
    def own_settings(cls, settings: Settings, names: Collection[str], target_depth: int) -> dict[str, Any]:
        is_speculators = "speculators_model_type" in settings
        layer_ids = settings.get("eagle_aux_hidden_state_layer_ids") or settings.get("target_layer_ids") or ()
        # The speculators format indexes hidden states. Other formats index layers, and mean each one's output.
        counts_layers = not is_speculators and target_depth not in layer_ids  # no layer has the index `target_depth`
        taps = [layer_id + counts_layers for layer_id in layer_ids] or [2, target_depth // 2, target_depth - 3]
        has_fc = settings.get("use_aux_hidden_state", True)
        has_qwen3_layers = settings.get("model_type") == "qwen3" and (is_speculators or "target_layer_ids" in settings)
        return {
            "target_layers": taps if has_fc else [target_depth],
            "qk_norm": has_qwen3_layers or any(".q_norm." in name or ".k_norm." in name for name in names),
            **{key: bool(settings.get(key)) for key in ("norm_before_residual", "norm_before_fc", "fc_norm")},
            "feeds_back_normed": bool(settings.get("norm_output")),
            "has_fc": has_fc,
        }

    @staticmethod
    def renamed(name: str) -> str:
        return name.removeprefix("model.").replace("midlayer.", "layers.0.")

    def features(self, taps: Tensor) -> Tensor:
        """Return [tokens, width] for the target's hidden states, joined as [tokens, layers * target width]."""
        if self.fc_norm:
            parts = zip(self.fc_norm, taps.chunk(len(self.fc_norm), dim=-1), strict=True)
            taps = torch.cat([norm(part) for norm, part in parts], dim=-1)
        return self.fc(self.input_norm(taps))

    def cache_context(self, tokens: Sequence[int] | Tensor, features: Tensor, batch: Pass) -> None:
        """Cache the context tokens. Their outputs are unused, so the last layer makes only keys and values."""
        embeddings = self.embed(tokens)
        *earlier, last = self.layers
        if batch.is_native:
            batch.run_layers(earlier, features, embeddings, only_caches=True)
            return
        for layer in earlier:
            features = layer(embeddings, features, batch)
        last.self_attn.cache(last.attention_input(embeddings, features)[0], batch)

    def forward(self, tokens: Sequence[int] | Tensor, features: Tensor, batch: Pass) -> tuple[Tensor, Tensor]:
        """Return the logits [tokens, draft vocab], and the features for the next draft step."""
        embeddings = self.embed(tokens)
        if batch.is_native:
            features = batch.run_layers(self.layers, features, embeddings)
        else:
            for layer in self.layers:
                features = layer(embeddings, features, batch)
        normed = self.norm(features)
        logits = self.lm_head(normed)
        return logits, normed if self.config.feeds_back_normed else features
