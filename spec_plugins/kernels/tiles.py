"""Rearrange a GGUF tensor's rows into the tiles that `formats/blocks.py` describes, and read rows back."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from spec_plugins.kernels import native
from spec_plugins.kernels.formats.blocks import BLOCK_FORMATS
from spec_plugins.kernels.operands import Operand, require
from spec_plugins.kernels.program import Program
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
    read = _native_rows if native.cpu() else _gguf_rows
    if 0 < len(indices) <= _SLICE:
        return read(fmt, tiles, indices).to(dtype)
    result = torch.empty((len(indices), tiles.shape[1] * BLOCK_FORMATS[fmt].columns), dtype=dtype, device="cpu")
    for start in range(0, len(indices), _SLICE):
        result[start : start + _SLICE] = read(fmt, tiles, indices[start : start + _SLICE])
    return result


def _native_rows(fmt: str, tiles: Tensor, indices: np.ndarray) -> Tensor:
    num_tiles, num_blocks, _ = tiles.shape
    block = BLOCK_FORMATS[fmt]
    rows = torch.from_numpy(indices.astype(np.int64))
    require(all(0 <= row < num_tiles * TILE for row in rows.tolist()), "rows that exist")
    codes = Operand(tiles).expect(torch.uint8, num_tiles, num_blocks, TILE * block.block_bytes)
    result = torch.empty((len(indices), num_blocks * block.columns), dtype=torch.float32, device="cpu")
    sizes = len(indices), num_blocks, torch.get_num_threads()
    Program([(native.compiled("block_rows", fmt)["rows"], codes, Operand(rows), Operand(result), *sizes)]).run()
    return result


def _gguf_rows(fmt: str, tiles: Tensor, indices: np.ndarray) -> Tensor:
    """For a pickle that is opened where the kernels do not run."""
    import gguf

    places = _places(fmt)
    rows = [tiles[index // TILE].numpy().take(places[index % TILE], axis=1).ravel() for index in indices.tolist()]
    return torch.from_numpy(gguf.dequantize(np.stack(rows), gguf.GGMLQuantizationType[fmt]))


def _allocate(sizes: tuple[int, ...]) -> np.ndarray:
    """numpy asks for huge pages, which fill several times sooner, but does not align an array to a cache line."""
    memory = np.empty(math.prod(sizes) + _ALIGNMENT, dtype=np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][: math.prod(sizes)].reshape(sizes)


def _interleave(fmt: str, rows: np.ndarray, tiles: np.ndarray) -> None:
    num_tiles, num_blocks, tile_bytes = tiles.shape
    if num_tiles:
        source = Operand(torch.from_numpy(np.ascontiguousarray(rows)))
        source.expect(torch.uint8, num_tiles * TILE, num_blocks * tile_bytes // TILE)
        target = Operand(torch.from_numpy(tiles))
        operator = native.compiled("block_tiles", fmt)["interleave"]
        Program([(operator, source, target, num_tiles, num_blocks, torch.get_num_threads())]).run()


@cache
def _places(fmt: str) -> np.ndarray:
    """Return [TILE, bytes]: where each byte of each row's block lies in the tile's."""
    block = BLOCK_FORMATS[fmt]
    parts = []
    for field, size in block.fields.items():
        places = TILE * block.offset(field) + np.arange(TILE * size).reshape(-1, TILE, min(4, size))
        parts.append(places.transpose(1, 0, 2).reshape(TILE, size))
    return np.concatenate(parts, axis=1)
