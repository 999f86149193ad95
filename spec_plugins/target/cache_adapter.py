"""Copy between a transformers `Cache` and the block pool, where a caller gives a cache or asks for one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins.hf import caches, compat
from spec_plugins.kernels import delta_net
from spec_plugins.kernels.recurrent_state import History
from spec_plugins.kernels.sizes import BLOCK_SIZE
from spec_plugins.models.decoder import Decoder
from spec_plugins.runner.native import PagedRunner


@dataclass(frozen=True)
class CallerCache:
    cache: Any
    prompt_length: int  # with padding
    # By slot, in the order of the cache's rows: left padding that the slot leaves out, and that `cache` gets as zeros.
    paddings: Mapping[int, int]

    def load(self, runner: PagedRunner) -> None:
        """Copy what the cache holds into the slots' blocks."""
        length = int(self.cache.get_seq_length())
        if not length:
            return
        for index, group in runner.groups.items():
            keys, values, start = caches.contents(self.cache.layers[index], length)
            for row, slot in enumerate(self.paddings):
                runner.cache.write(slot, group, start, torch.stack([keys[row], values[row]]), runner.planes(index))
        if layers := [self.cache.layers[index] for index in runner.decoder.recurrent_layers]:
            conv_states, states = zip(*map(compat.conv_and_recurrent_state, layers), strict=True)
            for row, slot in enumerate(self.paddings):
                parts = (torch.stack([layer[row] for layer in kind]) for kind in (conv_states, states))
                _load_history(runner.histories[slot], length, *parts)

    def write_back(self, runner: PagedRunner, num_new_tokens: int) -> None:
        """Extend the cache by the prompts and so many tokens, or as far as every row has got."""
        paddings = self.paddings.items()
        lengths = [runner.cache.lengths[slot] + padding for slot, padding in paddings]
        stop = min(self.prompt_length + num_new_tokens, *lengths)
        for index, group in runner.groups.items():
            window = runner.cache.specs[group].window
            start = max(caches.num_held(self.cache, index), stop - window if window else 0)
            if start < stop:
                rows = [read_layer(runner, slot, index, start - padding, stop - padding) for slot, padding in paddings]
                caches.extend(self.cache, index, start, *torch.stack(rows, dim=1))
        if runner.decoder.recurrent_layers:
            by_row = [_read_history(runner.histories[slot], stop - padding) for slot, padding in paddings]
            conv_states, states = (torch.stack(parts, dim=1) for parts in zip(*by_row, strict=True))
            for index, conv_state, state in zip(runner.decoder.recurrent_layers, conv_states, states, strict=True):
                compat.set_conv_and_recurrent_state(self.cache.layers[index], conv_state, state, stop)


def read_layer(runner: PagedRunner, slot: int, layer: int, start: int, stop: int) -> Tensor:
    """Return keys and values [2, heads, positions, head size], with zeros before position 0 and before the window."""
    group = runner.groups[layer]
    window = runner.cache.specs[group].window
    table = runner.cache.tables(slot)[group]
    first_block = next(index for index, block in enumerate(table) if block)
    first = max(start, first_block * BLOCK_SIZE, stop - window if window else 0)
    return F.pad(runner.cache.read(slot, group, first, stop, runner.planes(layer)), (0, 0, first - start, 0))


def _read_history(history: History, length: int) -> tuple[Tensor, Tensor]:
    """Return the convolutions' inputs [layers, channels, kernel], and the states [layers, heads, keys, values]."""
    spec = history.spec
    inputs = [spec.conv_inputs(history.records[position]) for position in range(max(0, length - spec.kernel), length)]
    conv_states = F.pad(torch.stack(inputs, dim=-1), (spec.kernel - len(inputs), 0))
    return conv_states, delta_net.state_at(history, length).transpose(2, 3).flatten(3)


def _load_history(history: History, length: int, conv_states: Tensor, states: Tensor) -> None:
    spec = history.spec
    history.states = {length: spec.new_state().copy_(states.unflatten(3, (-1, spec.strip)).transpose(2, 3))}
    for position in range(max(0, length - spec.kernel), length):
        history.records[position] = record = spec.new_record()
        spec.conv_inputs(record).copy_(conv_states[..., position - length])


def mismatch(decoder: Decoder, cache: Any, rows: int) -> str | None:
    """Return a reason unless `cache` is empty, or has what the model would have put in it."""
    layers = list(getattr(cache, "layers", ()))
    recurrent = [index for index, layer in enumerate(layers) if caches.is_recurrent_layer(layer)]
    held = {
        index: [(len(part), *part.shape[1::2], part.dtype) for part in (layer.keys, layer.values)]
        for index, layer in enumerate(layers)
        if compat.holds_keys(layer)
    }
    wanted = {
        index: [(rows, spec.heads, spec.head_size, decoder.dtype)] * 2 for index, spec in decoder.kv_specs.items()
    }
    fits = cache is None or recurrent == decoder.recurrent_layers
    if fits and held:
        fits = held == wanted and caches.holds_exactly(cache, int(cache.get_seq_length()))
        fits = fits and all(_has_states(layers[index], decoder, rows) for index in recurrent)
    return None if fits else "the given cache has other layers, rows or dtypes than the model's own"


def _has_states(layer: Any, decoder: Decoder, rows: int) -> bool:
    spec = decoder.recurrent_spec
    assert spec is not None
    shapes = [tuple(state.shape) for state in compat.states(layer).values()]
    return shapes == [(rows, spec.channels, spec.kernel), (rows, spec.value_heads, spec.key_size, spec.value_size)]
