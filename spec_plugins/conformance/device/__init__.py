"""Check one device, with random models and no network: exactness on each path, then the cost of a round."""

import platform
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from spec_plugins.conformance import verdict
from spec_plugins.conformance.device import exactness, speed
from spec_plugins.runner import calibration
from spec_plugins.runner.static import graphs


def setting(device: torch.device) -> Iterator[tuple[str, str]]:
    """Yield what a bug report has to say of the machine."""
    yield "device", f"{device}: {calibration.device_name(device)}"
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        cudnn = torch.backends.cudnn.version()
        runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}, cuDNN {cudnn}"
        capability = f"{properties.major}.{properties.minor}"
        yield "", f"{properties.total_memory / 2**30:.0f} GB, capability {capability}, {runtime}"
    yield "host", f"{platform.system()}, {calibration.cpu_name()}, Python {platform.python_version()}"
    yield "versions", ", ".join(f"{name} {version(name)}" for name in ("spec-plugins", "torch", "transformers"))


def run(device: torch.device) -> Iterator[tuple[str, str, str]]:
    """Yield each check's name, its verdict (passed, skipped or FAILED), and the reason or the figures."""
    paths = _paths(device)
    with tempfile.TemporaryDirectory(prefix="spec-plugins-") as folder:
        for path, engine in paths.items():
            bench = exactness.Bench(device, path, engine, Path(folder, "tiny"))
            for name, check in exactness.CHECKS.items():
                yield f"{path}, {name}", *verdict(partial(check, bench))
        timer = speed.Timer(device, Path(folder, "large"))
        yield "timed models", *verdict(timer.describe)
        for path, engine in paths.items():
            for name in speed.DRAFTERS:
                yield f"{path}, round with {name}", *verdict(partial(timer.round, name, engine))


def _paths(device: torch.device) -> dict[str, dict[str, Any]]:
    """Return the `engine` setting of each path to check. Draft lengths are fixed here, so nothing is calibrated."""
    paths: dict[str, dict[str, Any]] = {"eager": {"static": False, "fused": False}, "static": {"static": True}}
    if device.type == "cpu":
        paths["default"] = {}
    elif graphs.Recorder.runs_on(device):
        paths["graph"] = {"graphs": True}
    return {path: engine | {"calibrate": False} for path, engine in paths.items()}
