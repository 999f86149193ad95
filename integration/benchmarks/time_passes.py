"""Time a dense model's native pass by rows and context, beside the cores' own peaks: `time_passes.py MODEL`."""

import ctypes
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from llvmlite import binding, ir

import spec_plugins
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import native
from spec_plugins.kernels.codegen import dots
from spec_plugins.kernels.codegen.emitting import I8, I16, I64, Emitter
from spec_plugins.kv_cache.block_pool import BlockPool
from spec_plugins.models.decoder import MAX_TOKENS, Decoder
from spec_plugins.runner.interface import ForwardBatch
from spec_plugins.runner.native import PagedRunner

SHORT, LONG = 200, 6000  # tokens of context
ROWS = (1, 2, 3, 4, 6, 8)
SUMS = 12  # that a peak's loop keeps in registers
TURNS = 10_000_000
REPEATS = 5


def peak(machine: native.Cpu, in_bytes: bool) -> float:
    """Return the multiply-adds a second of all threads, in a loop that does nothing else."""
    emitter = Emitter(machine)
    (memory,) = emitter.begin("run", I64).args
    b = emitter.b
    is_narrow = in_bytes and machine.dot == "maddubs"
    kind = ir.VectorType(I16, 2 * machine.lanes) if is_narrow else emitter.ints if in_bytes else emitter.vector
    operand = ir.VectorType(I8, 4 * machine.lanes) if in_bytes else emitter.vector
    sums = [emitter.variable(emitter.load(kind, memory, index)) for index in range(SUMS)]
    left, right = (emitter.load(operand, memory, index) for index in range(2))
    with emitter.loop(0, TURNS, 1):
        for variable in sums:
            total = b.load(variable)
            if is_narrow:  # a product of the sum itself, or LLVM would make only one
                total = b.add(total, dots.multiply_pairs(emitter, left, b.bitcast(total, operand)))
            else:
                total = dots.add_quads(emitter, total, left, right) if in_bytes else emitter.fma(left, right, total)
            b.store(total, variable)
    emitter.fence([b.load(variable) for variable in sums])
    b.ret_void()
    engine = binding.create_mcjit_compiler(*native.optimized(str(emitter.module), machine, jit=True))
    engine.finalize_object()
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("run"))
    zeros = ctypes.create_string_buffer(256)
    threads = torch.get_num_threads()
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(REPEATS):
            start = time.perf_counter()
            list(pool.map(run, [zeros] * threads))
            seconds.append(time.perf_counter() - start)
    return threads * TURNS * SUMS * operand.count / min(seconds)


def pass_seconds(model: Any, cases: list[tuple[int, int]]) -> dict[tuple[int, int], float]:
    """Return the least time for each pair of a context and rows. The cached keys are random."""
    runner = PagedRunner.on_pool(Decoder(ModelTraits(model)), BlockPool(), None)
    runner.cache.add(0)
    runner.cache.allocate(0, 0, LONG)
    for table in runner.cache.tables(0):
        for block in filter(None, table):
            block.data.normal_()
    best = dict.fromkeys(cases, float("inf"))
    for context, rows in cases * REPEATS:
        runner.cache.lengths[0] = context
        start = time.perf_counter()
        runner.forward(ForwardBatch({0: list(range(100, 100 + rows))}, num_logits=rows if rows in ROWS else 1))
        best[context, rows] = min(best[context, rows], time.perf_counter() - start)
    return best


@torch.no_grad()
def main() -> None:
    machine = native.cpu()
    assert machine is not None
    byte_peak = peak(machine, in_bytes=True)
    float_peak = peak(machine, in_bytes=False)
    print(f"Peaks, in billion multiply-adds a second: {byte_peak / 1e9:.0f} (bytes), {float_peak / 1e9:.0f} (floats)")
    model = spec_plugins.load_model(sys.argv[1])
    steps = [(context, rows) for context in (SHORT, LONG) for rows in ROWS]
    seconds = pass_seconds(model, [*steps, (0, MAX_TOKENS), (LONG, MAX_TOKENS)])
    for context in (SHORT, LONG):
        print(f"At {context} tokens, ms:", *(f"{rows}: {seconds[context, rows] * 1e3:.1f}" for rows in ROWS), sep="  ")

    config = model.config
    layers = [layer for layer in model.get_decoder().modules() if hasattr(layer, "in_features")]
    products = MAX_TOKENS * sum(layer.in_features * layer.out_features for layer in layers) / seconds[0, MAX_TOKENS]
    per_key = 2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    attention = MAX_TOKENS * LONG * per_key / (seconds[LONG, MAX_TOKENS] - seconds[0, MAX_TOKENS])
    print(f"A prompt's whole pass: {products / 1e9:.0f}, or {products / byte_peak:.0%} of the peak for bytes")
    print(f"Its attention to {LONG} tokens: {attention / 1e9:.0f}, or {attention / float_peak:.0%} of that for floats")


if __name__ == "__main__":
    main()
