"""Time a model's linear layers by row count, once for each machine and shape of model, and keep the result on disk.

Every later call and process reads the same numbers, so they plan alike. Where they cannot be kept, none are taken.
"""

import hashlib
import json
import os
import platform
import statistics
import time
from collections.abc import Iterator
from itertools import accumulate, cycle
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import nn
from transformers.pytorch_utils import Conv1D

from spec_plugins import compat, traits
from spec_plugins.config import Kernels
from spec_plugins.kernels import native, routing
from spec_plugins.kernels.outliers import has_llm_int8
from spec_plugins.kernels.stepwise import as_steps

FORMAT = 1
ROWS = (1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 32, 64)
MIN_BYTES = 1 << 26  # smaller weights stay in the CPU's caches, and their step's time goes elsewhere

_SAMPLES = 5
_LONG_SAMPLE = 0.1  # seconds; one of these is enough


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "spec-plugins")


def linear_seconds(model: Any, kernels: Kernels, weight_bytes: int) -> list[float] | None:
    """For each count in `ROWS`, the time that a pass spends in linear layers. None for a model that is not timed."""
    if weight_bytes < MIN_BYTES or model.training or traits.is_offloaded(model) or compat.is_sharded(model):
        return None
    if traits.devices(model) != [torch.device("cpu")] or torch.is_autocast_enabled("cpu"):
        return None
    groups: dict[str, list[nn.Module]] = {}
    for layer in _layers(model, set(traits.stepped_modules(model))):
        groups.setdefault(_kind(layer), []).append(layer)
    subject = {
        "format": FORMAT,
        "machine": [cpu_name(), torch.get_num_threads(), torch.__version__, native.cpu() is not None],
        "model": [str(model.dtype), kernels, {kind: len(layers) for kind, layers in groups.items()}],
    }
    path = folder() / f"costs-{hashlib.sha256(json.dumps(subject).encode()).hexdigest()[:16]}.json"
    try:
        if groups and _read(path) is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if _read(path) is None:
                    seconds = _measure(model, kernels, list(groups.values()))
                    path.write_text(json.dumps(subject | {"rows": ROWS, "seconds": seconds}), encoding="utf-8")
    except OSError:
        return None
    return _read(path)


def _read(path: Path) -> list[float] | None:
    try:
        seconds = [float(each) for each in json.loads(path.read_bytes())["seconds"]]
    except (KeyError, OSError, RecursionError, TypeError, ValueError):
        return None
    return seconds if len(seconds) == len(ROWS) and all(each > 0 for each in seconds) else None


@torch.no_grad()
def _measure(model: Any, kernels: Kernels, groups: list[list[Any]]) -> list[float]:
    """Each sample takes the next layer of its kind, whose weights are not in the caches. No hook runs."""
    routed, llm_int8 = routing.routed(model, kernels), has_llm_int8(model)

    def sample(layer: Any, rows: int) -> float:
        dtype = layer.weight.dtype if type(layer) is nn.Linear else model.dtype  # T5 keeps some layers in float32
        x = torch.arange(rows * _shape(layer)[1], device="cpu").sin().view(1, rows, -1).to(dtype)
        with routed(), as_steps(rows, llm_int8):
            start = time.perf_counter()
            layer.forward(x)
            return time.perf_counter() - start

    def runs(layer: Any) -> bool:
        """The first use compiles the kernel, or repacks the weight. peft's embedding only looks like a linear layer."""
        try:
            sample(layer, 1)
        except (IndexError, RuntimeError, TypeError, ValueError):
            return False
        return True

    groups = [working for layers in groups if (working := list(filter(runs, layers)))]
    samples: list[dict[int, list[float]]] = [{rows: [] for rows in ROWS} for _ in groups]
    turns = list(map(cycle, groups))
    for _ in range(_SAMPLES):
        for rows in ROWS:
            for turn, found in zip(turns, samples, strict=True):
                if sum(found[rows]) < _LONG_SAMPLE:
                    found[rows].append(sample(next(turn), rows))
    pairs = list(zip(groups, samples, strict=True))
    totals = [sum(len(layers) * statistics.median_low(found[rows]) for layers, found in pairs) for rows in ROWS]
    return list(accumulate(reversed(totals), min))[::-1]  # noise only adds time, and more rows never take less


def _layers(module: nn.Module, stepped: set[nn.Module]) -> Iterator[nn.Module]:
    """A peft wrapper counts as one layer with all that it holds."""
    for child in module.children():
        if child in stepped and (isinstance(child, Conv1D) or {"in_features", "out_features"} <= vars(child).keys()):
            yield child
        else:
            yield from _layers(child, stepped)


def _shape(layer: Any) -> tuple[int, int]:
    return (layer.nf, layer.nx) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)


def _kind(layer: Any) -> str:
    inner = getattr(layer, "base_layer", layer)
    return f"{type(layer).__module__} {type(inner).__name__} {getattr(inner, 'bits', '')} {_shape(layer)}"


def cpu_name() -> str:
    cpu = native.cpu()
    return f"{platform.machine()} {cpu.name if cpu else torch.backends.cpu.get_cpu_capability()}"
