"""Load a model from a hub id or a folder, with an error that says what to do when there is none."""

import json
import os
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import find_adapter_config_file

from spec_plugins.errors import ConfigError, require

# The options of `from_pretrained` that say where a repository's files are, and so apply to its config too.
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def load_model(source: str | os.PathLike[str], with_vision: bool = False, **options: Any) -> Any:
    """`from_pretrained` for any generating model, or a peft adapter. It never runs a repository's own code.

    Unless it is asked for `with_vision`, a family that can do without its vision tower loads as a language model.
    """
    hub = {key: options[key] for key in _HUB_OPTIONS if options.get(key) is not None}
    with _explained(source) as name:
        try:
            kind = _auto_class(_config(name, hub, options), with_vision)
        except (OSError, ValueError):
            adapter = find_adapter_config_file(name, **hub)
            if adapter is None:
                raise
            require(f"The adapter {name!r}", "peft")
            # These locate the adapter. Its base model is another repository, which its own config names.
            options = {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
            options["adapter_kwargs"] = hub | (options.get("adapter_kwargs") or {})
            base_hub = {key: hub[key] for key in hub.keys() & options.keys()}
            kind = _auto_class(_config(_base_of(adapter), base_hub, options))
        return kind.from_pretrained(name, trust_remote_code=False, **options)


def load_tokenizer(source: str, **hub: Any) -> Any:
    """An adapter seldom has a tokenizer, and then gets its base model's."""
    name = os.path.expanduser(source)
    try:
        if not get_tokenizer_config(name, **hub) and (adapter := find_adapter_config_file(name, **hub)):
            name = _base_of(adapter)
            hub.pop("revision", None)
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **hub)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot load the tokenizer of {source!r}: {error}") from error


def load_image_processor(source: str) -> Any:
    """Return the processor of a model that takes images, or None for any other."""
    name = os.path.expanduser(source)
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):  # `load_model` says what is wrong, if anything is
        return None
    if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return None
    try:
        processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
    except (ImportError, OSError, TypeError, ValueError) as error:
        raise ConfigError(f"Cannot load the processor of {source!r}: {textwrap.shorten(str(error), 200)}") from error
    return processor if hasattr(processor, "image_processor") else None


def load_skeleton(source: str, with_vision: bool = False) -> Any:
    """The model's modules, with no weights."""
    with _explained(source) as name, torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        return _auto_class(config, with_vision).from_config(config)


def _base_of(adapter_config: str) -> str:
    return json.loads(Path(adapter_config).read_bytes()).get("base_model_name_or_path") or ""


def _config(name: str, hub: dict[str, Any], options: dict[str, Any]) -> Any:
    """Return the config that `from_pretrained(name, **options)` will use."""
    if isinstance(options.get("config"), transformers.PreTrainedConfig):
        return options["config"]
    gguf = {"gguf_file": options["gguf_file"]} if options.get("gguf_file") else {}
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **hub, **gguf)


@contextmanager
def _explained(source: str | os.PathLike[str]) -> Iterator[str]:
    name = os.path.expanduser(source)
    choices = "Give a hub id such as 'HuggingFaceTB/SmolLM2-135M-Instruct', a save_pretrained folder, or a GGUF file."
    if name.endswith(".toml"):
        raise ConfigError(f"{name!r} is not a model. Read a config file with spec_plugins.load_config, or --config.")
    is_local = not isinstance(source, str) or name.startswith(".") or Path(name).is_absolute()
    if is_local and not Path(name).is_dir():
        raise ConfigError(f"Cannot find the model {name!r}: there is no such folder. {choices}")
    try:
        yield name
    except ConfigError:
        raise
    except (ImportError, OSError, RuntimeError, SafetensorError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"Cannot load the model {name!r}. {choices} The cause: {cause}") from error


def _auto_class(config: Any, with_vision: bool = False) -> Any:
    if not config.is_encoder_decoder:
        needs_images = type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and hasattr(config, "vision_config")
        takes_images = with_vision or needs_images
        return transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM
    reads_text = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    return transformers.AutoModelForSeq2SeqLM if reads_text else transformers.AutoModelForSpeechSeq2Seq
