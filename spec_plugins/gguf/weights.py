"""Give a model that has no weights yet those of a GGUF file. A matrix stays packed wherever the kernels take it."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils.logging import tqdm

from spec_plugins.gguf.architectures.base import Architecture
from spec_plugins.gguf.file import Stored
from spec_plugins.hf import compat
from spec_plugins.kernels import tiles
from spec_plugins.kernels.block_layers import BlockEmbedding, BlockLinear, swap_groups
from spec_plugins.kernels.formats.blocks import BLOCK_FORMATS
from spec_plugins.kernels.quantized_experts import PROJECTIONS, QuantizedExperts
from spec_plugins.kernels.sizes import TILE

_EMBEDDINGS = "token_embd.weight"


class WeightLoader:
    def __init__(self, architecture: Architecture, dtype: torch.dtype, packs: bool) -> None:
        """Unless it `packs`, every weight becomes floats of `dtype`."""
        self._architecture = architecture
        self._file = architecture.file
        self._dtype = dtype
        self._packs = packs
        self._embeddings: Tensor | None = None  # their tiles or their parameter, which a tied output layer shares

    def fill(self, model: nn.Module, rename: Callable[[str], str] = str) -> None:
        """`rename` turns a path in `model` into the one that the architecture knows."""
        for path, module in tqdm(list(model.named_modules()), desc="Loading weights", leave=False, delay=1):
            if (packed := self._fill_module(module, rename(path))) is not None:
                model.set_submodule(path, packed)
            self._file.release_pages()

    def _fill_module(self, module: Any, path: str) -> nn.Module | None:
        """Return the packed layer that takes the module's place, if there is one."""
        if compat.is_fused_experts(module):
            return self._fill_experts(module, int(re.findall(r"\.(\d+)\.", path)[0]))
        is_layer = isinstance(module, nn.Linear | nn.Embedding | Conv1D)
        for leaf, placeholder in compat.own_state(module).items():
            if not (is_layer and leaf == "weight"):
                name = self._architecture.name_of(f"{path}.{leaf}")
                self._set(module, leaf, self._file.floats(self._tensor(name, placeholder.shape)))
        return self._fill_layer(module, self._architecture.name_of(f"{path}.weight")) if is_layer else None

    def _fill_layer(self, module: Any, name: str) -> nn.Module | None:
        is_tied = name == "output.weight" and name not in self._file.entries
        name = _EMBEDDINGS if is_tied else name
        is_transposed = isinstance(module, Conv1D)
        shape = module.weight.shape[::-1] if is_transposed else module.weight.shape
        stored = self._tensor(name, shape)
        groups = self._architecture.input_groups(name)
        weight = self._embeddings if is_tied else None
        if not self._is_packed(stored):
            if weight is None:
                weight = self._file.floats(stored).reshape(shape)
                weight = swap_groups(weight, *groups[::-1]) if groups else weight
            self._set(module, "weight", weight.T if is_transposed else weight)
            self._embeddings = module.weight if name == _EMBEDDINGS else self._embeddings
            return None
        codes = tiles.interleave(stored.type, stored.data.reshape(shape[0], -1)) if weight is None else weight
        self._embeddings = codes if name == _EMBEDDINGS else self._embeddings
        if isinstance(module, nn.Embedding):
            scale = getattr(module, "scalar_embed_scale", None)  # Gemma's
            return BlockEmbedding(stored.type, codes, shape[0], self._dtype, scale)
        layer = BlockLinear(stored.type, codes, shape[0], self._dtype, module.bias, groups)
        layer.saved_transposed = is_transposed
        return layer

    def _fill_experts(self, module: Any, layer: int) -> nn.Module | None:
        stacks = {}
        for name in PROJECTIONS:
            stacks[name] = self._architecture.expert_tensor(layer, name, "weight")
            placeholder = getattr(module, name)
            self._check(
                f"blk.{layer}'s {name}", stacks[name], (placeholder.mT if module.is_transposed else placeholder).shape
            )
            if module.has_bias:
                bias = self._architecture.expert_tensor(layer, name, "bias")
                self._check(f"blk.{layer}'s {name}_bias", bias, getattr(module, f"{name}_bias").shape)
                self._set(module, f"{name}_bias", self._file.floats(bias))
        if all(self._is_packed(stored) and stored.shape[1] % TILE == 0 for stored in stacks.values()):
            return QuantizedExperts(module, *map(self._stack, stacks.values()))
        for name, stored in stacks.items():
            weights = self._file.floats(stored)
            self._set(module, name, weights.mT if module.is_transposed else weights)
        return None

    def _stack(self, stored: Stored) -> BlockLinear:
        rows = stored.data.reshape(-1, stored.data.shape[-1])
        return BlockLinear(stored.type, tiles.interleave(stored.type, rows), len(rows), self._dtype)

    def _is_packed(self, stored: Stored) -> bool:
        return self._packs and stored.type in BLOCK_FORMATS

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Stored:
        stored = self._architecture.tensor(name)
        self._check(name, stored, shape)
        return stored

    def _check(self, name: str, stored: Stored, shape: tuple[int, ...]) -> None:
        """A file leaves out the dimensions of size 1."""
        if [size for size in stored.shape if size != 1] != [size for size in shape if size != 1]:
            raise self._file.error(f"{name} has the shape {list(stored.shape)}, and its metadata implies {list(shape)}")

    def _set(self, module: nn.Module, leaf: str, values: Tensor) -> None:
        placeholder = getattr(module, leaf)
        if not isinstance(values, nn.Parameter):
            values = values.reshape(placeholder.shape).to(placeholder.dtype).contiguous()
            values = nn.Parameter(values) if isinstance(placeholder, nn.Parameter) else values
        setattr(module, leaf, values)
