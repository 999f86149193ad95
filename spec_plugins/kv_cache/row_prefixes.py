"""The prefix cache for a model whose attention needs contiguous rows: blocks are copied out of a row, and into one.

A recurrent layer has no entry for each position. Its state is saved at a few block boundaries, as a group of its own.
"""

import copy
import json
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spec_plugins.hf import caches, compat
from spec_plugins.kernels.kv_views import block_range
from spec_plugins.kernels.sizes import BLOCK_SIZE
from spec_plugins.kv_cache.block_file import Tensors
from spec_plugins.kv_cache.block_pool import Block, BlockPool
from spec_plugins.kv_cache.disk import DiskCache
from spec_plugins.kv_cache.layer import GrowingLayer
from spec_plugins.kv_cache.prefix import HashedTokens, Match, Owner, longest_match
from spec_plugins.kv_cache.stored_prefix import StoredPrefix

Plane = tuple[int, str]  # a layer, and "keys", "values" or "features"
# Saved states match as a group with a sliding window. This one covers just the token before, and so one block.
_STATE_WINDOW = 2
_TOKEN_ID_BYTES = 8


class RowContents(NamedTuple):
    """Where one sequence lies. Positions count from the end of its left `padding`."""

    layers: list[Any]  # of the cache that the model is given
    row: int = 0
    padding: int = 0
    num_dropped: int = 0  # of the row's first positions, which its sliding windows have lost
    features: Mapping[int, Tensor] = {}  # the hidden states that heads read, by layer: [..., positions, width]


