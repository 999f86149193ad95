"""Time a model's linear layers on a CPU, by row count."""

import math
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, chain, cycle, islice, product, repeat
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from spec_plugins.config import Kernels
from spec_plugins.hf import compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import native, routing
from spec_plugins.kernels.operands import Operand
from spec_plugins.kernels.program import Count, Program
from spec_plugins.kernels.quantized import NativeLinear
from spec_plugins.kernels.quantized_experts import QuantizedExperts
from spec_plugins.models.weights import linear
from spec_plugins.quantization.stepwise import as_steps
from spec_plugins.runner import cost_files
from spec_plugins.runner.expert_costs import Mixture
from spec_plugins.utils.generators import OwnGenerators

ROWS = (1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 32, 64)
MIN_BYTES = 1 << 26  # smaller weights stay in the CPU's caches, and their step's time goes elsewhere

_JUDGED_BYTES = MIN_BYTES  # of a model whose stored costs are judged again when they are read
_SAMPLES = 5
_MAX_ATTEMPTS = 15
_NATIVE_SAMPLE_WEIGHTS = 1 << 23
_LONG_SAMPLE = 0.1  # seconds; one of these is enough
_MAX_LOST_SECONDS = 2.0  # that other work may take from a measurement before it is given up
# No idle machine is so slow for one row, unless more rows take longer.
_SLOW_LAYER = 5e-4  # seconds
_SLOW_BYTES_A_SECOND = 2e9


def linear_seconds(
    traits: ModelTraits, kernels: Kernels, weight_bytes: int, is_native: bool = False
) -> list[float] | None:
    """Return the time that a pass spends in linear layers for each count in `ROWS`, or None if it is not timed."""
    model = traits.model
    if reason := _untimed_reason(traits, weight_bytes):
        return cost_files.untimed(model, reason)
    if not (groups := linear_layers(traits, with_experts=is_native)):
        return cost_files.untimed(model, "it has no linear layers")
    subject = {
        "machine": [cpu_name(), torch.get_num_threads(), torch.__version__, native.toolchain()],
        "model": [str(model.dtype), kernels, is_native, {kind: len(layers) for kind, layers in groups.items()}],
    }
    kinds = list(groups.values())

    def is_stale(stored: list[float]) -> bool:
        """A stored file may hold a busy machine's costs."""
        return weight_bytes >= _JUDGED_BYTES and not _is_plausible(stored, kinds, weight_bytes)

    measure = partial(_plausible_seconds, traits, kernels, kinds, weight_bytes, is_native)
    return cost_files.stored_seconds(model, subject, ROWS, measure, is_stale)


def linear_layers(traits: ModelTraits, with_experts: bool = False) -> dict[str, list[nn.Module]]:
    """Return the decoder's, by a name for their class and shape."""
    groups: dict[str, list[nn.Module]] = {}
    for layer in _layers(traits.model, set(traits.step_modules)):
        if not _is_experts(layer):
            groups.setdefault(_kind(layer), []).append(layer)
        elif with_experts:
            shapes = [(*tensor.shape, tensor.dtype) for tensor in chain(layer.parameters(), layer.buffers())]
            groups.setdefault(f"{Mixture.of(traits.config)} {shapes}", []).append(layer)
    return groups


def _untimed_reason(traits: ModelTraits, weight_bytes: int) -> str | None:
    if not traits.is_whole_on_cpu:
        return "it does not lie whole in this CPU's memory"
    if torch.is_autocast_enabled("cpu"):
        return "it runs under autocast"
    return too_small(weight_bytes)


def too_small(weight_bytes: int) -> str | None:
    return f"it has less than {MIN_BYTES >> 20} MB of weights" if weight_bytes < MIN_BYTES else None


def _plausible_seconds(
    traits: ModelTraits, kernels: Kernels, groups: list[list[Any]], weight_bytes: int, is_native: bool
) -> list[float] | None:
    seconds = _measure(traits, kernels, groups, is_native)
    return seconds if seconds and _is_plausible(seconds, groups, weight_bytes) else None


def _is_plausible(seconds: list[float], groups: list[list[Any]], weight_bytes: int) -> bool:
    """Where threads wait for a core, each layer takes a time slice, whatever its rows: the curve is high and flat.

    So is that of a layer that widens its whole weight for every product, which cannot be judged.
    """
    layers = [getattr(layer, "base_layer", layer) for group in groups for layer in group]
    is_high = seconds[0] > len(layers) * _SLOW_LAYER + weight_bytes / _SLOW_BYTES_A_SECOND
    is_judged = all(
        type(layer) in (nn.Linear, Conv1D) or isinstance(layer, NativeLinear) or _is_experts(layer) for layer in layers
    )
    return not (is_judged and is_high and seconds[-1] < 2.5 * seconds[0])


