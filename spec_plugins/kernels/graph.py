"""The operators from which `models/` builds a native program. The modules of `codegen/` say what each one computes.

Activations are float32, [tokens, width] or [tokens, heads, head size], whatever the model's dtype. Between `dispatch`
and `combine`, they have a row for each of a token's experts.
"""

import math
from collections.abc import Hashable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from spec_plugins.kernels import attention, native
from spec_plugins.kernels.attention import Softmax
from spec_plugins.kernels.delta_net import DeltaNet
from spec_plugins.kernels.experts import Routing
from spec_plugins.kernels.formats import FLOAT_FORMATS
from spec_plugins.kernels.kv_views import LayerCache
from spec_plugins.kernels.operands import Operand, float_field, require
from spec_plugins.kernels.products import ThinWeight, TransposedWeight, Weight
from spec_plugins.kernels.program import Call, Count, Multiple
from spec_plugins.kernels.recurrent_state import RecurrentSpec
from spec_plugins.kernels.segments import AttentionMetadata


class Lora(NamedTuple):
    """Adds `scale * up(down(x))` to a layer's output."""

    down: ThinWeight
    up: ThinWeight
    scale: float


class Linear(NamedTuple):
    weight: Weight | TransposedWeight | ThinWeight
    bias: Operand | None = None
    adapters: Sequence[Lora] = ()
    input_groups: tuple[int, int] | None = None  # as in `BlockLinear`


class ExpertLinear(NamedTuple):
    weights: Weight | TransposedWeight  # each expert's matrix, one after another
    bias: Operand | None = None  # [experts, outputs]


class Norm(NamedTuple):
    weight: Operand
    epsilon: float
    bias: Operand | None = None  # only a LayerNorm has one; an RMSNorm does not subtract the mean either


class Attention(NamedTuple):
    """A step that becomes calls only once the KV cache is known. Each head's result takes its query's place."""

    queries: Operand | None  # None if it only writes the cache
    keys: Operand | None  # None if the layer reads the cache of an earlier one
    values: Operand | None
    softmax: Softmax
    window: int | None
    cache: int  # the index of the layer whose keys and values it reads


class Tap(NamedTuple):
    """The place at which the residual stream is the hidden state with this index."""

    layer: int


