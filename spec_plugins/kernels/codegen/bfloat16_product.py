"""LLVM IR for a product of bfloat16 weights with inputs that are rounded to bfloat16, by AVX-512's `vdpbf16ps`.

That instruction multiplies a pair in every lane and adds both to the lane's float32 sum. So this is the float32
product over half as many columns, each of which holds a pair.
"""

from llvmlite import ir

from spec_plugins.kernels.codegen.emitting import I64, Value
from spec_plugins.kernels.codegen.float_product import FloatProduct
from spec_plugins.kernels.formats import Format
from spec_plugins.kernels.native import Cpu
from spec_plugins.kernels.sizes import MAX_PANEL


def build(cpu: Cpu, fmt: Format, for_experts: bool = False) -> str:
    emitter = _PairProduct(cpu, "float32")
    emitter.packing_step = cpu.lanes
    emitter.max_direct = MAX_PANEL  # nothing is widened, so staging gains nothing
    return emitter.source(for_experts)


class _PairProduct(FloatProduct):
    def columns(self, K: Value) -> Value:
        return self.b.udiv(K, I64(2))

    def fma(self, left: Value, right: Value, total: Value) -> Value:
        """llvmlite has no bfloat16 type, which the intrinsic takes."""
        kind = ir.FunctionType(self.vector, [self.vector] * 3)
        return self.b.asm(kind, "vdpbf16ps $3, $2, $0", "=v,0,v,v", [total, left, right], side_effect=False)

    def _inputs(self, x: Value, source: Value) -> list[Value]:
        low, high = (self.to_bfloat16(self.floats(x, self.index(source, 2, half * self.lanes))) for half in range(2))
        return [self.b.bitcast(self.pick(low, high, range(2 * self.lanes)), self.vector)]
