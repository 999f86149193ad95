"""Read a checkpoint's config and tensors, and tell a head from a language model. No code from a checkpoint is run."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.utils import cached_file

from spec_plugins import ConfigError, UnsupportedError

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SPECULATORS = {"eagle3": "eagle3", "dflash": "dflash", "dflash2": "dflash", "dspark": "dspark"}


def head_kind(config: Mapping[str, Any]) -> str | None:
    """Return the name of the drafter that loads a head with this config, or None for a language model."""
    if algorithm := config.get("speculators_model_type"):
        if algorithm not in _SPECULATORS:
            raise UnsupportedError(f"No drafter loads a head of speculators' type {algorithm!r}.")
        return _SPECULATORS[algorithm]
    names = " ".join(config.get("architectures") or ()).lower()
    if config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant"):
        return "gemma4"
    for kind in ("dspark", "dflash", "eagle3"):
        if kind in names:
            return kind
    if "dflash_config" in config:
        return "dflash"
    return "eagle3" if "draft_vocab_size" in config else None


class Checkpoint:
    def __init__(self, source: Any) -> None:
        """`source` is a hub id, a folder, or a loaded module with a `config`."""
        self._module: Any = source if isinstance(source, nn.Module) else None
        self.name = os.path.expanduser(source) if self._module is None else type(source).__name__

    @classmethod
    def of_target(cls, target: Any) -> "Checkpoint":
        """Return the files that `target` was loaded from. Nothing is downloaded, since they may be hundreds of GB."""
        name = target.name_or_path
        if name and Path(name).is_dir():
            return cls(name)
        with suppress(OSError, ValueError):
            if name and (path := cached_file(name, "config.json", local_files_only=True)):
                return cls(Path(path).parent)
        raise UnsupportedError(f"The target's checkpoint {name!r} is neither a folder nor in the hub's default cache.")

    @cached_property
    def config(self) -> dict[str, Any]:
        with self.explained():
            if self._module is not None:
                return self._module.config.to_dict()
            return dict(self._json(self._file("config.json")))

    def tensors(self, wanted: Callable[[str], object] = bool) -> dict[str, Tensor]:
        """Return the tensors whose names are `wanted`."""
        if self._module is not None:
            return {name: tensor for name, tensor in self._module.state_dict().items() if wanted(name)}
        tensors: dict[str, Tensor] = {}
        with self.explained():
            for path in self._weight_files(wanted):
                if path.endswith(".safetensors"):
                    with safe_open(path, "pt") as file:
                        tensors |= {name: file.get_tensor(name) for name in filter(wanted, file.keys())}
                else:
                    saved = torch.load(path, "cpu", weights_only=True, mmap=True)
                    tensors |= {name: saved[name] for name in filter(wanted, saved)}
        return tensors

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn what goes wrong with a checkpoint's files or settings into an error that names it."""
        try:
            yield
        except (ConfigError, UnsupportedError):
            raise
        except KeyError as error:
            raise ConfigError(f"Cannot load {self.name!r}: it lacks the setting {error}.") from error
        except (OSError, RuntimeError, SafetensorError, TypeError, UnpicklingError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ConfigError(f"Cannot load {self.name!r}: {cause}") from error

    def _weight_files(self, wanted: Callable[[str], object]) -> list[str]:
        for name in _WEIGHT_FILES:
            if path := self._optional_file(name):
                return [path]
            if index := self._optional_file(f"{name}.index.json"):
                shards = {shard for key, shard in self._json(index)["weight_map"].items() if wanted(key)}
                return list(map(self._file, sorted(shards)))
        raise OSError(f"it has neither {' nor '.join(_WEIGHT_FILES)}.")

    def _file(self, name: str) -> str:
        if (path := self._optional_file(name)) is None:
            raise OSError(f"it has no {name}.")
        return path

    def _optional_file(self, name: str) -> str | None:
        if not Path(self.name).is_dir() and (self.name.startswith(".") or Path(self.name).is_absolute()):
            raise OSError("there is no such folder.")
        return cached_file(self.name, name, _raise_exceptions_for_missing_entries=False)

    @staticmethod
    def _json(path: str) -> Any:
        return json.loads(Path(path).read_bytes())


def target_matrix(target: Any, output: bool) -> Tensor:
    """Return the target's embeddings [vocab, width], or the weight of its `output` layer.

    A sharded or offloaded matrix is read from the target's checkpoint, since only one process runs the drafters.
    """
    own = target.get_output_embeddings() if output else target.get_input_embeddings()
    if hasattr(own, "dequantized"):
        return own.dequantized()
    embeddings = target.get_input_embeddings().weight
    weight = own.weight
    if type(weight) in (Tensor, nn.Parameter) and not weight.is_meta and weight.is_floating_point():
        return weight.detach()
    is_tied = weight is embeddings or target.config.get_text_config(decoder=True).tie_word_embeddings
    module = target.get_output_embeddings() if output and not is_tied else target.get_input_embeddings()
    return target_weight(target, module)


def target_weight(target: Any, module: Any) -> Tensor:
    """Return the weight of one of the target's modules from its checkpoint, whose names may have another prefix."""
    path = next(path for path, submodule in target.named_modules() if submodule is module)
    suffix = re.sub(r"^.*?((layers\.\d+\..*)|[^.]*)$", r"\1.weight", path, count=1)
    tensors = Checkpoint.of_target(target).tensors(lambda name: name.endswith(suffix))
    fitting = [
        name for name, tensor in tensors.items() if tensor.shape == module.weight.shape and tensor.is_floating_point()
    ]
    if not fitting:
        raise UnsupportedError(
            f"The head needs the target's {suffix}, which is whole neither here nor in a checkpoint."
        )
    return tensors[min(fitting, key=len)]


def takes_4d_masks(model: Any) -> bool:
    return model.config.get_text_config()._attn_implementation in ("sdpa", "eager")  # noqa: SLF001