class Graph:
    """Records the steps of a pass over the residual stream `hidden` [tokens, width]. A misfit raises `LayoutError`."""

    def __init__(self, hidden: Tensor, rounds_inputs: bool = True) -> None:
        """Unless it `rounds_inputs`, no product of floats rounds them to bfloat16."""
        self.steps: list[Call | Attention | DeltaNet | Tap] = []
        self.tokens = Count(len(hidden))
        self.hidden = Operand(hidden)
        self.inputs: dict[Hashable, Operand] = {}  # what the caller fills in for each token, besides `hidden`
        self.tensors = {self.hidden.address: hidden}  # every activation's, by its address
        self._rounds_inputs = rounds_inputs
        self._counts: dict[int, Count | Multiple] = {len(hidden): self.tokens}  # by an activation's most rows
        self._routings: dict[tuple[int, int], Routing] = {}
        self._buffers: list[Operand] = []
        self._live: set[Operand] = set()  # buffers that the present sublayer uses
        self._pinned: set[Operand] = set()  # and those that every later one may
        self._packed: dict[tuple[int, ...], Operand] = {}  # a product's input as the kernel reads it, by its shape
        self._last_packing: object = None  # what the last product packed, unless another step came after it

    def input(self, name: Hashable, width: int) -> Operand:
        if name not in self.inputs:
            self.inputs[name] = self._allocate(self.tokens.limit, width)
        return self.inputs[name].expect(torch.float32, self.tokens.limit, width)

    def pin(self, x: Operand) -> Operand:
        """Keep an activation for the rest of the pass."""
        self._pinned.update(buffer for buffer in self._live if buffer.address == x.address)
        return x

    # Products.

    def linear(self, x: Operand, layer: Linear) -> Operand:
        weight, bias, adapters, input_groups = layer
        source = self._swap_groups(x, *input_groups) if input_groups else x
        packing = self._last_packing
        y = self._activation(self.tokens.limit, weight.N)
        if isinstance(weight, Weight):
            packed = self._packed_for(x, weight)
            if packing != (source, weight.packing):
                packing = source, weight.packing
                self.steps.append(weight.pack(source, packed, self.tokens))
            self.steps.append(weight.product(packed, y, self.tokens))
        else:
            self.steps += weight.calls(x, None, y, self.tokens)
        if bias is not None:
            self._add_bias(y, bias)
        for down, up, scale in adapters:
            low_rank = self._activation(self.tokens.limit, down.N)
            self.steps += down.calls(x, None, low_rank, self.tokens)
            self.steps += up.calls(low_rank, None, y, self.tokens, scale)
        self._last_packing = packing
        return y

    def route(self, logits: Operand, top_k: int, normalizes: bool = True, scales: Operand | None = None) -> Routing:
        """Pick each token's experts. A weight is `scales` times a softmax, over the chosen if it `normalizes`."""
        num_experts = logits.sizes(2)[1]
        if (num_experts, top_k) not in self._routings:
            self._routings[num_experts, top_k] = Routing(self.tokens, num_experts, top_k)
        routing = self._routings[num_experts, top_k]
        self._counts.setdefault(routing.rows.limit, routing.rows)
        self.steps += routing.route(logits, scales or floats(torch.ones(num_experts, device="cpu")), normalizes)
        return routing

    def dispatch(self, x: Operand, routing: Routing) -> Operand:
        rows = self._activation(routing.rows.limit, x.sizes(2)[1])
        self._append(*routing.dispatch(x, rows))
        return rows

    def expert_linear(self, rows: Operand, layer: ExpertLinear, routing: Routing) -> Operand:
        weights, bias = layer
        if isinstance(weights, Weight):
            y = self._activation(routing.rows.limit, weights.N // routing.num_experts)
            self.steps += weights.expert_calls(rows, self._packed_for(rows, weights), y, routing)
        else:
            y = self._activation(routing.rows.limit, weights.N)
            self.steps += weights.expert_calls(rows, y, routing)
        if bias is not None:
            self.steps.append(routing.add_bias(y, bias))
        self._last_packing = None
        return y

    def combine(self, rows: Operand, routing: Routing) -> Operand:
        y = self._activation(self.tokens.limit, rows.sizes(2)[1])
        self._append(*routing.combine(rows, y))
        return y

    # Operators on each token by itself.

    def norm(self, x: Operand, norm: Norm, in_place: bool = False) -> Operand:
        """Normalize the last dimension."""
        rows, heads, width = self._lines(x)
        y = x if in_place else self._activation(*x.shape)
        operator = _operator("layer_norm" if norm.bias else "rms_norm", width)
        self._append(
            operator, x, norm.weight.expect(torch.float32, width), y, rows, heads, width, float_field(norm.epsilon)
        )
        if norm.bias:
            self._add_bias(y, norm.bias)
        return y

    def activate(self, activation: str, x: Operand, up: Operand | None = None) -> Operand:
        """Return `activation(x) * up`, in the place of `x`."""
        rows, heads, width = self._lines(x)
        factor = up.expect(torch.float32, *x.shape) if up else 0
        width *= heads
        self._append(_operator(activation, width), x, factor, x, rows, width, width)
        return x

    def activate_halves(self, activation: str, x: Operand) -> Operand:
        """Return `activation(gate) * up`, for an `x` that has the two side by side."""
        y = self._half_of(x)
        width = y.shape[1]
        self._append(
            _operator(activation, width), x, x.view(width, start=width), y, self._lines(x)[0], width, 2 * width
        )
        return y

    def clamped_swiglu(self, x: Operand, alpha: float, limit: float) -> Operand:
        y = self._half_of(x)
        width = y.shape[1]
        self._append(
            _operator("clamped_swiglu", width), x, y, self._lines(x)[0], width, *map(float_field, (alpha, limit))
        )
        return y

    def add(self, x: Operand, other: Operand, factor: float = 1.0) -> Operand:
        """Return `x + factor * other`, in the place of `x`."""
        rows, heads, width = self._lines(x)
        width *= heads
        other.expect(torch.float32, *x.shape)
        self._append(_operator("add", width), x, other, width, rows, width, float_field(factor))
        return x

    def add_residual(self, update: Operand, factor: float = 1.0) -> None:
        """Add to the residual stream. That ends a sublayer, whose activations the next one overwrites."""
        self.add(self.hidden, update, factor)
        self._live.clear()

    def set_hidden(self, x: Operand) -> None:
        self._append(*self._copy_call(x.expect(torch.float32, *self.hidden.shape), self.hidden))

    def scale(self, x: Operand, factor: Operand | float) -> Operand:
        """Multiply `x` in place, by a number or by one for each token, [tokens, 1]."""
        rows, heads, width = self._lines(x)
        if isinstance(factor, Operand):
            factors = factor.expect(torch.float32, rows.limit, 1), 1
        else:
            factors = floats(torch.tensor([factor], device="cpu")), 0
        self._append(_operator("scale", heads * width), x, *factors, rows, heads * width)
        return x

    def rotate(self, x: Operand, rotation: Operand) -> None:
        """Apply rotary embeddings in place. `rotation` has each token's cosines, and then as many sines."""
        tokens, heads, head_size = x.sizes(3)
        half = rotation.sizes(2)[1] // 2
        require(2 * half <= head_size and tokens == self.tokens.limit, "rotary embeddings within a head")
        rotation.expect(torch.float32, tokens, 2 * half)
        self._append(_operator("rotate", half), x, rotation, self.tokens, heads, head_size, half)

    # Shapes.

    def columns(self, x: Operand, start: int, width: int) -> Operand:
        """Return a copy of `x[..., start : start + width]`."""
        require(width <= x.shape[-1], "columns that exist")
        y = self._activation(*x.shape[:-1], width)
        self._append(*self._copy_call(x, y, start))
        return y

    def concat(self, left: Operand, right: Operand) -> Operand:
        y = self._activation(left.shape[0], left.sizes(2)[1] + right.sizes(2)[1])
        self._append(*self._copy_call(left, y))
        self._append(*self._copy_call(right, y, y_start=left.shape[1]))
        return y

    def split(self, x: Operand, widths: Sequence[int]) -> list[Operand]:
        require(sum(widths) == x.shape[-1], "a fused layer that can be split")
        return [self.columns(x, sum(widths[:index]), width) for index, width in enumerate(widths)]

    def chunk(self, x: Operand, parts: int) -> list[Operand]:
        return self.split(x, [x.shape[-1] // parts] * parts)

    def split_heads(self, x: Operand, head_size: int) -> Operand:
        tokens, width = x.sizes(2)
        require(head_size > 0 and width % head_size == 0, "whole attention heads")
        return x.view(tokens, width // head_size, head_size)

    def merge_heads(self, x: Operand) -> Operand:
        tokens, heads, head_size = x.sizes(3)
        return x.view(tokens, heads * head_size)

    # Operators across tokens.

    def attend(self, step: Attention) -> Operand:
        """Cache the keys and values, and return the heads' results [tokens, width]."""
        assert step.queries is not None
        attention.lanes_for(step.queries.sizes(3)[2])
        self.steps.append(step)
        self._last_packing = None
        return self.merge_heads(step.queries)

    def delta_net(self, spec: RecurrentSpec, *operands: Operand) -> Operand:
        """Return the heads' results [tokens, heads, size]. `operands` are the fields of a `DeltaNet`, up to `bias`."""
        output = self._activation(self.tokens.limit, spec.value_heads * spec.value_size)
        self.steps.append(DeltaNet._make((spec, *operands, output)))
        self._last_packing = None
        return self.split_heads(output, spec.value_size)

    # For the program that runs the graph.

    def keep_tokens(self, indices: list[int]) -> None:
        """Between two runs of a program, move these tokens to the front of every activation, and drop the others."""
        for operand in (self.hidden, *self.inputs.values(), *self._buffers):
            if operand.shape[0] == self.tokens.limit:
                tensor = self.tensors[operand.address]
                tensor[: len(indices)] = tensor[indices]
        self.tokens.set(len(indices))

    def tap_call(self, buffer: Tensor) -> Call:
        """Return a call that copies the residual stream into `buffer`."""
        return self._copy_call(self.hidden, Operand(buffer))

    def attention_calls(self, step: Attention, cache: LayerCache, metadata: AttentionMetadata) -> list[Call]:
        """Return the two calls that write the KV cache, if the layer has keys, and those that attend to it."""
        require(cache.dtype in FLOAT_FORMATS, "a cache of floats")
        write = _operator(f"write_{FLOAT_FORMATS[cache.dtype]}", cache.head_size)
        slots = metadata.slot_mapping.expect(torch.long, self.tokens.limit)
        layout = slots, self.tokens, cache.heads, cache.head_stride, cache.head_size
        calls: list[Call] = [
            (write, heads.expect(torch.float32, self.tokens.limit, cache.heads, cache.head_size), base, *layout)
            for heads, base in ((step.keys, cache.key_base), (step.values, cache.value_base))
            if heads is not None
        ]
        if step.queries is not None:
            tables = metadata.block_tables, metadata.mask, metadata.spans
            calls += attention.attend_paged(step.queries, cache, *tables, step.softmax)
        return calls

    def _lines(self, x: Operand) -> tuple[Count | Multiple, int, int]:
        """Return the rows of an activation, its heads, and the width of one."""
        rows, *heads, width = x.sizes(len(x.shape))
        require(rows in self._counts and len(heads) < 2, "an activation")
        return self._counts[rows], math.prod(heads), width

    def _swap_groups(self, x: Operand, outer: int, inner: int) -> Operand:
        """Turn rows that lie as [outer, inner, size] into [inner, outer, size]."""
        members = self.chunk(self.split_heads(x, x.shape[1] // outer), inner)
        return reduce(self.concat, map(self.merge_heads, members))

    def _half_of(self, x: Operand) -> Operand:
        rows, width = x.sizes(2)
        require(width % 2 == 0, "a gate for each value")
        return self._activation(rows, width // 2)

    def _copy_call(self, x: Operand, y: Operand, x_start: int = 0, y_start: int = 0) -> Call:
        """Copy as many columns as the narrower of the two has."""
        rows, heads, x_width = self._lines(x)
        y_width = y.expect(torch.float32, *x.shape[:-1], y.shape[-1]).shape[-1]
        width = min(x_width, y_width)
        require(0 <= x_start <= x_width - width and 0 <= y_start <= y_width - width, "columns that exist")
        source, target = x.view(width, start=x_start), y.view(width, start=y_start)
        return _operator("copy", width), source, target, rows, heads, x_width, y_width, width

    def _add_bias(self, x: Operand, bias: Operand) -> None:
        width = x.sizes(2)[1]
        bias.expect(torch.float32, width)
        self._append(_operator("add", width), x, bias, 0, self._lines(x)[0], width, float_field(1.0))

    def _packed_for(self, x: Operand, weight: Weight) -> Operand:
        if not self._rounds_inputs:
            weight.keep_float32_inputs()
        if x.shape not in self._packed:
            self._packed[x.shape] = self._allocate(*x.sizes(2))
        return self._packed[x.shape]

    def _append(self, *call: int | Operand | Count | Multiple) -> None:
        self.steps.append(call)
        self._last_packing = None

    def _activation(self, *shape: int) -> Operand:
        """Return a buffer that the present sublayer does not use yet."""
        flat = shape[0], math.prod(shape[1:])
        used = self._live | self._pinned
        buffer = next((buffer for buffer in self._buffers if buffer.shape == flat and buffer not in used), None)
        if buffer is None:
            buffer = self._allocate(*flat)
            self._buffers.append(buffer)
        self._live.add(buffer)
        return buffer.view(*shape)

    def _allocate(self, *shape: int) -> Operand:
        tensor = torch.empty(shape, dtype=torch.float32, device="cpu")
        self.tensors[tensor.data_ptr()] = tensor
        return Operand(tensor)


def floats(tensor: Tensor) -> Operand:
    """Return a small parameter in float32. That is a copy, unless it has that dtype already."""
    return Operand(tensor.detach().float().contiguous())


def _operator(name: str, width: int) -> int:
    return native.compiled("layer_ops", name, native.lanes(width))[name]
