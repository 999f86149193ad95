"""Keep a large model's quantized layers on disk, since mapping them is faster than quantizing them again.

A file is named after all that decides its contents, so reading it gives the bits that rounding would. It is a cache:
a missing or damaged file is made again, and a failure to write one is ignored. The file holds the user's
weights, so it is written only when asked for, and only its owner can read it.
"""

import hashlib
import os
import shutil
import warnings
import zlib
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from spec_plugins.hf import compat
from spec_plugins.hf.fingerprints import checksum
from spec_plugins.kernels import native
from spec_plugins.utils import files

MIN_BYTES = 1 << 30  # of float weights; a smaller model is quantized in under a second

_KEPT_VARIABLE = "SPEC_PLUGINS_DISK_COPIES"
_KEPT = 2  # files, for a caller who asks and sets no number
_SPARE_DISK = 4  # a file is written only if this many times its size is free

Rounded = Mapping[str, Tensor]  # one layer's buffers, by name


class DiskCopy:
    def __init__(self, model: Any, num_files: int, settings: object) -> None:
        self._num_files = num_files
        config = {key: value for key, value in model.config.to_dict().items() if key != "_name_or_path"}
        makers = (
            files.source_digest("kernels", "quantization"),
            torch.__version__,
            native.cpu(),
            type(model),
            compat.attention_backend(model),
        )
        subject = makers, settings, sorted(config.items()), checksum(chain(model.parameters(), model.buffers()))
        digest = hashlib.sha256(repr(subject).encode()).hexdigest()[:16]
        self._path = files.cache_folder() / f"copy-{digest}.safetensors"
        self._names = {module: name for name, module in model.named_modules()}

    @classmethod
    def of(cls, model: Any, num_files: int, *settings: object) -> "DiskCopy | None":
        """Return None for a model that is small, or is more than plain float weights on the CPU."""
        weights = list(model.parameters())
        is_plain = all(
            type(weight) is nn.Parameter and weight.is_cpu and weight.is_floating_point() for weight in weights
        )
        is_plain &= not any(
            hasattr(module, "base_layer") or hasattr(module, "quantized_bits") for module in model.modules()
        )
        is_large = is_plain and sum(weight.nbytes for weight in weights) >= MIN_BYTES
        return cls(model, num_files, settings) if is_large else None

    def read(self) -> dict[nn.Module, Rounded]:
        """Return the saved buffers by the model's module. The result is empty if the file is missing or damaged."""
        try:
            with safe_open(self._path, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in sorted(file.keys())}
                if file.metadata() != {"checksum": _crc(tensors)}:
                    return {}
        except (OSError, SafetensorError):
            return {}
        with suppress(OSError):
            os.utime(self._path)
        known = set(self._names.values())
        layers: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            name = key.rpartition(".")[0]
            while name not in known:  # quantized experts hold layers where the model has a parameter
                name = name.rpartition(".")[0]
            layers.setdefault(name, {})[key.removeprefix(f"{name}.")] = tensor
        return {module: layers[name] for module, name in self._names.items() if name in layers}

    def write(self, layers: Mapping[nn.Module, nn.Module]) -> None:
        """Save `layers`, unless another process is saving a copy. Delete the files that were used longest ago."""
        tensors = {
            f"{self._names[module]}.{name}": buffer
            for module, layer in layers.items()
            for name, buffer in layer.named_buffers()
            if name != "bias"
        }
        folder = self._path.parent
        size = sum(tensor.nbytes for tensor in tensors.values())
        with suppress(OSError, SafetensorError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if shutil.disk_usage(folder).free < _SPARE_DISK * size:
                return
            with FileLock(folder / "copy.lock", timeout=0):
                for leftover in files.leftovers(folder, "copy*"):
                    leftover.unlink()
                # Other processes read with no lock.
                files.replace(self._path, lambda scratch: save_file(tensors, scratch, {"checksum": _crc(tensors)}))
                saved = sorted(folder.glob("copy-*.safetensors"), key=lambda path: path.stat().st_mtime, reverse=True)
                for outdated in [path for path in saved if path != self._path][self._num_files - 1 :]:
                    outdated.unlink()


def _crc(tensors: Mapping[str, Tensor]) -> str:
    """Return a checksum of all that a file holds: each tensor's name, shape, dtype and bytes."""
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(repr((name, tensor.shape, tensor.dtype)).encode(), crc)
        crc = zlib.crc32(tensor.contiguous().view(-1).view(torch.uint8).numpy().data, crc)
    return str(crc)


def files_to_keep(is_asked_for: bool | None) -> int:
    """Return how many copies to keep on disk. With None, the environment variable decides."""
    if is_asked_for is False:
        return 0
    value = os.environ.get(_KEPT_VARIABLE) or str(_KEPT if is_asked_for else 0)
    if not value.isdecimal():
        warnings.warn(f"Keeping no copy on disk: {_KEPT_VARIABLE} is {value!r}, and no whole number.", stacklevel=1)
        return 0
    return int(value)