@torch.no_grad()
def _measure(traits: ModelTraits, kernels: Kernels, groups: list[list[Any]], is_native: bool) -> list[float] | None:
    """Each sample takes the next layer of its kind, whose weights are not in the caches. No hook runs.

    A sample in which this thread was off its core is taken again. Returns None if too many were.
    """
    model = traits.model
    routed = routing.routed(traits, kernels)
    llm_int8 = traits.has_llm_int8
    mixture = Mixture.of(traits.config)

    def sample(layers: Iterator[Any], rows: int) -> tuple[float, float]:
        """Return the seconds that the next layer took, and how long the thread was off its core."""
        layer = next(layers)
        count = 1
        if mixture and _is_experts(layer):
            run = mixture.products(layer, rows)
        elif is_native:  # starting a program takes as long as a small layer does
            count = min(32, math.ceil(_NATIVE_SAMPLE_WEIGHTS / math.prod(_shape(layer))))
            run = _native_products([layer, *islice(layers, count - 1)], rows)
        else:
            dtype = layer.weight.dtype if type(layer) is nn.Linear else model.dtype  # T5 keeps some layers in float32
            x = torch.arange(rows * _shape(layer)[1], device="cpu").sin().view(1, rows, -1).to(dtype)
            run = partial(layer.forward, x)
        with OwnGenerators() if model.training else nullcontext(), routed(), as_steps(rows, llm_int8):  # for dropout
            start = time.perf_counter()
            running = time.thread_time()
            run()
            seconds = time.perf_counter() - start
        # Windows counts a thread's time in steps of 16 ms, and on macOS a product may run while this thread sleeps.
        return seconds / count, seconds - (time.thread_time() - running) if sys.platform == "linux" else 0.0

    def runs(layer: Any) -> bool:
        """The first use compiles the kernel, or repacks the weight. peft's embedding only looks like a linear layer."""
        try:
            sample(repeat(layer), 1)
        except (IndexError, RuntimeError, TypeError, ValueError):
            return False
        return True

    groups = [working for layers in groups if (working := list(filter(runs, layers)))]
    samples: list[dict[int, list[float]]] = [{rows: [] for rows in ROWS} for _ in groups]
    turns = list(map(cycle, groups))
    lost = 0.0
    for _, rows, (turn, found) in product(range(_MAX_ATTEMPTS), ROWS, zip(turns, samples, strict=True)):
        if len(found[rows]) < _SAMPLES and sum(found[rows]) < _LONG_SAMPLE:
            seconds, waited = sample(turn, rows)
            if waited < max(1e-3, seconds / 4):
                found[rows].append(seconds)
            elif (lost := lost + waited) > _MAX_LOST_SECONDS:
                return None
    if not all(durations for found in samples for durations in found.values()):
        return None
    pairs = list(zip(groups, samples, strict=True))
    totals = [sum(len(layers) * statistics.median_low(found[rows]) for layers, found in pairs) for rows in ROWS]
    return list(accumulate(reversed(totals), min))[::-1]  # noise only adds time, and more rows never take less


def _native_products(layers: list[Any], rows: int) -> Callable[[], None]:
    """Return the products of `layers`, which have one shape, as the native runner makes them: in one program."""
    weights = [linear(layer).weight for layer in layers]
    count = Count(rows)
    x = torch.arange(rows * weights[0].K, dtype=torch.float32, device="cpu").sin().view(rows, -1)
    inputs, packed, y = map(Operand, (x, x.clone(), x.new_zeros((rows, weights[0].N))))
    return Program(call for weight in weights for call in weight.calls(inputs, packed, y, count)).run


def _layers(module: nn.Module, stepped: set[nn.Module]) -> Iterator[nn.Module]:
    """A peft wrapper counts as one layer with all that it holds."""
    for child in module.children():
        is_linear = isinstance(child, Conv1D) or {"in_features", "out_features"} <= vars(child).keys()
        if child in stepped and (is_linear or _is_experts(child)):
            yield child
        else:
            yield from _layers(child, stepped)


def _is_experts(module: nn.Module) -> bool:
    return isinstance(module, QuantizedExperts) or compat.is_fused_experts(module)


def _shape(layer: Any) -> tuple[int, int]:
    return (layer.nf, layer.nx) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)


def _kind(layer: Any) -> str:
    inner = getattr(layer, "base_layer", layer)
    return f"{type(layer).__module__} {type(inner).__name__} {getattr(inner, 'format', '')} {_shape(layer)}"


def cpu_name() -> str:
    cpu = native.cpu()
    return f"{platform.machine()} {cpu.name if cpu else torch.backends.cpu.get_cpu_capability()}"


def device_name(device: torch.device) -> str:
    name = getattr(torch.get_device_module(device), "get_device_name", None)
    return device.type if name is None else name(device)
