"""A model's GGUF file, or the parts that it is split into."""

import mmap
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from spec_plugins.gguf.header import GgufError, Header
from spec_plugins.hf.gguf_names import parts

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

_REQUIRED: Any = object()


class Stored(NamedTuple):
    """A tensor as its file has it. Unless the type is a float, the last dimension of `data` counts bytes."""

    type: str
    data: np.ndarray  # a float's bits, as an integer of its size

    @classmethod
    def of(cls, values: Tensor) -> "Stored":
        return cls("F32", values.float().view(torch.int32).numpy())

    @property
    def shape(self) -> tuple[int, ...]:
        if self.type in FLOAT_TYPES:
            return self.data.shape
        return tuple(gguf.quant_shape_from_byte_shape(self.data.shape, gguf.GGMLQuantizationType[self.type]))

    def rows(self, indices: slice | np.ndarray) -> "Stored":
        return Stored(self.type, self.data[indices])


class GgufFile:
    def __init__(self, path: Path) -> None:
        headers = _headers(path)
        self.path = headers[0].path
        self.metadata = headers[0].metadata
        self.architecture: str = self.value("general.architecture")
        self.entries = {name: entry for header in headers for name, entry in header.tensors.items()}
        self.unread = set(self.entries)
        self.unpacked: Counter[str] = Counter()  # the weights of each quantized type that have become floats
        self._memories = {name: header.memory for header in headers for name in header.tensors}

    def error(self, cause: str) -> GgufError:
        return GgufError(self.path, cause)

    def value(self, key: str, default: Any = _REQUIRED) -> Any:
        if default is _REQUIRED and key not in self.metadata:
            raise self.error(f"its metadata lacks {key!r}")
        return self.metadata.get(key, default)

    def setting(self, key: str, default: Any = _REQUIRED) -> Any:
        """Return one of the architecture's values."""
        return self.value(f"{self.architecture}.{key}", default)

    def tensor(self, name: str) -> Stored:
        if name not in self.entries:
            raise self.error(f"it lacks the tensor {name!r}")
        self.unread.discard(name)
        kind, shape, start, stop = self.entries[name]
        data = np.frombuffer(self._memories[name], np.uint8, stop - start, start).reshape(*shape[:-1], -1)
        return Stored(kind, data.view(f"i{FLOAT_TYPES[kind].itemsize}") if kind in FLOAT_TYPES else data)

    def floats(self, stored: Stored) -> Tensor:
        """Return a tensor's values. Those of a float type stay in the mapped file, until they are written to."""
        if stored.type in FLOAT_TYPES:
            return torch.from_numpy(stored.data).view(FLOAT_TYPES[stored.type])
        try:
            values = gguf.dequantize(stored.data, gguf.GGMLQuantizationType[stored.type])
        except NotImplementedError:
            raise self.error(f"the gguf package cannot unpack its type {stored.type}") from None
        self.unpacked[stored.type] += values.size
        return torch.from_numpy(values)

    def release_pages(self) -> None:
        """Take what has been read out of the process's resident memory. No tensor may have been written to."""
        for memory in set(self._memories.values()) if hasattr(mmap, "MADV_DONTNEED") else ():
            memory.madvise(mmap.MADV_DONTNEED)


def _headers(path: Path) -> list[Header]:
    paths = parts(path)
    if missing := next((part for part in paths if not part.is_file()), None):
        raise GgufError(path, "there is no such file" if missing == path else f"its part {missing.name!r} is missing")
    try:
        headers = list(map(Header, paths))
    except OSError as error:
        raise GgufError(path, f"it cannot be read ({error.strerror})") from error
    for index, header in enumerate(headers):
        place = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if place != (index, len(paths)):
            raise GgufError(header.path, "it is part of a split model, and its name must end as llama.cpp ended it")
    return headers
