"""The boundary between tensors and native code, which trusts every address and size that it is given.

A caller's tensor gets there only as an `Operand`, made from the tensor itself. Each operator takes its sizes from its
operands and states the dtype and shape of each, so no config can send it past the end of a tensor.
"""

import math
import struct
from typing import Any

import torch
from torch import Tensor, nn


class LayoutError(ValueError):
    """A tensor is not what a native operator takes. The caller falls back to PyTorch's operators."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise LayoutError(f"A native operator needs {what}.")


def float_field(value: float) -> int:
    """Return the bits of a float32, as an operator takes it."""
    return int.from_bytes(struct.pack("<f", value), "little")


class Operand:
    """The memory of a contiguous CPU tensor. It keeps that memory alive, even if the tensor is given other data."""

    __slots__ = ("address", "dtype", "extent", "shape", "storage")

    def __init__(self, tensor: Any) -> None:
        # A subclass may report a dtype and a shape that its memory does not have.
        if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_cpu:
            raise LayoutError("A native operator needs a plain tensor on the CPU.")
        try:
            nbytes = self._reach(tensor) if tensor.layout is torch.strided else -1
            dense = nbytes >= 0 and not tensor.is_neg()
            self.storage = tensor.untyped_storage()
            self.address = tensor.data_ptr()
            self.shape = tuple(tensor.shape)
        except RuntimeError:  # sparse, nested and functorch tensors have no memory of this kind
            dense = False
        if not dense:
            raise LayoutError("A native operator needs a dense, contiguous tensor.")
        self.dtype = tensor.dtype
        start = self.storage.data_ptr()
        size = self.storage.nbytes()
        self.extent = start, size
        if not start or self.address + nbytes > start + size:  # FSDP shrinks a storage and keeps the shape
            raise LayoutError("A native operator needs a tensor that has its memory.")

    def _reach(self, tensor: Tensor) -> int:
        """Return the bytes from the tensor's first element to past its last, or -1 for a layout that is not taken."""
        return tensor.nbytes if tensor.is_contiguous() else -1

    def expect(self, dtype: torch.dtype, *shape: int) -> "Operand":
        """Return this operand if it has `dtype` and `shape`, and is not empty: native loops run at least once."""
        if self.dtype is not dtype or self.shape != shape or 0 in shape:
            raise LayoutError(f"A native operator needs {dtype} {list(shape)}, not {self.dtype} {list(self.shape)}.")
        return self

    def sizes(self, dimensions: int) -> tuple[int, ...]:
        """Return the shape of a float32 operand with so many `dimensions`."""
        require(len(self.shape) == dimensions, "another number of dimensions")
        return self.expect(torch.float32, *self.shape).shape

    def view(self, *shape: int, start: int = 0) -> "Operand":
        """Return the part of this operand that has `shape`, from the element `start` on."""
        require(min(start, *shape) >= 0 and start + math.prod(shape) <= math.prod(self.shape), "a larger buffer")
        require(type(self) is Operand, "a contiguous buffer")
        part = object.__new__(Operand)
        part.storage = self.storage
        part.extent = self.extent
        part.dtype = self.dtype
        part.address = self.address + start * self.dtype.itemsize
        part.shape = shape
        return part


class Strided(Operand):
    """A tensor that need only be contiguous in its last dimension. `strides` are those of the others."""

    __slots__ = ("_layout", "_nbytes", "strides")

    def address_of(self, twin: Tensor) -> int:
        """Return the address of `twin`, a tensor with this operand's layout. That is cheaper than a new operand."""
        storage = twin.untyped_storage()
        address = twin.data_ptr()
        require(_layout_of(twin) == self._layout, "a tensor of the same layout")
        require(0 < storage.data_ptr() <= address + self._nbytes <= storage.data_ptr() + storage.nbytes(), "its memory")
        return address

    def _reach(self, tensor: Tensor) -> int:
        strides = tensor.stride()
        self.strides = strides[:-1]
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
        self._layout = _layout_of(tensor)
        self._nbytes = (last + 1) * tensor.element_size() if strides[-1:] == (1,) and tensor.numel() else -1
        return self._nbytes


def _layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return type(tensor), tensor.is_cpu, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg()
