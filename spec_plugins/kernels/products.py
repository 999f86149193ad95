"""Checked calls of the matrix products. A weight's kernel follows from its format and shape, never from the rows."""

import math
from array import array
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from spec_plugins.kernels import formats, native, tiles
from spec_plugins.kernels.experts import Routing
from spec_plugins.kernels.formats import FLOAT_FORMATS, FORMATS, Format
from spec_plugins.kernels.formats.blocks import BLOCK_FORMATS
from spec_plugins.kernels.operands import Operand, float_field, require
from spec_plugins.kernels.program import Call, Count, Program, encode, launch
from spec_plugins.kernels.sizes import BAND, GROUP, SCRATCH_BYTES, STRIP_PANEL, TILE

MIN_INTEGER_WIDTH = 512  # the integer kernel's block of columns, with the widest registers
_SHAPES = f"at least {BAND} outputs, and a multiple of {GROUP} inputs"
_MAX_PACKED_BYTES = 1 << 23  # an eager product packs so much of its input at a time


def fits(N: int, K: int) -> bool:
    """Whether the kernels take a weight of this shape."""
    return N >= BAND and K > 0 and K % GROUP == 0


class Weight:
    """A weight [N, K], read in place. One that has `input_scales` multiplies integers: see `IntegerLinear`."""

    __slots__ = ("K", "N", "_codes", "_format", "_input_scales", "_kernel", "_operators", "_scales")

    def __init__(
        self, fmt: Format, codes: Operand, scales: Operand | None = None, input_scales: Operand | None = None
    ) -> None:
        require(len(codes.shape) == 2, "a matrix")
        self.N, self.K = N, K = codes.shape[0], codes.shape[1] * 8 * codes.dtype.itemsize // FORMATS[fmt].bits
        codes_layout, scales_layout = FORMATS[fmt].layouts(N, K)
        require(fits(N, K), _SHAPES)
        require((scales is None) == (scales_layout is None), "scales with integer codes, and none with floats")
        require(not input_scales or (scales and K >= MIN_INTEGER_WIDTH), "a wide quantized weight for integer inputs")
        self._format = fmt
        self._codes = codes.expect(*codes_layout)
        self._scales = scales.expect(*scales_layout) if scales and scales_layout else None
        self._input_scales = input_scales and input_scales.expect(torch.float32, K)
        in_pairs = fmt == "bfloat16" and (machine := native.cpu()) and machine.multiplies_bfloat16
        self._kernel = "integer_product" if input_scales else "bfloat16_product" if in_pairs else "float_product"
        self._operators = native.compiled(self._kernel, fmt)

    @classmethod
    def of(cls, fmt: Format, *tensors: Tensor | None) -> "Weight":
        """Return the weight with these codes, scales and input scales."""
        return cls(fmt, Operand(tensors[0]), *(None if tensor is None else Operand(tensor) for tensor in tensors[1:]))

    @property
    def packing(self) -> object:
        """How `pack` lays the input out. Weights that agree in it can share one packed input."""
        return self._operators["pack"], self._input_scales

    def keep_float32_inputs(self) -> None:
        """Never round the inputs to bfloat16, for a check that rounding must not blur."""
        if self._format == "bfloat16":
            self._kernel = "float_product"
            self._operators = native.compiled(self._kernel, self._format)

    def pack(self, x: Operand, packed: Operand, rows: Count) -> Call:
        """Lay `x` [rows, K] out as `product` reads it."""
        shape = torch.float32, rows.limit, self.K
        operands = x.expect(*shape), packed.expect(*shape)
        return self._operators["pack"], *operands, rows, self.K, self._input_scales or 0, torch.get_num_threads()

    def product(self, packed: Operand, y: Operand, rows: Count) -> Call:
        """Set `y` [rows, N] to the product of the packed `x` and the transposed weight."""
        packed.expect(torch.float32, rows.limit, self.K)
        y.expect(torch.float32, rows.limit, self.N)
        sizes = rows, self.N, self.K, torch.get_num_threads()
        return self._operators["product"], packed, self._codes, self._scales or 0, y, *sizes

    def calls(self, x: Operand, packed: Operand, y: Operand, rows: Count) -> list[Call]:
        return [self.pack(x, packed, rows), self.product(packed, y, rows)]

    def expert_calls(self, x: Operand, packed: Operand, y: Operand, routing: Routing) -> list[Call]:
        """Multiply each row of `x` by its expert. The experts' weights lie one after another in this one."""
        rows = routing.rows
        N, remainder = divmod(self.N, routing.num_experts)
        require(not remainder and self._fits_an_expert(N), _SHAPES)
        for operand in (x, packed):
            operand.expect(torch.float32, rows.limit, self.K)
        y.expect(torch.float32, rows.limit, N)
        scales = self._scales
        scale_bytes = math.prod(scales.shape) * scales.dtype.itemsize // routing.num_experts if scales else 0
        operators = native.compiled(self._kernel, self._format, True)
        threads = torch.get_num_threads()
        packing = rows, self.K, self._input_scales or 0, threads, routing.runs, routing.row_runs
        sizes = N, self.K, threads, scale_bytes
        return [
            (operators["expert_pack"], x, packed, *packing),
            (operators["expert_product"], packed, self._codes, scales or 0, y, routing.runs, *sizes),
        ]

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Return `F.linear` in the dtype of `x`, or raise a `LayoutError`."""
        source, y = _operands(x, self.K, self.N)
        if num_rows := source.numel() // self.K:
            self.multiply(source, y, [(0, num_rows, 0)])
        return _finished(y, bias, x.dtype)

    def multiply(self, x: Tensor, y: Tensor, groups: Sequence[tuple[int, int, int]]) -> None:
        """Fill rows of `y` from those of `x`, as `_operands` made them. A group is a start, a count and a weight row.

        This runs within eager passes. So it builds no `Program`, and offsets addresses itself, in tensors that it has
        allocated or measured.
        """
        width = y.shape[-1]
        depth = self.K
        height = min(x.numel() // depth, max(1, _MAX_PACKED_BYTES // (4 * depth)))
        buffer = x.new_empty((height, depth))
        inputs, outputs, packed = (Operand(tensor).address for tensor in (x, y, buffer))
        pack = self._operators["pack"]
        product = self._operators["product"]
        threads = torch.get_num_threads()
        scales = self._scales.address if self._scales else 0
        input_scales = self._input_scales.address if self._input_scales else 0
        words = array("q")
        for start, count, first_output in groups:
            codes = self._codes.address + first_output * depth * self._codes.dtype.itemsize
            for row in range(start, start + count, height):
                rows = min(height, start + count - row)
                words.extend(encode(pack, inputs + 4 * row * depth, packed, rows, depth, input_scales, threads))
                words.extend(
                    encode(product, packed, codes, scales, outputs + 4 * row * width, rows, width, depth, threads)
                )
        launch(words)

    def _fits_an_expert(self, N: int) -> bool:
        return fits(N, self.K)


class BlockWeight(Weight):
    """A weight [N, K] in one of ggml's types, as `tiles` lays it out. It multiplies integers."""

    __slots__ = ()

    def __init__(self, fmt: str, codes: Operand, N: int) -> None:
        require(len(codes.shape) == 3 and N > 0, "tiles of blocks")
        self.N = N
        self.K = codes.shape[1] * BLOCK_FORMATS[fmt].columns
        self._format = fmt
        self._codes = codes.expect(torch.uint8, *tiles.shape(fmt, N, self.K))
        self._scales = self._input_scales = None
        self._kernel = "block_product"
        self._operators = native.compiled(self._kernel, fmt)

    def _fits_an_expert(self, N: int) -> bool:
        return N % TILE == 0


