"""Linear layers with 8-bit or 4-bit weights, one class for each back end."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from spec_plugins.errors import ConfigError, UnsupportedError, require
from spec_plugins.kernels import formats, native, products
from spec_plugins.kernels.formats import int4
from spec_plugins.kernels.operands import LayoutError
from spec_plugins.kernels.sizes import GROUP
from spec_plugins.utils.read_only import ReadOnlyWeight

Backend = Literal["auto", "native", "torch", "bitsandbytes"]
Builder = Callable[[Tensor, Tensor | None, int], nn.Module]  # weight [N, K], bias, bits

_FEW_ROWS = 16


def _round(weight: Tensor, bits: int, divisors: Tensor | None) -> tuple[Tensor, Tensor]:
    if native.cpu() and weight.is_cpu:
        with suppress(LayoutError):
            ones = weight.new_ones(weight.shape[1], dtype=torch.float32)
            return products.round_weight(weight, f"int{bits}", ones if divisors is None else divisors)
    return formats.quantize(weight if divisors is None else weight / divisors, f"int{bits}")


class DequantizingLinear(nn.Module):
    """Widens its weight for every product. It runs on any device, and saves memory only."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    saved_transposed = False  # as in GPT-2's Conv1D
    rounds_inputs = False  # to 8 bits

    def __init__(
        self, weight: Tensor, bias: Tensor | None, bits: int, rounded: tuple[Tensor, Tensor] | None = None
    ) -> None:
        """`rounded` are the weight's codes and scales, if they are known."""
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bits = bits
        self._dtype = weight.dtype
        codes, scales = rounded or _round(weight, bits, None)
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)
        self.register_buffer("bias", None if bias is None else bias.detach())

    @property
    def format(self) -> formats.Format:
        return f"int{self.bits}"

    @property
    def weight(self) -> Tensor:
        """For model code that reads a layer's weight itself. A write to it would be lost, so it refuses one."""
        return self.dequantized().as_subclass(ReadOnlyWeight)

    def dequantized(self) -> Tensor:
        return formats.dequantize(self.codes, self.scales, self.format).to(self._dtype)

    def rows_of(self, start: int, stop: int) -> dict[str, Tensor]:
        """Return the buffers that hold these rows of the weight."""
        return {"codes": self.codes[start:stop], "scales": self.scales[start:stop]}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """A checkpoint holds the rounded weights as floats, so that it loads into an ordinary model."""
        weight = self.dequantized()
        destination[prefix + "weight"] = weight.T.contiguous() if self.saved_transposed else weight
        if self.bias is not None:
            destination[prefix + "bias"] = self.bias

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (weight := state_dict.pop(prefix + "weight", None)) is not None:
            rounded = self._rounded((weight.T if self.saved_transposed else weight).to(self.codes.device))
            state_dict[prefix + "codes"] = rounded.codes
            state_dict[prefix + "scales"] = rounded.scales
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def forward(self, x: Tensor) -> Tensor:
        """Autograd and the tracers cannot see into a kernel, so they get the product with the widened weight."""
        needs_derivative = (x.requires_grad and torch.is_grad_enabled()) or unpack_dual(x).tangent is not None
        if needs_derivative or torch.jit.is_tracing():
            return self._widened_product(x)
        return self._kernel_product(x)

    def _kernel_product(self, x: Tensor) -> Tensor:
        return self._widened_product(x)

    def _widened_product(self, x: Tensor) -> Tensor:
        return self._finish(F.linear(x, self.dequantized().to(x.dtype)), x)

    def _rounded(self, weight: Tensor) -> nn.Module:
        return type(self)(weight, None, self.bits)

    def _finish(self, y: Tensor, x: Tensor) -> Tensor:
        y = y if self.bias is None else y + self.bias
        return y.to(x.dtype).view(*x.shape[:-1], self.out_features)


class NativeLinear(DequantizingLinear):
    """On this package's CPU kernel, which widens the weights in registers."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "NativeLinear":
        """A cast of the model leaves the scales in the dtypes that the kernels read."""
        scales = {name: buffer for name, buffer in self._buffers.items() if "scales" in name and buffer is not None}
        super()._apply(fn, recurse)
        for name, before in scales.items():
            if getattr(self, name).dtype != before.dtype:
                self._buffers[name] = before.to(self.codes.device)
        return self

    def native_weight(self) -> products.Weight:
        return products.Weight.of(self.format, self.codes, self.scales, self._buffers.get("input_scales"))

    def _kernel_product(self, x: Tensor) -> Tensor:
        """Go the slow way after `.to()` has moved the layer, or a pickle has taken it to another CPU."""
        if native.cpu():
            with suppress(LayoutError):
                return self._native_product(x)
        return self._widened_product(x)

    def _native_product(self, x: Tensor) -> Tensor:
        return self.native_weight().linear(x, self.bias)


class IntegerLinear(NativeLinear):
    """Multiplies its input by `input_scales` [K], and rounds that to 8 bits too, for integer dot products.

    Its codes are those of the weight divided by the same scales.
    """

    input_scales: Tensor
    rounds_inputs = True

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        bits: int,
        input_scales: Tensor,
        rounded: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        super().__init__(weight, bias, bits, rounded or _round(weight, bits, input_scales))
        self.register_buffer("input_scales", input_scales, persistent=False)

    def dequantized(self) -> Tensor:
        return (formats.dequantize(self.codes, self.scales, self.format) * self.input_scales).to(self._dtype)

    def _rounded(self, weight: Tensor) -> nn.Module:
        return IntegerLinear(weight, None, self.bits, self.input_scales.float())


class TorchInt8Linear(DequantizingLinear):
    """On PyTorch's weight-only operator, which is quick for a few bfloat16 rows and slow otherwise."""

    def _kernel_product(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).bfloat16().contiguous()
        scales = self.scales.bfloat16().contiguous()
        if len(rows) <= _FEW_ROWS:
            return self._finish(torch._weight_int8pack_mm(rows, self.codes, scales), x)
        # It rounds where the operator does, so that a row's result does not depend on the length of a draft.
        return self._finish((F.linear(rows.float(), self.codes.float()) * scales).bfloat16(), x)


