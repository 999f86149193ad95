"""The attention of EAGLE-3's and DFlash's networks."""

from typing import Any

import torch
from torch import Tensor, nn

from .cache import HeadCache, NativeCache, Shapes


def kv_shapes(head: Any) -> Shapes:
    config = head.config
    return 2 * config.num_hidden_layers * [(config.num_key_value_heads, config.head_dim, head.norm.weight.dtype)]


class Pass:
    """The tokens of one pass, with their positions and their KV cache. Rows of one width lie end to end."""

    def __init__(self, head: Any, cache: HeadCache, slots: Tensor, key_positions: Tensor, visible: Tensor) -> None:
        """`slots` [rows, width] are the tokens' own. `key_positions` [rows, capacity] gives the position of each slot.

        `visible` [rows, width or 1, capacity] says which slots a token may see, before causality and any window.
        """
        self._cache = cache
        self._slots = slots
        self._visible = visible
        self._keys = key_positions[:, None]
        self._queries = key_positions.gather(1, slots)[..., None]
        self._masks: dict[tuple[bool, int | None], Tensor] = {}
        self.is_native = isinstance(cache, NativeCache)  # if so, call `run_layers` instead of the head's layers
        if not self.is_native:
            cos, sin = head.rotary(head.norm.weight, self._queries.view(1, -1))
            self._cos = cos[0, :, None]
            self._sin = sin[0, :, None]

    @classmethod
    def after(cls, head: Any, cache: HeadCache, starts: Tensor, width: int) -> "Pass":
        """Return a pass over `width` consecutive positions of each row, from `starts` [rows] on."""
        keys = torch.arange(cache.capacity, device=starts.device).expand(len(starts), -1)
        return cls(head, cache, cache.slots(starts, width), keys, (keys < starts[:, None] + width)[:, None])

    def run_layers(self, layers: Any, *inputs: Tensor, only_caches: bool = False) -> Tensor:
        """Return the last layer's output [tokens, width], from a native program that reads `inputs` side by side.

        `layers` are those that attend in this pass.
        """
        assert isinstance(self._cache, NativeCache)
        kinds = [(layer.self_attn.is_causal, layer.self_attn.window) for layer in layers]
        masks = {kind: self._mask(*kind) for kind in set(kinds)}
        joined = torch.cat(inputs, dim=-1).unflatten(0, self._slots.shape)
        by_layer = [masks[kind] for kind in kinds]
        return self._cache.run(self._slots, joined, self._queries[..., 0], by_layer, only_caches).flatten(0, 1)

    def rotate(self, x: Tensor) -> Tensor:
        """Apply RoPE to `x` [tokens, heads, head size], or to as much of each head as it covers."""
        width = self._cos.shape[-1]
        first, second = x[..., :width].chunk(2, dim=-1)
        rotated = x[..., :width] * self._cos + torch.cat([-second, first], dim=-1) * self._sin
        return rotated if width == x.shape[-1] else torch.cat([rotated, x[..., width:]], dim=-1)

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Cache `keys` and `values` [tokens, key heads, head size]."""
        by_row = (new.unflatten(0, self._slots.shape).transpose(1, 2) for new in (keys, values))
        self._cache.write(layer, self._slots, *by_row)

    def attend(self, layer: int, queries: Tensor, is_causal: bool, window: int | None) -> Tensor:
        """Return [tokens, heads * head size] for `queries` [tokens, key heads, group, head size].

        The query heads that share a key head are folded into the token axis, so no kernel has to repeat the keys.
        """
        rows, width = self._slots.shape
        group = queries.shape[2]
        if (is_causal, window) not in self._masks:
            self._masks[is_causal, window] = self._mask(is_causal, window).repeat(1, group, 1)[:, None]
        folded = queries.unflatten(0, (rows, width)).permute(0, 2, 3, 1, 4).flatten(2, 3).contiguous()
        outputs = self._cache.attend(layer, folded, self._masks[is_causal, window])
        return outputs.unflatten(2, (group, width)).permute(0, 3, 1, 2, 4).reshape(rows * width, -1)

    def _mask(self, is_causal: bool, window: int | None) -> Tensor:
        """Return bools [rows, width, capacity]."""
        distances = self._queries - self._keys
        reach = window or self._cache.capacity
        return self._visible & (distances < reach) & (distances >= 0 if is_causal else distances > -reach)


class Attention(nn.Module):
    """Attention whose `cache` can run alone, since a head needs only the keys and values of its context tokens."""

    def __init__(self, config: Any, index: int, input_width: int, is_causal: bool = True) -> None:
        super().__init__()
        self.index = index
        self.is_causal = is_causal
        self.head_size = config.head_dim
        self.num_key_heads = config.num_key_value_heads
        self.window = config.sliding_window if config.layer_types[index] == "sliding_attention" else None
        q_size = config.num_attention_heads * self.head_size
        kv_size = config.num_key_value_heads * self.head_size
        self.q_proj = nn.Linear(input_width, q_size, config.attention_bias)
        self.k_proj = nn.Linear(input_width, kv_size, config.attention_bias)
        self.v_proj = nn.Linear(input_width, kv_size, config.attention_bias)
        self.o_proj = nn.Linear(q_size, config.hidden_size, config.attention_bias)
        self.q_norm = nn.RMSNorm(self.head_size, config.rms_norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(self.head_size, config.rms_norm_eps) if config.qk_norm else nn.Identity()

    def cache(self, x: Tensor, batch: Pass) -> None:
        batch.write(self.index, batch.rotate(self.k_norm(self._heads(self.k_proj(x)))), self._heads(self.v_proj(x)))

    def forward(self, x: Tensor, batch: Pass) -> Tensor:
        """`x` is [tokens, input width]."""
        self.cache(x, batch)
        queries = batch.rotate(self.q_norm(self._heads(self.q_proj(x)))).unflatten(1, (self.num_key_heads, -1))
        return self.o_proj(batch.attend(self.index, queries, self.is_causal, self.window))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_size))
