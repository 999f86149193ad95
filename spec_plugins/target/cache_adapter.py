"""Copy between a transformers `Cache` and the block pool, where a caller gives a cache or asks for one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins.hf import caches, compat
from spec_plugins.kernels.sizes import BLOCK_SIZE
from spec_plugins.models.decoder import Decoder
from spec_plugins.runner.native import PagedRunner


@dataclass(frozen=True)
class CallerCache:
    """Row `i` of `cache` is slot `i`."""

    cache: Any
    prompt_length: int  # with padding
    paddings: Sequence[int]  # by row: left padding that the slot leaves out, and that `cache` gets as zeros

    def load(self, runner: PagedRunner) -> None:
        """Copy what the cache holds into the slots' blocks."""
        length = int(self.cache.get_seq_length())
        for index, layer in enumerate(self.cache.layers if length else ()):
            keys, values, start = caches.contents(layer, length)
            for slot in range(len(self.paddings)):
                contents = torch.stack([keys[slot], values[slot]])
                runner.cache.write(slot, runner.groups[index], start, contents, runner.planes(index))

    def write_back(self, runner: PagedRunner, num_new_tokens: int) -> None:
        """Extend the cache by the prompts and so many tokens, or as far as every row has got."""
        lengths = [runner.cache.lengths[slot] + padding for slot, padding in enumerate(self.paddings)]
        stop = min(self.prompt_length + num_new_tokens, *lengths)
        for index, group in enumerate(runner.groups):
            window = runner.cache.specs[group].window
            start = max(caches.num_held(self.cache, index), stop - window if window else 0)
            if start < stop:
                rows = [
                    read_layer(runner, slot, index, start - padding, stop - padding)
                    for slot, padding in enumerate(self.paddings)
                ]
                caches.extend(self.cache, index, start, *torch.stack(rows, dim=1))


def read_layer(runner: PagedRunner, slot: int, layer: int, start: int, stop: int) -> Tensor:
    """Return keys and values [2, heads, positions, head size], with zeros before position 0 and before the window."""
    group = runner.groups[layer]
    window = runner.cache.specs[group].window
    table = runner.cache.tables(slot)[group]
    first_block = next(index for index, block in enumerate(table) if block)
    first = max(start, first_block * BLOCK_SIZE, stop - window if window else 0)
    return F.pad(runner.cache.read(slot, group, first, stop, runner.planes(layer)), (0, 0, first - start, 0))


def mismatch(decoder: Decoder, cache: Any, rows: int) -> str | None:
    """Return a reason unless `cache` is empty, or has what the model would have put in it."""
    layers = list(filter(compat.holds_keys, getattr(cache, "layers", ())))
    held = [(len(part), *part.shape[1::2], part.dtype) for layer in layers for part in (layer.keys, layer.values)]
    wanted = [(rows, spec.heads, spec.head_size, decoder.dtype) for spec in decoder.kv_specs for _ in range(2)]
    if not layers or (held == wanted and caches.holds_exactly(cache, int(cache.get_seq_length()))):
        return None
    return "the given cache has other layers, rows or dtypes than the model's own"
