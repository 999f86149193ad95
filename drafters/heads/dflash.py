"""The network of DFlash, DFlash 2 and DSpark. It reads the newest token and then mask tokens, all in one pass.

Every layer attends to the block, and to keys and values that it makes from the target's hidden states.
"""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP

from .attention import Attention, Pass
from .block_heads import CandidateSelector, ConfidenceHead, MarkovHead
from .model import HeadModel, Settings

_DEFAULTS = {
    "block_size": 16,
    "input_embedding_scale": 1.0,
    "output_multiplier": 1.0,
    "final_logit_softcapping": 0.0,
    "conv_kernel_size": 0,
    "conv_group_size": 16,
    "selector_rank": 0,
    "selector_top_k": 16,
    "markov_rank": 0,
    "markov_head_type": "vanilla",
    "confidence_head_with_markov": False,
}


class BlockConvolution(nn.Module):
    """DFlash 2's causal convolutions along the block, before and after a sublayer. The kernels depend on the input."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        kernel_size = config.conv_kernel_size
        self.block_size = config.block_size
        self.group_size = config.conv_group_size
        self.base_kernel = nn.Parameter(torch.zeros(2, kernel_size, width))
        self.kernel_projection = nn.Linear(width, 2 * kernel_size * width // self.group_size, bias=False)

    def forward(self, x: Tensor, sublayer: nn.Module, *arguments: Any) -> Tensor:
        by_group = self.kernel_projection(x).view(
            -1, self.block_size, *self.base_kernel.shape[:2], x.shape[-1] // self.group_size
        )
        before, after = (self.base_kernel + by_group.repeat_interleave(self.group_size, dim=-1)).unbind(2)
        return self._convolve(sublayer(self._convolve(x, before), *arguments), after)

    def _convolve(self, x: Tensor, weights: Tensor) -> Tensor:
        """`weights` are [rows, block, how far back, width]."""
        blocks = x.view(-1, self.block_size, x.shape[-1])
        shifted = [F.pad(blocks, (0, 0, back, -back)) for back in range(weights.shape[2])]
        return (torch.stack(shifted, dim=2) * weights).sum(2).view_as(x)


class DFlashLayer(nn.Module):
    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, index, config.hidden_size, config.causal_layers[index])
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Qwen3MLP(config)
        self.attention_conv = BlockConvolution(config) if config.conv_kernel_size else None
        self.mlp_conv = BlockConvolution(config) if config.conv_kernel_size else None

    def forward(self, hidden: Tensor, batch: Pass) -> Tensor:
        x = self.input_layernorm(hidden)
        x = self.attention_conv(x, self.self_attn, batch) if self.attention_conv else self.self_attn(x, batch)
        hidden = hidden + x
        x = self.post_attention_layernorm(hidden)
        return hidden + (self.mlp_conv(x, self.mlp) if self.mlp_conv else self.mlp(x))


class DFlashModel(HeadModel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.hidden_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.layers: Any = nn.ModuleList(DFlashLayer(config, index) for index in range(config.num_hidden_layers))
        self.candidate_selector = CandidateSelector(config) if config.selector_rank else None
        self.markov_head = MarkovHead(config) if config.markov_rank else None
        self.confidence_head = ConfidenceHead(config) if config.enable_confidence_head else None

    @classmethod
    def own_settings(cls, settings: Settings, names: Collection[str], target_depth: int) -> dict[str, Any]:
        if settings.get("use_swa"):
            raise ValueError("it sets use_swa, which is not read. Name its windows in layer_types and sliding_window.")
        depth = settings["num_hidden_layers"]
        layer_ids = settings.get("target_layer_ids")
        if not layer_ids:  # spread evenly from the target's second layer to its third last
            spread = (round(1 + index * (target_depth - 4) / (depth - 1)) for index in range(depth))
            layer_ids = [target_depth // 2] if depth == 1 else list(spread)
        is_sliding = [layer_type == "sliding_attention" for layer_type in settings.get("layer_types", [None] * depth)]
        causal_defaults = [sliding and not settings.get("sliding_window_non_causal") for sliding in is_sliding]
        is_dspark = "dspark" in f"{settings.get('architectures')} {settings.get('projector_type')}".lower()
        has_confidence = any(name.startswith("confidence_head.") for name in names)
        return {
            **{key: settings.get(key, default) for key, default in _DEFAULTS.items()},
            # The speculators format indexes hidden states. Other formats index layers, and mean each one's output.
            "target_layers": settings.get("aux_hidden_state_layer_ids") or [layer_id + 1 for layer_id in layer_ids],
            "qk_norm": True,
            "mask_token_id": settings["mask_token_id"],
            "causal_layers": [settings.get("is_causal", settings.get("causal", causal)) for causal in causal_defaults],
            "sample_from_anchor": settings.get("sample_from_anchor", is_dspark),
            "enable_confidence_head": settings.get("enable_confidence_head", has_confidence),
        }

    @staticmethod
    def renamed(name: str) -> str:
        return name.replace("_codebook.weight", "_codebook")

    def cache_context(self, taps: Tensor, batch: Pass) -> None:
        context = self.hidden_norm(self.fc(taps))
        if batch.is_native:
            batch.run_layers([], context, only_caches=True)
        else:
            for layer in self.layers:
                layer.self_attn.cache(context, batch)

    def forward(self, anchors: Tensor, batch: Pass, length: int) -> tuple[Tensor, Tensor]:
        """Return the logits [rows, tokens, draft vocab] and hidden states for up to `length` tokens after each anchor.

        An anchor is a row's newest token.
        """
        config = self.config
        first = int(not config.sample_from_anchor)
        tokens = F.pad(anchors[:, None], (0, config.block_size - 1), value=config.mask_token_id)
        hidden = self.embed(tokens.flatten()) * config.input_embedding_scale
        if batch.is_native:
            hidden = batch.run_layers(self.layers, hidden)
        else:
            for layer in self.layers:
                hidden = layer(hidden, batch)
        hidden = self.norm(hidden.view(len(anchors), config.block_size, -1)[:, first : first + length])
        logits = self.lm_head(hidden) * config.output_multiplier
        if cap := config.final_logit_softcapping:
            logits = cap * torch.tanh(logits / cap)
        return logits, hidden
