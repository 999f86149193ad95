"""Load the command's target as its flags say: quantized, split over devices, offloaded, or sharded by torchrun."""

import atexit
import logging
import os
import tempfile
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.distributed import DistributedConfig

from spec_plugins.errors import ConfigError, require
from spec_plugins.hf import loading
from spec_plugins.hf.gguf_names import is_gguf
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.loading import load_model
from spec_plugins.quantization.model_copy import quantize

_BITS = {"int8": 8, "int4": 4}
_BITSANDBYTES: dict[str | None, dict[str, Any]] = {
    "bnb-8bit": {"load_in_8bit": True},
    "bnb-4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
}


def processes() -> int:
    """How many processes torchrun has started, or 1 without torchrun."""
    if torch.distributed.is_available() and torch.distributed.is_torchelastic_launched():
        return int(os.environ["WORLD_SIZE"])
    return 1


def is_first_process() -> bool:
    return processes() == 1 or os.environ["RANK"] == "0"


def usable_device(device: str) -> str:
    try:
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ConfigError(f"Cannot use the device {device!r}: {str(error).splitlines()[0]}") from error
    return device


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop LLM.int8's notice that it casts its input to float16, which comes in every layer of every pass."""
    return "inputs will be cast" not in record.getMessage()


@dataclass(frozen=True)
class Placement:
    dtype: str
    device: str | None
    quantize: str | None
    disk_layers: int

    def load(self, name: str, with_vision: bool = False) -> Any:
        """`with_vision` is for a family that would load as a language model alone."""
        if is_gguf(name) and processes() > 1:
            raise ConfigError("A GGUF file cannot be sharded. Run the command without torchrun.")
        return self._sharded(name, with_vision) if processes() > 1 else self.load_whole(name, with_vision)

    def load_whole(self, name: str, with_vision: bool = False) -> Any:
        """Load the model into this process alone, whatever launched it."""
        device = self._device()
        options = {}
        if is_gguf(name):
            if self.disk_layers or self.quantize in _BITSANDBYTES:
                raise ConfigError("A GGUF file takes neither --disk-layers nor bitsandbytes.")
            model = load_model(name, dtype=self.dtype, device_map=device)
            return self._quantized(model)
        if self.quantize in _BITSANDBYTES:
            require(f"--quantize {self.quantize}", "bitsandbytes", "accelerate")
            options["quantization_config"] = transformers.BitsAndBytesConfig(**_BITSANDBYTES[self.quantize])
            options["device_map"] = device
            logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_worth_logging)
        if self.disk_layers or device == "auto":
            require("--disk-layers" if self.disk_layers else "--device auto", "accelerate")
            if self.quantize in _BITS or (self.disk_layers and (self.quantize or device == "auto")):
                raise ConfigError("Give only one of --disk-layers, --device auto and --quantize.")
            folder = tempfile.TemporaryDirectory(prefix="spec-plugins-")
            atexit.register(folder.cleanup)
            options["offload_folder"] = folder.name
            options["device_map"] = self._device_map(name, device, with_vision) if self.disk_layers else device
        model = loading.load_model(name, with_vision, dtype=self.dtype, **options)
        if not options:
            model = model.to(device)
        return self._quantized(model)

    def _quantized(self, model: Any) -> Any:
        if self.quantize not in _BITS:
            return model
        bits = _BITS[self.quantize]
        if (held := getattr(model, "quantized_bits", None)) and (held < 8 or bits == 8):
            raise ConfigError(f"The model has {held}-bit weights already. Leave --quantize out.")
        return quantize(model, bits)

    def _sharded(self, name: str, with_vision: bool) -> Any:
        if self.device or self.quantize or self.disk_layers:
            raise ConfigError(
                "Under torchrun the target is sharded by tensor, with no --device, --quantize or --disk-layers."
            )
        sharding = DistributedConfig(tp_size=processes())
        model = loading.load_model(name, with_vision, dtype=self.dtype, distributed_config=sharding)
        atexit.register(torch.distributed.destroy_process_group)
        return model

    def _device(self) -> str:
        device = self.device or ("cuda" if torch.cuda.is_available() else "cpu")
        return device if device == "auto" else usable_device(device)

    def _device_map(self, name: str, device: str, with_vision: bool) -> dict[str, str]:
        """The last `disk_layers` of the decoder on disk, and all else on `device`."""
        model = loading.load_skeleton(name, with_vision)
        decoder_modules = set(ModelTraits(model).decoder_modules)
        lists = {
            path: module
            for path, module in model.named_modules()
            if isinstance(module, torch.nn.ModuleList) and module in decoder_modules
        }
        path = max(lists, key=lambda list_path: sum(map(torch.numel, lists[list_path].parameters())))
        count = len(lists[path])
        if self.disk_layers > count:
            raise ConfigError(f"--disk-layers is {self.disk_layers}, and {name} has {count} layers.")
        tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
        outside_layers = (key.rpartition(".")[0] or key for key, _ in tensors if not key.startswith(f"{path}."))
        layers = {f"{path}.{i}": "disk" if i >= count - self.disk_layers else device for i in range(count)}
        return dict.fromkeys(outside_layers, device) | layers
