"""Milliseconds for one 8192 x 2048 linear layer that is read from memory, by kernel and row count."""

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from spec_plugins.kernels import formats
from spec_plugins.kernels.native import cpu
from spec_plugins.kernels.products import Weight

ROWS = (1, 4, 8, 16, 32, 128)
LAYERS, REPEATS = 20, 5  # enough layers to overflow the CPU's caches


def main() -> None:
    single = [torch.randn(8192, 2048) for _ in range(LAYERS)]
    half = [weight.bfloat16() for weight in single]

    def native(fmt: formats.Format, *tensors: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        return partial(Weight.of(fmt, *tensors).linear, bias=None)

    cases: dict[str, list[Callable[[torch.Tensor], torch.Tensor]]] = {
        "float32, F.linear": [partial(F.linear, weight=weight) for weight in single],
        "float32": [native("float32", weight) for weight in single],
        "bfloat16, F.linear": [lambda x, weight=weight: F.linear(x.bfloat16(), weight) for weight in half],
        "bfloat16": [native("bfloat16", weight) for weight in half],
    }
    if (machine := cpu()) and machine.multiplies_bfloat16:
        weights = [Weight.of("bfloat16", weight) for weight in half]
        for weight in weights:
            weight.keep_float32_inputs()
        cases["bfloat16, float inputs"] = [partial(weight.linear, bias=None) for weight in weights]
    for fmt in ("int8", "int4"):
        stored = [formats.quantize(weight, fmt) for weight in single]
        cases[f"{fmt}, float inputs"] = [native(fmt, *each) for each in stored]
        cases[f"{fmt}, integer inputs"] = [native(fmt, *each, torch.ones(2048)) for each in stored]
    best = {(name, rows): float("inf") for name in cases for rows in ROWS}
    for _ in range(REPEATS):  # interleaved; the least disturbed run counts
        for name, rows in best:
            x, start = torch.randn(rows, 2048), time.perf_counter()
            for layer in cases[name]:
                layer(x)
            best[name, rows] = min(best[name, rows], (time.perf_counter() - start) / LAYERS)
    print("rows".ljust(20), *(f"{rows:6}" for rows in ROWS))
    for name in cases:
        print(name.ljust(20), *(f"{best[name, rows] * 1e3:6.1f}" for rows in ROWS))


if __name__ == "__main__":
    main()
