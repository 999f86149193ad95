"""Rearrange a GGUF tensor's rows into the tiles that `formats/blocks.py` describes, and read rows back."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from spec_plugins.kernels.formats.blocks import BLOCK_FORMATS
from spec_plugins.kernels.sizes import TILE

_ALIGNMENT = 64
_SLICE = 1024  # rows that are unpacked at a time


def shape(fmt: str, N: int, K: int) -> tuple[int, int, int]:
    """Return that of a weight's bytes: the tiles, the blocks of a row, and the bytes of a block of a tile."""
    block = BLOCK_FORMATS[fmt]
    return -(-N // TILE), K // block.columns, TILE * block.block_bytes


def interleave(fmt: str, rows: np.ndarray) -> Tensor:
    """Return the tiles for `rows`, uint8 [N, bytes]. Zeros complete the last one."""
    block = BLOCK_FORMATS[fmt]
    tiles = _allocate(shape(fmt, len(rows), rows.shape[1] // block.block_bytes * block.columns))
    num_whole = len(rows) // TILE
    _interleave(fmt, rows[: num_whole * TILE], tiles[:num_whole])
    if rest := len(rows) % TILE:
        _interleave(fmt, np.pad(rows[-rest:], ((0, TILE - rest), (0, 0))), tiles[num_whole:])
    return torch.from_numpy(tiles)


def values(fmt: str, tiles: Tensor, indices: np.ndarray, dtype: torch.dtype) -> Tensor:
    """Return the weight's rows with these indices."""
    import gguf

    result = torch.empty((len(indices), tiles.shape[1] * BLOCK_FORMATS[fmt].columns), dtype=dtype, device="cpu")
    for start in range(0, len(indices), _SLICE):
        rows = _file_rows(fmt, tiles.numpy(), indices[start : start + _SLICE])
        result[start : start + _SLICE] = torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[fmt]))
    return result


def _allocate(sizes: tuple[int, ...]) -> np.ndarray:
    """numpy asks for huge pages, which fill several times sooner, but does not align an array to a cache line."""
    memory = np.empty(math.prod(sizes) + _ALIGNMENT, dtype=np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][: math.prod(sizes)].reshape(sizes)


def _interleave(fmt: str, rows: np.ndarray, tiles: np.ndarray) -> None:
    block = BLOCK_FORMATS[fmt]
    blocks = rows.reshape(len(tiles), TILE, tiles.shape[1], block.block_bytes)
    for field, size in block.fields.items():
        start = block.offset(field)
        unit = f"u{min(4, size)}"
        source = blocks[..., start : start + size].view(unit).transpose(0, 2, 3, 1)
        tiles[..., TILE * start : TILE * (start + size)].view(unit).reshape(source.shape)[:] = source


def _file_rows(fmt: str, tiles: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return those rows as a file has them, uint8 [rows, bytes]."""
    places = _places(fmt)
    return np.stack([tiles[index // TILE].take(places[index % TILE], axis=1).ravel() for index in indices.tolist()])


@cache
def _places(fmt: str) -> np.ndarray:
    """Return [TILE, bytes]: where each byte of each row's block lies in the tile's."""
    block = BLOCK_FORMATS[fmt]
    parts = []
    for field, size in block.fields.items():
        places = TILE * block.offset(field) + np.arange(TILE * size).reshape(-1, TILE, min(4, size))
        parts.append(places.transpose(1, 0, 2).reshape(TILE, size))
    return np.concatenate(parts, axis=1)
