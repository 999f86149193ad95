"""Checked calls of the matrix products. A weight's kernel follows from its format and shape, never from the rows."""

import math
from array import array

import torch
from torch import Tensor

from spec_plugins.kernels import native
from spec_plugins.kernels.formats import BAND, FLOAT_FORMATS, GROUP, SCRATCH_BYTES, STRIP_PANEL, Format, layouts
from spec_plugins.kernels.operands import Operand, require
from spec_plugins.kernels.program import Call, Count, Program, encode, launch

MIN_INTEGER_WIDTH = 512  # the integer kernel's block of columns, with the widest registers
_SHAPES = f"at least {BAND} outputs, and a multiple of {GROUP} inputs"
_MAX_PACKED_BYTES = 1 << 23  # an eager product packs so much of its input at a time


def fits(N: int, K: int) -> bool:
    """Whether the kernels take a weight of this shape."""
    return N >= BAND and K > 0 and K % GROUP == 0


class Weight:
    """A weight [N, K], read in place. One that has `input_scales` multiplies integers: see `IntegerLinear`."""

    __slots__ = ("K", "N", "_codes", "_format", "_input_scales", "_operators", "_scales")

    def __init__(
        self, fmt: Format, codes: Operand, scales: Operand | None = None, input_scales: Operand | None = None
    ) -> None:
        require(len(codes.shape) == 2, "a matrix")
        self.N, self.K = N, K = codes.shape[0], codes.shape[1] * (2 if fmt == "int4" else 1)
        codes_layout, scales_layout = layouts(fmt, N, K)
        require(fits(N, K), _SHAPES)
        require((scales is None) == (scales_layout is None), "scales with integer codes, and none with floats")
        require(not input_scales or (scales and K >= MIN_INTEGER_WIDTH), "a wide quantized weight for integer inputs")
        self._format, self._codes = fmt, codes.expect(*codes_layout)
        self._scales = scales.expect(*scales_layout) if scales and scales_layout else None
        self._input_scales = input_scales and input_scales.expect(torch.float32, K)
        in_pairs = fmt == "bfloat16" and (machine := native.cpu()) and machine.multiplies_bfloat16
        kernel = "integer_product" if input_scales else "bfloat16_product" if in_pairs else "float_product"
        self._operators = native.compiled(kernel, fmt)

    @classmethod
    def of(cls, fmt: Format, *tensors: Tensor | None) -> "Weight":
        """Return the weight with these codes, scales and input scales."""
        return cls(fmt, Operand(tensors[0]), *(None if each is None else Operand(each) for each in tensors[1:]))

    @property
    def packing(self) -> object:
        """How `pack` lays the input out. Weights that agree in it can share one packed input."""
        return self._operators["pack"], self._input_scales

    def keep_float32_inputs(self) -> None:
        """Never round the inputs to bfloat16, for a check that rounding must not blur."""
        if self._format == "bfloat16":
            self._operators = native.compiled("float_product", self._format)

    def rows(self, start: int, count: int) -> "Weight":
        """Return the weight of `count` of the outputs."""

        def part(whole: Operand) -> Operand:
            return whole.view(count, *whole.shape[1:], start=start * math.prod(whole.shape[1:]))

        return Weight(self._format, part(self._codes), self._scales and part(self._scales), self._input_scales)

    def pack(self, x: Operand, packed: Operand, rows: Count) -> Call:
        """Lay `x` [rows, K] out as `product` reads it."""
        shape = torch.float32, rows.limit, self.K
        return self._operators["pack"], x.expect(*shape), packed.expect(*shape), rows, self.K, self._input_scales or 0

    def product(self, packed: Operand, y: Operand, rows: Count) -> Call:
        """Set `y` [rows, N] to the product of the packed `x` and the transposed weight."""
        packed.expect(torch.float32, rows.limit, self.K)
        y.expect(torch.float32, rows.limit, self.N)
        sizes = rows, self.N, self.K, torch.get_num_threads()
        return self._operators["product"], packed, self._codes, self._scales or 0, y, *sizes

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Return `F.linear` in the dtype of `x`, or raise a `LayoutError`.

        This runs for every product of an eager pass, when the last one has flushed the CPU's caches. So it builds no
        `Program`, and offsets addresses itself, in tensors that it has allocated or measured.
        """
        N, K = self.N, self.K
        require(x.dim() and x.shape[-1] == K and x.is_floating_point(), "float rows of the weight's width")
        single = x.dtype is torch.float32  # even a cast that does nothing is felt in a small model's step
        source = (x if single else x.float()).contiguous()
        M, height = source.numel() // K, max(1, _MAX_PACKED_BYTES // (4 * K))
        y = source.new_empty((*source.shape[:-1], N))
        if M:
            buffer, words, threads = source.new_empty((min(M, height), K)), array("q"), torch.get_num_threads()
            inputs, outputs, packed = Operand(source).address, Operand(y).address, Operand(buffer).address
            stored = packed, self._codes.address, self._scales.address if self._scales else 0
            input_scales = self._input_scales.address if self._input_scales else 0
            for row in range(0, M, height):
                count = min(height, M - row)
                words.extend(encode(self._operators["pack"], inputs + 4 * row * K, packed, count, K, input_scales))
                words.extend(encode(self._operators["product"], *stored, outputs + 4 * row * N, count, N, K, threads))
            launch(words)
        if bias is not None:
            y += bias
        return y if single else y.to(x.dtype)


def round_weight(weight: Tensor, bits: int, divisors: Tensor) -> tuple[Tensor, Tensor]:
    """Return `formats.quantize(weight / divisors, bits)`, several times sooner."""
    N, K = weight.shape
    name: Format = "int8" if bits == 8 else "int4"
    require(fits(N, K) and weight.dtype in FLOAT_FORMATS, _SHAPES)
    codes, scales = (weight.new_empty(shape, dtype=dtype) for dtype, *shape in filter(None, layouts(name, N, K)))
    inputs = Operand(weight.detach().contiguous()), Operand(divisors).expect(torch.float32, K)
    operator = native.compiled("rounding", FLOAT_FORMATS[weight.dtype])[name]
    Program([(operator, *inputs, Operand(codes), Operand(scales), N, K, torch.get_num_threads())], 4 * K).run()
    return codes, scales


def transposed_linear(fmt: Format, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `x @ weight + bias` for a float `weight` [K, N], or raise a `LayoutError`."""
    (K, N), source = weight.shape, x.float().contiguous()
    require(N >= GROUP and K % GROUP == 0, f"at least {GROUP} outputs, and a multiple of {GROUP} inputs")
    y, M = source.new_empty((*x.shape[:-1], N)), x.shape[:-1].numel()
    if not M:
        return y.to(x.dtype)
    threads = torch.get_num_threads()
    widest = SCRATCH_BYTES // (4 * GROUP * min(M, STRIP_PANEL)) * GROUP  # memory is read faster in long runs
    strips = threads * math.ceil(N / widest / threads)
    strip = GROUP * min(N // GROUP, math.ceil(N / strips / GROUP))
    inputs = Operand(source.view(M, -1)).expect(torch.float32, M, K), Operand(weight).expect(getattr(torch, fmt), K, N)
    Program([(native.compiled("transposed_product", fmt)["product"], *inputs, Operand(y), M, N, K, strip)]).run()
    return (y if bias is None else y.add_(bias)).to(x.dtype)
