"""Each instruction set's products of bytes. Their operands are a register's worth of int8s."""

from llvmlite import ir

from spec_plugins.kernels.codegen.emitting import I16, Emitter, Value


def add_quads(emitter: Emitter, total: Value, w: Value, x: Value) -> Value:
    """Add the sum of each four products to a lane of `total`. VNNI reads `w` as unsigned, and Arm as signed."""
    ints = emitter.ints
    if emitter.cpu.is_arm:
        return emitter.call("llvm.aarch64.neon.sdot.v4i32.v16i8", ints, total, w, x)
    operands = (emitter.b.bitcast(operand, ints) for operand in (w, x))  # LLVM takes this signature in every version
    return emitter.call(f"llvm.x86.avx512.vpdpbusd.{32 * emitter.lanes}", ints, total, *operands)


def multiply_pairs(emitter: Emitter, unsigned: Value, signed: Value) -> Value:
    """Return the sum of each two products as an int16, which saturates. For x86 without VNNI, as are those below."""
    name = "llvm.x86.avx512.pmaddubs.w.512" if emitter.lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
    return emitter.call(name, ir.VectorType(I16, 2 * emitter.lanes), unsigned, signed)


def multiply_signed_pairs(emitter: Emitter, left: Value, right: Value) -> Value:
    """The same for two signed operands, by moving the sign of `left` to `right`, which may hold no -128."""
    b = emitter.b
    zeros = left.type(None)
    is_negative = b.icmp_signed("<", left, zeros)
    if emitter.lanes == 8:
        signed = emitter.call("llvm.x86.avx2.psign.b", left.type, right, left)
    else:
        signed = b.select(is_negative, b.sub(zeros, right), right)
    return multiply_pairs(emitter, b.select(is_negative, b.sub(zeros, left), left), signed)


def add_pairs(emitter: Emitter, pairs: Value) -> Value:
    """Sum each two int16s to an int32."""
    name = "llvm.x86.avx512.pmaddw.d.512" if emitter.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
    return emitter.call(name, emitter.ints, pairs, pairs.type(1))


def look_up(emitter: Emitter, table: list[int], indices: Value) -> Value:
    """Return the entry of `table`, 16 bytes, for each of `indices`."""
    names = {4: "llvm.aarch64.neon.tbl1.v16i8", 8: "llvm.x86.avx2.pshuf.b", 16: "llvm.x86.avx512.pshuf.b.512"}
    return emitter.call(names[emitter.lanes], indices.type, indices.type(table * (emitter.lanes // 4)), indices)