class TorchInt4Linear(DequantizingLinear):
    """On PyTorch's operators, which have layouts of their own and compute `(code - 8) * scale + zero`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, bits: int) -> None:
        super().__init__(weight, bias, bits)
        scale, low = self.scales.float().unbind(-1)
        codes = int4.unpack(self.codes).flatten(1)
        if codes.is_cpu:
            self.codes = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
            self._packed_for = torch.backends.cpu.get_cpu_capability()
        else:
            tiles = next(count for count in (8, 4, 2) if self.in_features % (16 * count) == 0)
            self.codes = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).contiguous(), tiles)
        self.scales = torch.stack([scale.T, (low + 8 * scale).T], dim=-1).bfloat16().contiguous()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The CPU's layout depends on its instruction set, and the operator would misread another's."""
        here = torch.backends.cpu.get_cpu_capability()
        if (packed_for := state.get("_packed_for", here)) != here:
            raise UnsupportedError(f"These 4-bit weights are packed for {packed_for}, not {here}. Quantize again here.")
        super().__setstate__(state)

    def dequantized(self) -> Tensor:
        return self._product(torch.eye(self.in_features, device=self.codes.device)).T.to(self._dtype)

    def _kernel_product(self, x: Tensor) -> Tensor:
        return self._finish(self._product(x.reshape(-1, self.in_features)), x)

    def _product(self, rows: Tensor) -> Tensor:
        product = torch._weight_int4pack_mm_for_cpu if rows.is_cpu else torch._weight_int4pack_mm
        return product(rows.bfloat16().contiguous(), self.codes, GROUP, self.scales)


def builder(backend: Backend, bits: int, device: torch.device) -> Builder:
    """What makes layers for `backend`. "auto" is the fastest that `device` has."""
    if backend == "bitsandbytes":
        return _bitsandbytes_linear
    if backend != "torch" and device.type == "cpu" and native.cpu():
        return NativeLinear
    if backend == "native":
        raise ConfigError("The back end 'native' needs a model on a CPU with AVX2 or Arm's dot product, and llvmlite.")
    kind = TorchInt8Linear if bits == 8 else TorchInt4Linear
    return kind if _agrees(kind, bits, device) else DequantizingLinear


def supports(build: Builder, weight: Tensor) -> bool:
    """Whether `build` takes a weight of this shape, [N, K]."""
    # bitsandbytes repacks 4-bit weights in blocks of 32 rows on a CPU with bfloat16 units.
    # MPS's 8-bit operator needs such blocks too.
    needs_blocks = build is _bitsandbytes_linear or (build is TorchInt8Linear and not weight.is_cpu)
    height = 16 if build is TorchInt4Linear else 32 if needs_blocks else 1
    return products.fits(*weight.shape) and len(weight) % height == 0


@cache
def _agrees(kind: Builder, bits: int, device: torch.device) -> bool:
    """PyTorch's operators are private, and not every device has them."""
    weight = torch.arange(64 * 64, dtype=torch.float32, device=device).sin().view(64, 64)
    x = weight[:2].cos()
    try:
        return torch.allclose(kind(weight, None, bits)(x), DequantizingLinear(weight, None, bits)(x), 0.05, 0.3)
    except (AttributeError, RuntimeError, TypeError):
        return False


def _bitsandbytes_linear(weight: Tensor, bias: Tensor | None, bits: int) -> nn.Module:
    require("The back end 'bitsandbytes'", "bitsandbytes")
    from bitsandbytes import nn as bnb

    N, K = weight.shape
    source = weight.detach().to("cpu", copy=True).contiguous()  # bitsandbytes quantizes on the way to the device
    if bits == 8:
        layer = bnb.Linear8bitLt(K, N, bias=False, has_fp16_weights=False, threshold=6.0, device="meta")
        layer.weight = bnb.Int8Params(source, requires_grad=False, has_fp16_weights=False)
    else:
        layer = bnb.Linear4bit(K, N, bias=False, compute_dtype=weight.dtype, quant_type="nf4", device="meta")
        layer.weight = bnb.Params4bit(source, requires_grad=False, quant_type="nf4", module=layer)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().clone(), requires_grad=False)
    return _HalfInput(layer.to(weight.device)) if bits == 8 else layer.to(weight.device)


class _HalfInput(nn.Module):
    """LLM.int8 casts its input to float16 in any case, and logs a warning each time that it has to."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x.half()).to(x.dtype)