class TransposedWeight:
    """A float weight that lies as [K, N], as in GPT-2's `Conv1D`."""

    __slots__ = ("K", "N", "_codes", "_format")

    def __init__(self, fmt: Format, codes: Operand) -> None:
        require(len(codes.shape) == 2, "a matrix")
        self.K, self.N = codes.shape
        require(self.N >= GROUP and self.K % GROUP == 0, f"at least {GROUP} outputs, and a multiple of {GROUP} inputs")
        self._codes = codes.expect(getattr(torch, fmt), self.K, self.N)
        self._format = fmt

    def calls(self, x: Operand, packed: Operand | None, y: Operand, rows: Count) -> list[Call]:
        """It reads `x` as it lies, and packs nothing."""
        operands = x.expect(torch.float32, rows.limit, self.K), self._codes, y.expect(torch.float32, rows.limit, self.N)
        strip = _strip(min(rows.limit, STRIP_PANEL), self.N, torch.get_num_threads())
        return [
            (native.compiled("transposed_product", self._format)["product"], *operands, rows, self.N, self.K, strip)
        ]

    def expert_calls(self, x: Operand, y: Operand, routing: Routing) -> list[Call]:
        """Multiply each row of `x` by its expert. The experts' weights lie one after another in this one."""
        K, remainder = divmod(self.K, routing.num_experts)
        require(not remainder and K % GROUP == 0, _SHAPES)
        x.expect(torch.float32, routing.rows.limit, K)
        y.expect(torch.float32, routing.rows.limit, self.N)
        strip = _strip(STRIP_PANEL, self.N, torch.get_num_threads())
        operator = native.compiled("transposed_product", self._format, True)["expert_product"]
        return [(operator, x, self._codes, y, routing.runs, self.N, K, strip)]

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Return `x @ weight + bias` in the dtype of `x`, or raise a `LayoutError`."""
        source, y = _operands(x, self.K, self.N)
        if num_rows := source.numel() // self.K:
            inputs = Operand(source).view(num_rows, self.K)
            outputs = Operand(y).view(num_rows, self.N)
            Program(self.calls(inputs, None, outputs, Count(num_rows))).run()
        return _finished(y, bias, x.dtype)


class ThinWeight:
    """A float weight [N, K] of any shape, for one with few outputs or few inputs."""

    __slots__ = ("K", "N", "_codes", "_product")

    def __init__(self, fmt: Format, codes: Operand) -> None:
        require(len(codes.shape) == 2, "a matrix")
        self.N, self.K = codes.shape
        self._codes = codes.expect(getattr(torch, fmt), self.N, self.K)
        self._product = native.compiled("thin_product", fmt, native.lanes(self.N, self.K))["product"]

    def calls(self, x: Operand, packed: Operand | None, y: Operand, rows: Count, factor: float = 0.0) -> list[Call]:
        """It packs nothing. With a `factor` other than 0, it adds that multiple of the product to `y`."""
        operands = x.expect(torch.float32, rows.limit, self.K), self._codes, y.expect(torch.float32, rows.limit, self.N)
        return [(self._product, *operands, rows, self.N, self.K, torch.get_num_threads(), float_field(factor))]


def expert_linear(fmt: Format, x: Tensor, weights: Tensor, ends: Sequence[int]) -> Tensor:
    """Multiply the rows of `x` by `weights` [experts, K, N], or raise a `LayoutError`. Each expert's rows are a run.

    `ends` has the end of each run. An expert with no rows is not read.
    """
    num_experts, depth, width = weights.shape
    runs = [(start, end - start, expert) for expert, (start, end) in enumerate(pairwise([0, *ends])) if start != end]
    require(len(ends) == num_experts and x.dim() == 2 and ends[-1] == x.shape[0] > 0, "an expert for each row")
    require(all(count > 0 for _, count, _ in runs), "runs of rows in order")
    if weights.stride(1) != 1:
        used = ((TransposedWeight(fmt, Operand(weights[expert])), x[start:][:count]) for start, count, expert in runs)
        return torch.cat([weight.linear(rows, None) for weight, rows in used])
    require(fits(width, depth), _SHAPES)
    stacked = Weight(fmt, Operand(weights.mT).view(num_experts * width, depth))
    source, y = _operands(x, depth, width)
    stacked.multiply(source, y, [(start, count, expert * width) for start, count, expert in runs])
    return _finished(y, None, x.dtype)


def _operands(x: Tensor, depth: int, width: int) -> tuple[Tensor, Tensor]:
    """Return `x` as the kernels read it, and an output for it. Even a cast that does nothing takes time."""
    shape = x.shape
    require(shape and shape[-1] == depth and x.dtype.is_floating_point, "float rows of the weight's width")
    source = (x if x.dtype is torch.float32 else x.float()).contiguous()
    return source, source.new_empty((*shape[:-1], width))


def _finished(y: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if bias is not None:
        y += bias
    return y if dtype is torch.float32 else y.to(dtype)


def _strip(num_rows: int, width: int, threads: int) -> int:
    """Return the columns of a transposed weight that a thread takes at a time. Memory is read faster in long runs."""
    widest = SCRATCH_BYTES // (4 * GROUP * num_rows) * GROUP
    strips = threads * math.ceil(width / widest / threads)
    return GROUP * min(width // GROUP, math.ceil(width / strips / GROUP))


def round_weight(weight: Tensor, fmt: Format, divisors: Tensor) -> tuple[Tensor, Tensor]:
    """Return `formats.quantize(weight / divisors, fmt)`, several times sooner."""
    N, K = weight.shape
    require(fits(N, K) and weight.dtype in FLOAT_FORMATS, _SHAPES)
    codes, scales = formats.empty(fmt, weight)
    inputs = Operand(weight.detach().contiguous()), Operand(divisors).expect(torch.float32, K)
    operator = native.compiled("rounding", FLOAT_FORMATS[weight.dtype])[fmt]
    Program([(operator, *inputs, Operand(codes), Operand(scales), N, K, torch.get_num_threads())], 4 * K).run()
    return codes, scales
