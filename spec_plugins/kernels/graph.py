"""The operators from which `models/` builds a native program. `codegen/layer_ops.py` says what each one computes.

Activations are float32, [tokens, width] or [tokens, heads, head size], whatever the model's dtype.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spec_plugins.kernels import attention, native
from spec_plugins.kernels.formats import FLOAT_FORMATS
from spec_plugins.kernels.kv_views import LayerCache
from spec_plugins.kernels.operands import Operand, float_field, require
from spec_plugins.kernels.products import Weight
from spec_plugins.kernels.program import Call, Count
from spec_plugins.kernels.quantized import NativeLinear
from spec_plugins.kernels.segments import AttentionMetadata

Rope = tuple[str, ...]  # what the model's rotary embedding takes besides the positions


class Linear(NamedTuple):
    weight: Weight
    bias: Operand | None


class Norm(NamedTuple):
    weight: Operand
    epsilon: float


class Attention(NamedTuple):
    """A step that becomes calls only once the KV cache is known. Each head's result takes its query's place."""

    queries: Operand
    keys: Operand
    values: Operand
    scale: float
    soft_cap: float = 0.0  # of the scores; 0 for none
    window: int | None = None
    rope: Rope | None = None  # None for no rotation


class Tap(NamedTuple):
    """The place at which the residual stream is the hidden state with this index."""

    layer: int


class Graph:
    """Records the steps of a pass over the residual stream `hidden` [tokens, width]. A misfit raises `LayoutError`."""

    def __init__(self, hidden: Tensor, rounds_inputs: bool = True) -> None:
        """Unless it `rounds_inputs`, no product of floats rounds them to bfloat16."""
        self.steps: list[Call | Attention | Tap] = []
        self.tokens = Count(len(hidden))
        self.hidden = Operand(hidden)
        self.tensors = {self.hidden.address: hidden}  # every activation's, by its address
        self._rounds_inputs = rounds_inputs
        self._buffers: list[Operand] = []
        self._live: set[Operand] = set()  # buffers that the present sublayer uses
        self._packed: dict[int, Operand] = {}  # a product's input as the kernel reads it, by its width
        self._last_packing: object = None  # what the last product packed, unless another step came after it

    def linear(self, x: Operand, layer: Linear) -> Operand:
        weight, bias = layer
        if not self._rounds_inputs:
            weight.keep_float32_inputs()
        if weight.K not in self._packed:
            self._packed[weight.K] = self._allocate(weight.K)
        packed = self._packed[weight.K]
        if self._last_packing != (x, weight.packing):
            self.steps.append(weight.pack(x, packed, self.tokens))
        y = self._activation(weight.N)
        self.steps.append(weight.product(packed, y, self.tokens))
        if bias is not None:
            self._add(y, bias.expect(torch.float32, weight.N), stride=0)
        self._last_packing = x, weight.packing
        return y

    def rms_norm(self, x: Operand, norm: Norm, in_place: bool = False) -> Operand:
        """Normalize the last dimension."""
        tokens, *heads, width = x.sizes(len(x.shape))
        require(tokens == self.tokens.limit and len(heads) < 2, "an activation")
        y = x if in_place else self._activation(x.sizes(2)[1])
        operands = x, norm.weight.expect(torch.float32, width), y
        self._append(_operator("norm", width), *operands, self.tokens, *heads or [1], width, float_field(norm.epsilon))
        return y

    def gate(self, activation: str, gate: Operand, up: Operand) -> Operand:
        """Return `activation(gate) * up`, in the place of `gate`."""
        width = gate.sizes(2)[1]
        self._append(_operator(activation, width), gate, up.expect(torch.float32, *gate.shape), self.tokens, width)
        return gate

    def split_heads(self, x: Operand, head_size: int) -> Operand:
        tokens, width = x.sizes(2)
        require(width % head_size == 0, "whole attention heads")
        return x.view(tokens, width // head_size, head_size)

    def attend(self, step: Attention) -> Operand:
        """Rotate the queries and keys, cache the keys and values, and return the heads' results [tokens, width]."""
        tokens, heads, head_size = step.queries.sizes(3)
        key_heads = step.keys.sizes(3)[1]
        for operand in (step.keys, step.values):
            operand.expect(torch.float32, tokens, key_heads, head_size)
        require(heads % key_heads == 0, "whole groups of query heads")
        attention.lanes_for(head_size)
        self.steps.append(step)
        self._last_packing = None
        return step.queries.view(tokens, heads * head_size)

    def add_residual(self, update: Operand) -> None:
        """Add `update` to the residual stream. That ends a sublayer, whose activations the next one overwrites."""
        self._add(self.hidden, update.expect(torch.float32, *self.hidden.shape), stride=self.hidden.shape[1])
        self._live.clear()

    def keep_tokens(self, indices: list[int]) -> None:
        """Between two runs of a program, move these tokens to the front of every activation, and drop the others."""
        for operand in (self.hidden, *self._buffers):
            tensor = self.tensors[operand.address]
            tensor[: len(indices)] = tensor[indices]
        self.tokens.set(len(indices))

    def tap_call(self, buffer: Tensor) -> Call:
        """Return a call that copies the residual stream into `buffer`."""
        width = self.hidden.shape[1]
        target = Operand(buffer).expect(torch.float32, *self.hidden.shape)
        return _operator("copy", width), self.hidden, target, self.tokens, width

    def rotation_call(self, x: Operand, rotation: Tensor) -> Call:
        """`rotation` is the cosines and the sines, [2, tokens, rotated width]."""
        tokens, heads, head_size = x.sizes(3)
        width = rotation.shape[-1]
        require(width <= head_size and width % 2 == 0, "rotary embeddings within a head")
        cos, sin = (Operand(table).expect(torch.float32, tokens, width) for table in rotation)
        return _operator("rotate", width // 2), x, cos, sin, self.tokens, heads, head_size, width // 2

    def attention_calls(self, step: Attention, cache: LayerCache, metadata: AttentionMetadata) -> list[Call]:
        """Return the two calls that write the KV cache, and the one that attends to it."""
        require(cache.dtype in FLOAT_FORMATS, "a cache of floats")
        step.keys.expect(torch.float32, self.tokens.limit, cache.heads, cache.head_size)
        write = _operator(f"write_{FLOAT_FORMATS[cache.dtype]}", cache.head_size)
        slots = metadata.slot_mapping.expect(torch.long, self.tokens.limit)
        layout = slots, self.tokens, cache.heads, cache.head_stride, cache.head_size
        tables = metadata.block_tables, metadata.mask, metadata.spans
        return [
            (write, step.keys, cache.key_base, *layout),
            (write, step.values, cache.value_base, *layout),
            attention.attend_paged(step.queries, cache, *tables, step.scale, step.soft_cap),
        ]

    def _add(self, x: Operand, addend: Operand, stride: int) -> None:
        width = x.shape[1]
        self._append(_operator("add", width), x, addend, stride, self.tokens, width)

    def _append(self, *call: int | Operand | Count) -> None:
        self.steps.append(call)
        self._last_packing = None

    def _activation(self, width: int) -> Operand:
        """Return a buffer [tokens, width] that the present sublayer does not use yet."""
        free = (buffer for buffer in self._buffers if buffer.shape[1] == width and buffer not in self._live)
        buffer = next(free, None)
        if buffer is None:
            buffer = self._allocate(width)
            self._buffers.append(buffer)
        self._live.add(buffer)
        return buffer

    def _allocate(self, width: int) -> Operand:
        tensor = torch.empty((self.tokens.limit, width), dtype=torch.float32, device="cpu")
        self.tensors[tensor.data_ptr()] = tensor
        return Operand(tensor)


def _operator(name: str, width: int) -> int:
    return native.compiled("layer_ops", attention.lanes_for(width))[name]


def linear(module: Any) -> Linear:
    """Return the weights of a linear layer, which the program reads in place."""
    if isinstance(module, NativeLinear):
        weight = module.native_weight()
    else:
        require(type(module) is nn.Linear and module.weight.dtype in FLOAT_FORMATS, "plain linear layers")
        weight = Weight(FLOAT_FORMATS[module.weight.dtype], Operand(module.weight))
    return Linear(weight, None if module.bias is None else Operand(module.bias.detach().float()))


def split(fused: Linear, widths: Sequence[int]) -> list[Linear]:
    """Return the layers whose outputs, of these `widths`, lie side by side in the output of `fused`."""
    weight, bias = fused
    require(sum(widths) == weight.N, "a fused layer that can be split")
    parts = zip(accumulate(widths, initial=0), widths, strict=False)
    return [Linear(weight.rows(start, width), bias and bias.view(width, start=start)) for start, width in parts]