class RowPrefixCache:
    def __init__(
        self,
        pool: BlockPool,
        model_key: Hashable,
        windows: Mapping[int, int | None],
        is_recurrent: bool = False,
        is_sharded: bool = False,
        disk: DiskCache | None = None,
    ) -> None:
        """`windows` has the sliding window of each layer that has one. A `disk` takes no recurrent states."""
        self._disk = disk
        self._is_sharded = is_sharded
        self._pool = pool
        self._model_key = model_key, "rows"
        self._layer_windows = windows
        self.windows: list[int | None] = [None, *sorted(set(filter(None, windows.values())))]
        self.is_recurrent = is_recurrent

    def load_from_disk(self, tokens: HashedTokens, scope: Hashable, limit: int) -> None:
        """Bring what the disk has of the first `limit` tokens into the prefix cache."""
        if self._disk is not None:
            stored = StoredPrefix(self._pool, self._disk, self, Owner(self._model_key, scope), tokens)
            with self._publishing(), stored.loaded(limit):
                pass  # the blocks stay as idle ones, and the row copies them in this same step

    def tensors_of(self, block: Block) -> Tensors:
        return {json.dumps([str(stack.device), names]): stack for names, stack in block.data.items()}

    def block_of(self, group: int, index: int, tensors: Tensors) -> Block:
        data = {}
        for key, stack in tensors.items():
            device, names = json.loads(key)
            data[tuple(map(tuple, names))] = stack.to(device)
        return self._charged_block(data, BLOCK_SIZE)

    def match(self, tokens: HashedTokens, scope: Hashable, limit: int) -> Match:
        owner = Owner(self._model_key, scope)
        windows = [*self.windows, _STATE_WINDOW] if self.is_recurrent else self.windows
        return longest_match(self._pool, owner, windows, tokens, limit, self._takes_partial_blocks(owner))

    def restore(self, match: Match, layers: list[Any]) -> dict[int, Tensor]:
        """Fill the empty `layers` of a cache with one row. Return the features of the prefix."""
        planes: dict[Plane, Tensor] = {}
        starts: dict[int, int] = {}  # by layer
        for table in match.tables[: len(self.windows)]:
            blocks = list(filter(None, table))
            if not blocks:
                continue
            start = (len(table) - len(blocks)) * BLOCK_SIZE
            for names in blocks[0].data:
                stack = torch.cat([block.data[names] for block in blocks], dim=-2)[..., : match.length - start, :]
                planes.update(zip(names, stack, strict=True))
                starts.update((layer, start) for layer, kind in names if kind == "keys")
        for index, start in starts.items():
            layers += (GrowingLayer() for _ in range(index + 1 - len(layers)))
            layers[index] = GrowingLayer(self._layer_windows.get(index), start)
            layers[index].update(planes[index, "keys"][None], planes[index, "values"][None])
        if self.is_recurrent and (state := match.tables[-1][-1]):
            for index, layer in copy.deepcopy(state.data).items():
                layers[index] = layer
            self._pool.acquire(state)  # counts as a use; `save` does that for the other blocks
            self._pool.release(state)
        return {layer: states.clone() for (layer, kind), states in planes.items() if kind == "features"}

    def save(self, tokens: HashedTokens, scope: Hashable, length: int, contents: RowContents, is_final: bool) -> None:
        """Publish the whole blocks among the first `length` positions, and if that `is_final` the last part too."""
        owner = Owner(self._model_key, scope)
        if not (is_final and self._takes_partial_blocks(owner)):
            length -= length % BLOCK_SIZE
        nbytes = 0
        with self._publishing() as blocks:
            for group, window in enumerate(self.windows):
                first, planes = self._planes(contents, window)
                for index in range(math.ceil(first / BLOCK_SIZE), block_range(0, length).stop):
                    if nbytes > self._pool.max_idle_bytes or not self._pool.has_room(0):
                        return  # the pool would evict further blocks at once
                    key = tokens.prefix_key(owner, group, index)
                    block_tokens = tokens.block(index, length)
                    if block := self._pool.children(key).get(block_tokens):
                        self._pool.acquire(block)
                    else:
                        block = self._new_block(planes, index * BLOCK_SIZE - first, len(block_tokens))
                    blocks.append(block)
                    self._pool.publish(block, key, block_tokens)
                    if self._disk is not None:
                        StoredPrefix(self._pool, self._disk, self, owner, tokens).save(group, index, block)
                    nbytes += block.nbytes

    def save_states(self, tokens: HashedTokens, scope: Hashable, length: int, layers: list[Any]) -> None:
        """Publish the recurrent states of a cache with one row, whose `length` is a multiple of the block size."""
        index = length // BLOCK_SIZE - 1
        key = tokens.prefix_key(Owner(self._model_key, scope), len(self.windows), index)
        recurrent = {number: layer for number, layer in enumerate(layers) if caches.is_recurrent_layer(layer)}
        nbytes = sum(state.nbytes for layer in recurrent.values() for state in compat.states(layer).values())
        with self._publishing() as blocks:
            blocks.append(Block(copy.deepcopy(recurrent), nbytes))
            self._pool.charge(nbytes)
            self._pool.publish(blocks[0], key, tokens.block(index, length))

    @contextmanager
    def _publishing(self) -> Iterator[list[Block]]:
        """Yield a list for the blocks that the caller holds, and release them. A lack of memory fails no request."""
        blocks: list[Block] = []
        try:
            yield blocks
        except RuntimeError as error:  # a CPU's allocator has no error class of its own
            if self._is_sharded or "memory" not in str(error):  # the other ranks would hold other blocks
                raise
            self._pool.back_off()
        finally:
            for block in reversed(blocks):  # so the last ones are evicted first
                self._pool.release(block)

    def _takes_partial_blocks(self, owner: Owner) -> bool:
        return owner.takes_partial_blocks and not self.is_recurrent

    def _planes(self, contents: RowContents, window: int | None) -> tuple[int, dict[tuple[Plane, ...], list[Tensor]]]:
        """Return the first position that a group has, and its planes from there on. Those of one shape go together."""
        first = max(0, contents.num_dropped - contents.padding) if window else 0
        # The hidden states belong to the group without a window.
        planes = {(layer, "features"): states for layer, states in contents.features.items() if window is None}
        for index, layer in enumerate(contents.layers):
            if isinstance(layer, GrowingLayer) and layer.kv_buffers and self._layer_windows.get(index) == window:
                offset = contents.padding + first - layer.start  # from the sequence, to the row, to the buffer
                for kind, buffer in zip(("keys", "values"), layer.kv_buffers, strict=True):
                    planes[index, kind] = buffer[contents.row, ..., offset:, :]
        by_shape: dict[Hashable, list[Plane]] = defaultdict(list)
        for name, plane in planes.items():
            by_shape[plane.shape[:-2], plane.shape[-1], plane.dtype, plane.device].append(name)
        return first, {tuple(names): [planes[name] for name in names] for names in by_shape.values()}

    def _new_block(self, planes: Mapping[tuple[Plane, ...], list[Tensor]], start: int, count: int) -> Block:
        data = {
            names: torch.stack([plane.narrow(-2, start, count) for plane in same]) for names, same in planes.items()
        }
        return self._charged_block(data, count)

    def _charged_block(self, data: Mapping[Any, Tensor], count: int) -> Block:
        # Even a group with no layers takes some memory, or its blocks would never be evicted.
        block = Block(data, _TOKEN_ID_BYTES * count + sum(stack.nbytes for stack in data.values()))
        self._pool.charge(block.nbytes)
        return block
