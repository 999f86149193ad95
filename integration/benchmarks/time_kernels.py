"""Milliseconds for one 8192 x 2048 linear layer that is read from memory, by kernel and row count."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from spec_plugins.kernels import formats, native, routing

ROWS = (1, 4, 8, 16, 32)
LAYERS, REPEATS = 10, 5  # enough layers to overflow the CPU's caches


def main() -> None:
    single = [torch.randn(8192, 2048) for _ in range(LAYERS)]
    half = [weight.bfloat16() for weight in single]
    int8, int4 = ([formats.quantize(weight, bits) for weight in single] for bits in (8, 4))
    cases: dict[str, tuple[list[Any], Callable[[torch.Tensor, Any], torch.Tensor]]] = {
        "float32, F.linear": (single, F.linear),
        "float32, oneDNN": (single, lambda x, weight: routing.onednn_linear(x, weight, None)),
        "float32, native": (single, lambda x, weight: native.kernel("float32")(x, weight, None, None)),
        "bfloat16, F.linear": (half, lambda x, weight: F.linear(x.bfloat16(), weight)),
        "bfloat16, native": (half, lambda x, weight: native.kernel("bfloat16")(x.bfloat16(), weight, None, None)),
        "8 bits, native": (int8, lambda x, stored: native.kernel("int8")(x, *stored, None)),
        "4 bits, native": (int4, lambda x, stored: native.kernel("int4")(x, *stored, None)),
    }
    best = {(name, rows): float("inf") for name in cases for rows in ROWS}
    for _ in range(REPEATS):  # interleaved; the least disturbed run counts
        for name, rows in best:
            (weights, product), x = cases[name], torch.randn(rows, 2048)
            start = time.perf_counter()
            for weight in weights:
                product(x, weight)
            best[name, rows] = min(best[name, rows], (time.perf_counter() - start) / LAYERS)
    print("rows".ljust(20), *(f"{rows:6}" for rows in ROWS))
    for name in cases:
        print(name.ljust(20), *(f"{best[name, rows] * 1e3:6.1f}" for rows in ROWS))


if __name__ == "__main__":
    main()
