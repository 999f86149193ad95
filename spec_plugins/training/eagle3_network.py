"""EAGLE-3's network as it trains, on several steps of its own drafts at once (Li et al. 2025, arXiv 2503.01840).

Slot t pairs the target's feature at t with token t + 1. A draft starts at each slot whose token is labelled. Its step s
reads its own last output with token t + 1 + s, and attends to the slots up to t and to its own earlier steps.
The modules have the names of speculators' tensors. Examples are packed end to end, with no padding.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, LlamaRotaryEmbedding, rotate_half

from spec_plugins.training.examples import Example


class _Layer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        kv_width = config.num_key_value_heads * config.head_dim
        self.input_layernorm = LlamaRMSNorm(width, config.rms_norm_eps)
        self.hidden_norm = LlamaRMSNorm(width, config.rms_norm_eps)
        self.post_attention_layernorm = LlamaRMSNorm(width, config.rms_norm_eps)
        shapes = {
            "q_proj": (2 * width, width),
            "k_proj": (2 * width, kv_width),
            "v_proj": (2 * width, kv_width),
            "o_proj": (width, width),
        }
        self.self_attn = nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})
        self.mlp = LlamaMLP(config)


class Eagle3Network(nn.Module):
    def __init__(self, config: Any, embeddings: Tensor, output: Tensor, tap_scales: Tensor) -> None:
        """`embeddings` [vocab, width] and `output` [draft vocab, width] are the target's, and stay frozen.

        `tap_scales` [layers * width] bring each channel of the hidden states to about 1.
        """
        super().__init__()
        self.head_size = config.head_dim
        width = config.hidden_size
        self.embed_tokens = nn.Embedding.from_pretrained(embeddings)
        self.fc = nn.Linear(len(tap_scales), width, bias=False)
        self.layers: Any = nn.ModuleList([_Layer(config)])
        self.norm = LlamaRMSNorm(width, config.rms_norm_eps)
        self.lm_head = nn.Linear(width, len(output), bias=False)
        self.lm_head.weight = nn.Parameter(output.float(), requires_grad=False)
        self.rotary = LlamaRotaryEmbedding(config)
        self.tap_scales = nn.Buffer(tap_scales, persistent=False)

    def forward(self, examples: Sequence[Example], steps: int) -> Iterator[Tensor]:
        """Yield the logits [drafts, draft vocab] of each step. At step s they are for an example's `top_ids[s:]`."""
        layer = self.layers[0]
        attention = layer.self_attn
        device = self.tap_scales.device
        counts = [len(example.top_ids) for example in examples]
        hidden = self.fc(torch.cat([example.taps[:-1] for example in examples]) * self.tap_scales)
        caches: list[list[Tensor]] = [[] for _ in examples]  # each step's [keys and values, heads, slots, head size]
        for step in range(min(steps, max(counts))):
            drafts = [max(0, count - step) for count in counts]
            # The first step computes keys and values for every slot, and a later step only for its drafts.
            sizes = drafts if step else [len(example.tokens) - 1 for example in examples]
            places = [
                torch.arange(len(example.tokens) - size, len(example.tokens), device=device)
                for example, size in zip(examples, sizes, strict=True)
            ]
            tokens = torch.cat([example.tokens[place] for example, place in zip(examples, places, strict=True)])
            residual = layer.hidden_norm(hidden.float())
            positions = torch.cat(places) - 1
            x = torch.cat([layer.input_layernorm(self.embed_tokens(tokens).float()), residual], dim=-1)
            keys = self._rotated(attention.k_proj(x), positions)
            kv = torch.stack([keys, self._heads(attention.v_proj(x)).to(keys)])
            for cache, example_kv in zip(caches, kv.split(sizes, dim=2), strict=True):
                cache.append(example_kv)
            x, residual, positions = (_ends(packed, sizes, drafts) for packed in (x, residual, positions))
            queries = self._rotated(attention.q_proj(x), positions).split(drafts, dim=1)
            attended = [
                _attend(q, cache, count) for q, cache, count in zip(queries, caches, counts, strict=True) if q.shape[1]
            ]
            hidden = residual + attention.o_proj(torch.cat(attended))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
            yield self.lm_head(self.norm(hidden))
            hidden = torch.cat([rows[:-1] for rows in hidden.split(drafts)])  # the last draft has run out of tokens

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_size)).transpose(0, 1)

    def _rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        cos, sin = self.rotary(x, positions[None])
        return self._heads(x) * cos + rotate_half(self._heads(x)) * sin


def _ends(packed: Tensor, sizes: list[int], counts: list[int]) -> Tensor:
    """Return the last `counts` rows of each example."""
    return torch.cat([rows[len(rows) - count :] for rows, count in zip(packed.split(sizes), counts, strict=True)])


def _attend(queries: Tensor, cache: list[Tensor], first_drafts: int) -> Tensor:
    """Return [drafts, width] for one example's `queries` [heads, drafts, head size]."""
    drafts = queries.shape[1]
    slots = cache[0].shape[2]
    context = queries.new_ones(drafts, slots, dtype=torch.bool).tril(slots - first_drafts)
    mask = torch.cat([context, *(torch.eye(drafts, kv.shape[2]).to(context) for kv in cache[1:])], dim=1)
    keys, values = torch.cat(cache, dim=2)[:, None]
    attended = F.scaled_dot_product_attention(queries[None], keys, values, mask, enable_gqa=True)
    return attended[0].transpose(0, 1).flatten(1)
