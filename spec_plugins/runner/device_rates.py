"""Measure an accelerator's bandwidth, its arithmetic, and what it takes to launch an operator on it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spec_plugins.errors import describe
from spec_plugins.hf import compat
from spec_plugins.runner import calibration, cost_files
from spec_plugins.runner.static import graphs

_ROWS = ("a byte", "a flop", "an operator", "an operator in a graph")
_READ_BYTES = 1 << 28  # several times a GPU's cache
_PRODUCT_SIZES = (512, 1024, 2048, 4096)
_LONG_ENOUGH = 2e-3  # seconds, beside which a launch and a sync do not count
_OPERATORS = 200
_AGREEING, _MAX_SAMPLES, _AGREEMENT = 3, 15, 1.25  # so many samples must lie within this factor of the quickest
_LONG_SAMPLE = 0.25  # seconds; one of these is enough


@dataclass(frozen=True)
class Rates:
    bytes_a_second: float
    flops: float
    operator_seconds: float  # for a small one, from Python
    graphed_operator_seconds: float  # the same, where there are no graphs

    @classmethod
    def from_seconds(cls, seconds: Sequence[float]) -> "Rates":
        return cls(1 / seconds[0], 1 / seconds[1], seconds[2], seconds[3])

    def __str__(self) -> str:
        operator = f"{self.operator_seconds * 1e6:.1f} microseconds an operator"
        return f"{self.bytes_a_second / 1e9:,.0f} GB/s, {self.flops / 1e12:.3g} TFLOP/s, {operator}"


TYPICAL = Rates(2e12, 1e14, 6e-6, 2e-6)  # an estimate, for where nothing may be measured


def measured(device: torch.device, with_graphs: bool) -> Rates:
    with_graphs = with_graphs and graphs.Recorder.runs_on(device)
    subject = {"machine": machine(device), "graphs": with_graphs}
    seconds = cost_files.stored_seconds(device, subject, _ROWS, partial(_measure, device, with_graphs))
    return TYPICAL if seconds is None else Rates.from_seconds(seconds)


def machine(device: torch.device) -> list[str]:
    """Return what timings on `device` depend on. The CPU is part of that, since it launches the operators."""
    return [device_name(device), calibration.cpu_name(), str(torch.__version__), compat.VERSION]


def device_name(device: torch.device) -> str:
    name = getattr(torch.get_device_module(device), "get_device_name", None)
    return device.type if name is None else name(device)


def steady_seconds(run: Callable[[], Tensor]) -> float | None:
    """Return the least time until the result of `run` can be read, or None if too few samples come near it."""
    samples: list[float] = []
    for index in range(1 + _MAX_SAMPLES):
        start = time.perf_counter()
        run().flatten()[:1].cpu()
        if index:  # the first may plan, compile or capture
            samples = sorted([*samples, time.perf_counter() - start])
            agree = len(samples) >= _AGREEING and samples[_AGREEING - 1] <= _AGREEMENT * samples[0]
            if agree or samples[0] > _LONG_SAMPLE:
                return samples[0]
    return None


@torch.no_grad()
def _measure(device: torch.device, with_graphs: bool) -> list[float] | None:
    try:
        with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
            one = torch.ones(1, device=device)
            launch = partial(_small_operators, one)
            replay = graphs.Recorder(device).capture(launch) if with_graphs else launch
            operators = [steady_seconds(lambda run=run: run()[0]) for run in (launch, replay)]  # type: ignore[misc]
            timings: list[tuple[Any, int]] = [_reading(device), _product(device), *((x, _OPERATORS) for x in operators)]
    except RuntimeError as error:  # such as a lack of memory
        raise cost_files.Untimed(describe(error)) from None
    return [seconds / count for seconds, count in timings] if all(seconds for seconds, _ in timings) else None


def _small_operators(x: Tensor) -> tuple[Tensor]:
    for _ in range(_OPERATORS):
        x = x * x
    return (x,)


def _reading(device: torch.device) -> tuple[float | None, int]:
    """Return seconds, and the bytes that were read in them. A quick device reads the buffer several times."""
    buffer = torch.ones(_READ_BYTES // 4, dtype=torch.float32, device=device)
    once = steady_seconds(buffer.sum)
    if once is None or once > _LONG_ENOUGH:
        return once, _READ_BYTES
    return steady_seconds(lambda: [buffer.sum() for _ in range(16)][-1]), 16 * _READ_BYTES


def _product(device: torch.device) -> tuple[float | None, int]:
    """Return seconds, and the flops of a 16-bit matrix product that took them. The values vary, as real ones do."""
    for size in _PRODUCT_SIZES:
        matrix = torch.arange(size * size, dtype=torch.float32, device=device).sin().view(size, size).half()
        seconds = steady_seconds(partial(torch.mm, matrix, matrix))
        if seconds is not None and seconds > _LONG_ENOUGH:
            break
    return seconds, 2 * size**3
