"""LLVM IR for the loop in which each thread runs a program's operators.

There is no barrier that counts threads. A thread leaves an operator when all its work is claimed, and goes on once no
other is inside it. So any number of threads may take part, and one that starts late holds nobody up.

A thread skips an operator that another has left. The operator's own counter would not stop it, where the amount of work
is in a table that a later operator has changed since.
"""

from llvmlite import ir

from spec_plugins.kernels.codegen.emitting import I32, I64, Emitter
from spec_plugins.kernels.native import Cpu
from spec_plugins.kernels.sizes import WIDTH

_SPINS = 1024  # after which a waiting thread offers its core to the thread that it waits for
_LEFT = 1 << 32  # an operator's second counter has the threads that have left it, above those that are inside


def build(cpu: Cpu) -> str:
    """`run(thread, _, job)`. The job is the range of the operators, the scratch memory and its stride, and a yield."""
    emitter = Emitter(cpu)
    void = ir.VoidType()
    function = emitter.begin("run", I64, I64, I64)
    b = emitter.b
    thread, _, job = function.args
    first, last, scratch, stride, yield_core = (emitter.load(I64, job, index, 8) for index in range(5))
    with emitter.loop(first, last, 8 * WIDTH) as address:
        counts = b.inttoptr(b.add(address, I64(16)), I64.as_pointer())
        operator = b.inttoptr(emitter.load(I64, address, 0), ir.FunctionType(void, [I64, I64]).as_pointer())
        before = b.atomic_rmw("add", counts, I64(1), "seq_cst")
        with b.if_then(b.icmp_signed("<", before, I64(_LEFT))):
            b.call(operator, [address, emitter.index(thread, stride, scratch)])
        b.atomic_rmw("add", counts, I64(_LEFT - 1), "seq_cst")
        spins = emitter.variable(I64(0))
        with emitter.repeat(lambda: b.icmp_signed("!=", b.trunc(b.load_atomic(counts, "seq_cst", 8), I32), I32(0))):
            b.store(b.add(b.load(spins), I64(1)), spins)
            with b.if_then(b.icmp_signed(">", b.load(spins), I64(_SPINS))):
                b.call(b.inttoptr(yield_core, ir.FunctionType(void, []).as_pointer()), [])
            if cpu.is_arm:
                emitter.call("llvm.aarch64.hint", void, I32(1))
            else:
                emitter.call("llvm.x86.sse2.pause", void)
    b.ret_void()
    return str(emitter.module)
