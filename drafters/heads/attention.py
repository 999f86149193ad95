"""A head's attention and KV cache. A pass packs its rows' tokens end to end, so each weight is read once."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RowCache:
    """One row's KV cache. Where the draft branches, a slot's position differs from its index."""

    def __init__(self) -> None:
        self.positions: list[int] = []
        self._layers: dict[int, Tensor] = {}  # [keys and values, key heads, capacity, head size]

    def truncate(self, length: int) -> None:
        del self.positions[length:]

    def write(self, layer: int, new: Tensor) -> None:
        """Fill the last slots with `new` [keys and values, key heads, tokens, head size]."""
        length = len(self.positions)
        buffer = self._layers.get(layer, new[:, :, :0])
        if buffer.shape[2] < length:
            buffer = F.pad(buffer, (0, 0, 0, length + length // 2 - buffer.shape[2]))
            self._layers[layer] = buffer
        buffer[:, :, length - new.shape[2] : length] = new

    def read(self, layer: int) -> Tensor:
        return self._layers[layer][:, :, : len(self.positions)]


class Segment(NamedTuple):
    """One row's tokens in a pass."""

    cache: RowCache
    positions: Sequence[int]
    ancestors: Tensor | None = None  # in a tree, bools [tokens, n]: which of the last n slots each token sees


class Pass(ABC):
    """The tokens of one pass, with their positions and their rows' caches."""

    def __init__(self, positions: Tensor, rotary: nn.Module, like: Tensor) -> None:
        """`positions` is [1, tokens]."""
        cos, sin = rotary(like, positions)
        self._cos = cos[0, :, None]
        self._sin = sin[0, :, None]

    def rotate(self, x: Tensor) -> Tensor:
        """Apply RoPE to `x` [tokens, heads, head size], or to as much of each head as it covers."""
        width = self._cos.shape[-1]
        first, second = x[..., :width].chunk(2, dim=-1)
        rotated = x[..., :width] * self._cos + torch.cat([-second, first], dim=-1) * self._sin
        return rotated if width == x.shape[-1] else torch.cat([rotated, x[..., width:]], dim=-1)

    @abstractmethod
    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Cache `keys` and `values` [tokens, key heads, head size]."""

    @abstractmethod
    def attend(self, layer: int, queries: Tensor, is_causal: bool, window: int | None) -> Tensor:
        """Return [tokens, heads * head size] for `queries` [tokens, heads, head size]."""


class PackedPass(Pass):
    """A pass without padding. Creating it takes a slot in the row's KV cache for each token."""

    def __init__(self, segments: Sequence[Segment], head: Any) -> None:
        self._segments = segments
        self._device = head.norm.weight.device
        self._masks: dict[tuple[bool, int | None], list[Tensor]] = {}
        ends = accumulate((len(segment.positions) for segment in segments), initial=0)
        self._parts = [slice(*bounds) for bounds in pairwise(ends)]
        for segment in segments:
            segment.cache.positions += segment.positions
        positions = [position for segment in segments for position in segment.positions]
        super().__init__(torch.tensor([positions], device=self._device), head.rotary, head.norm.weight)

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        kv = torch.stack([keys, values]).transpose(1, 2)
        for segment, part in zip(self._segments, self._parts, strict=True):
            segment.cache.write(layer, kv[:, :, part])

    def attend(self, layer: int, queries: Tensor, is_causal: bool, window: int | None) -> Tensor:
        if (is_causal, window) not in self._masks:
            self._masks[is_causal, window] = [self._mask(segment, is_causal, window) for segment in self._segments]
        queries = queries.transpose(0, 1)[None]
        results = []
        for segment, part, mask in zip(self._segments, self._parts, self._masks[is_causal, window], strict=True):
            keys, values = segment.cache.read(layer)[:, None]
            results.append(F.scaled_dot_product_attention(queries[:, :, part], keys, values, mask, enable_gqa=True))
        return torch.cat(results, dim=2)[0].transpose(0, 1).flatten(1)

    def _mask(self, segment: Segment, is_causal: bool, window: int | None) -> Tensor:
        """Return bools [tokens, slots]."""
        keys = torch.tensor(segment.cache.positions, device=self._device)
        visible = within_reach(keys[len(keys) - len(segment.positions) :, None], keys, is_causal, window or len(keys))
        if segment.ancestors is not None:
            visible[:, -segment.ancestors.shape[1] :] &= segment.ancestors.to(self._device)
        return visible


def within_reach(queries: Tensor, keys: Tensor, is_causal: bool, reach: int) -> Tensor:
    """Return whether each query attends to each key. `queries` and `keys` are positions, and broadcast together."""
    return (keys > queries - reach) & (keys <= queries if is_causal else keys < queries + reach)


class Attention(nn.Module):
    """Attention whose `cache` can run alone, since a head needs only the keys and values of its context tokens."""

    def __init__(self, config: Any, index: int, input_width: int, is_causal: bool = True) -> None:
        super().__init__()
        self.index = index
        self.is_causal = is_causal
        self.head_size = config.head_dim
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
        queries = batch.rotate(self.q_norm(self._heads(self.q_proj(x))))
        return self.o_proj(batch.attend(self.index, queries, self.is_causal, self.window))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_size))
