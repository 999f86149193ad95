"""Read a GGUF file's metadata and its table of tensors. Every size is checked against the file's own.

The `gguf` package's reader makes arrays for each string, and so takes seconds for a vocabulary.
"""

import math
import mmap
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from spec_plugins.errors import ConfigError

_VERSIONS = (2, 3)
_MAX_DIMENSIONS = 4
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # by value type
_LENGTH = struct.Struct("<Q")


class GgufError(ConfigError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"Cannot load {str(path)!r}: {cause}.")


class Entry(NamedTuple):
    """A tensor's place in its file."""

    type: str
    shape: tuple[int, ...]  # in PyTorch's order
    start: int
    stop: int


class Header:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._position = 0
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise GgufError(path, "it is not a GGUF file. A download that failed may leave a text in its place")
            self.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        _, version = self._numbers("I", 2)
        if version not in _VERSIONS:
            raise GgufError(path, f"its version is {version}, and only little-endian files of version 2 or 3 load")
        num_tensors, num_values = self._numbers("Q", 2)
        self.metadata: dict[str, Any] = {self._strings(1)[0]: self._value() for _ in self._range(num_values)}
        entries = [self._entry() for _ in self._range(num_tensors)]
        alignment = self.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment <= 0 or alignment % 8:
            raise GgufError(path, "it is damaged: its alignment is no multiple of 8")
        data = -(-self._position // alignment) * alignment
        self.tensors = {
            name: entry._replace(start=data + entry.start, stop=data + entry.stop) for name, entry in entries
        }
        if len(self.tensors) < len(entries) or any(entry.start % alignment for _, entry in entries):
            raise GgufError(path, "it is damaged: two tensors have one name, or one is not aligned")
        if (size := max((entry.stop for entry in self.tensors.values()), default=0)) > len(self.memory):
            raise GgufError(path, f"it is cut short, at {len(self.memory):,} of {size:,} bytes. Download it again")
        by_place = sorted(self.tensors.values(), key=lambda entry: entry.start)
        if any(entry.stop > following.start for entry, following in pairwise(by_place)):
            raise GgufError(path, "it is damaged: two tensors overlap")

    def _entry(self) -> tuple[str, Entry]:
        """Its bytes are counted from the start of the data."""
        (name,) = self._strings(1)
        (num_dimensions,) = self._numbers("I")
        if not 0 < num_dimensions <= _MAX_DIMENSIONS:
            raise GgufError(self.path, f"it is damaged: {name[:80]!r} has {num_dimensions} dimensions")
        shape = self._numbers("Q", num_dimensions)[::-1]
        (type_id,) = self._numbers("I")
        (start,) = self._numbers("Q")
        if type_id not in GGML_QUANT_SIZES:
            raise GgufError(self.path, f"{name[:80]!r} has the type {type_id}, which the gguf package does not know")
        kind = GGMLQuantizationType(type_id)
        columns, block_bytes = GGML_QUANT_SIZES[kind]
        if shape[-1] % columns or 0 in shape:
            raise GgufError(self.path, f"it is damaged: {name[:80]!r} has no whole blocks of {kind.name}")
        return name, Entry(kind.name, shape, start, start + math.prod(shape) // columns * block_bytes)

    def _value(self) -> Any:
        (value_type,) = self._numbers("I")
        if value_type != GGUFValueType.ARRAY:
            return self._values(value_type, 1)[0]
        return self._values(self._numbers("I")[0], self._numbers("Q")[0])

    def _values(self, value_type: int, count: int) -> list[Any]:
        if value_type == GGUFValueType.STRING:
            return self._strings(count)
        if value_type not in _NUMBERS:
            raise GgufError(self.path, f"it is damaged: its metadata has a value of type {value_type}")
        return list(self._numbers(_NUMBERS[value_type], count))

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{count}{code}", self.memory, self._advance(count * struct.calcsize(code)))

    def _strings(self, count: int) -> list[str]:
        strings = []
        for _ in self._range(count):
            (length,) = _LENGTH.unpack_from(self.memory, self._advance(_LENGTH.size))
            strings.append(self.memory[self._advance(length) : self._position].decode(errors="replace"))
        return strings

    def _range(self, count: int) -> range:
        """Return `range(count)`, if the rest of the file can hold so many strings."""
        self._position = self._advance(count * _LENGTH.size)
        return range(count)

    def _advance(self, size: int) -> int:
        """Move past `size` bytes, and return where they start."""
        self._position += size
        if self._position > len(self.memory):
            raise GgufError(self.path, "it is cut short or damaged: its header goes on past its end")
        return self._position - size
