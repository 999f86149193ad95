"""Layers whose weights have one of ggml's types, as tiles. Stored pickles name these classes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spec_plugins.errors import UnsupportedError
from spec_plugins.kernels import native, products, tiles
from spec_plugins.kernels.block_rounding import ENCODERS, round_to_tiles
from spec_plugins.kernels.formats.blocks import BLOCK_FORMATS
from spec_plugins.kernels.operands import Operand
from spec_plugins.kernels.quantized import NativeLinear
from spec_plugins.kernels.sizes import TILE
from spec_plugins.utils.read_only import ReadOnlyWeight


class _Tiles(nn.Module):
    codes: Tensor
    ggml_type: str
    _dtype: torch.dtype  # of the values that it gives out

    @property
    def num_rows(self) -> int:
        return vars(self).get("out_features") or vars(self)["num_embeddings"]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        moved = fn(torch.empty(0, dtype=self._dtype, device="cpu"))
        if not moved.is_cpu:
            raise UnsupportedError(f"Packed weights stay on the CPU. Load the model with device_map='{moved.device}'.")
        self._dtype = moved.dtype
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (weight := state_dict.pop(prefix + "weight", None)) is not None:
            if self.ggml_type not in ENCODERS or not native.cpu():
                raise UnsupportedError(f"Packed {self.ggml_type} weights cannot be replaced. Load a float checkpoint.")
            stored = self._as_stored(weight.cpu())
            if len(stored) != self.num_rows:  # PyTorch would compare only the tiles
                raise RuntimeError(f"{prefix}weight has {len(stored)} rows, and the layer has {self.num_rows}.")
            state_dict[prefix + "codes"] = round_to_tiles(self.ggml_type, stored)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _as_stored(self, weight: Tensor) -> Tensor:
        """Return a checkpoint's weight with the rows and columns that the tiles have."""
        return weight


class BlockLinear(_Tiles, NativeLinear):
    """Rounds its input to 8 bits, as llama.cpp does."""

    rounds_inputs = True

    def __init__(
        self,
        ggml_type: str,
        codes: Tensor,
        out_features: int,
        dtype: torch.dtype,
        bias: Tensor | None = None,
        input_groups: tuple[int, int] | None = None,
    ) -> None:
        """With `input_groups`, the inputs are so many groups of so many members, and the weight has them swapped."""
        nn.Module.__init__(self)
        self.ggml_type = ggml_type
        self.out_features = out_features
        self.in_features = codes.shape[1] * BLOCK_FORMATS[ggml_type].columns
        self.bits = BLOCK_FORMATS[ggml_type].code_bits
        self.input_groups = input_groups
        self._dtype = dtype
        self.register_buffer("codes", codes)
        self.register_buffer("bias", None if bias is None else bias.detach())

    @property
    def format(self) -> str:
        return self.ggml_type

    def native_weight(self) -> products.Weight:
        return products.BlockWeight(self.ggml_type, Operand(self.codes), self.out_features)

    def dequantized(self) -> Tensor:
        weight = tiles.values(self.ggml_type, self.codes, np.arange(self.out_features), self._dtype)
        return swap_groups(weight, *self.input_groups[::-1]) if self.input_groups else weight

    def rows_of(self, start: int, stop: int) -> dict[str, Tensor]:
        return {"codes": self.codes[start // TILE : stop // TILE]}

    def _as_stored(self, weight: Tensor) -> Tensor:
        weight = weight.T if self.saved_transposed else weight
        return swap_groups(weight, *self.input_groups) if self.input_groups else weight

    def _native_product(self, x: Tensor) -> Tensor:
        return super()._native_product(swap_groups(x, *self.input_groups) if self.input_groups else x)


class BlockEmbedding(_Tiles, nn.Embedding):
    def __init__(self, ggml_type: str, codes: Tensor, count: int, dtype: torch.dtype, scale: float | None) -> None:
        """Gemma multiplies its embeddings by a `scale`."""
        super().__init__(count, codes.shape[1] * BLOCK_FORMATS[ggml_type].columns, device="meta")
        del self._parameters["weight"]
        self.ggml_type = ggml_type
        self.scale = scale
        self._dtype = dtype
        self.register_buffer("codes", codes)

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and "codes" in self._buffers:
            return self.dequantized().as_subclass(ReadOnlyWeight)
        return super().__getattr__(name)

    def dequantized(self) -> Tensor:
        return tiles.values(self.ggml_type, self.codes, np.arange(self.num_embeddings), self._dtype)

    def forward(self, ids: Tensor) -> Tensor:
        indices = ids.numpy().ravel()
        if not all(0 <= index < self.num_embeddings for index in indices.tolist()):
            raise IndexError(f"A token id lies outside the vocabulary of {self.num_embeddings}.")
        rows = tiles.values(self.ggml_type, self.codes, indices, self._dtype).view(*ids.shape, self.embedding_dim)
        return rows if self.scale is None else rows * torch.tensor(self.scale, dtype=self._dtype, device="cpu")

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self.dequantized()


def swap_groups(x: Tensor, outer: int, inner: int) -> Tensor:
    """Turn a last dimension that lies as [outer, inner, size] into [inner, outer, size]."""
    return x.unflatten(-1, (outer, inner, -1)).transpose(-3, -2).flatten(-3)
