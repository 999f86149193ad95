"""A block's file: a line of JSON with each tensor's dtype and shape, and then the tensors' bytes.

A CRC of the file's name and of all before it follows the line and each tensor. Unlike safetensors, this reads a tensor
straight into its final memory, which is most of a restart's time.
"""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]

_CRC_BYTES = 4


def write(path: Path, name: str, tensors: Tensors) -> None:
    layout = {key: [str(tensor.dtype).removeprefix("torch."), tensor.shape] for key, tensor in tensors.items()}
    header = json.dumps(layout).encode() + b"\n"
    crc = zlib.crc32(name.encode())
    with path.open("wb") as file:
        for part in (memoryview(header), *(_bytes_of(tensor.cpu()) for tensor in tensors.values())):
            crc = zlib.crc32(part, crc)
            file.write(part)
            file.write(crc.to_bytes(_CRC_BYTES, "little"))


def read(path: Path) -> Tensors | None:
    """Return None if the file is damaged, or was written under another name."""
    with path.open("rb") as file, torch.inference_mode(False):
        header = file.readline()
        crc = zlib.crc32(header, zlib.crc32(path.name.encode()))
        if not _has_next(file, crc):
            return None
        tensors = {}
        for key, (dtype, shape) in json.loads(header).items():
            tensors[key] = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            file.readinto(contents := _bytes_of(tensors[key]))
            crc = zlib.crc32(contents, crc)
            if not _has_next(file, crc):
                return None
        return tensors


def _has_next(file: BinaryIO, crc: int) -> bool:
    return file.read(_CRC_BYTES) == crc.to_bytes(_CRC_BYTES, "little")


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
