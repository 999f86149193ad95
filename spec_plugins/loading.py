"""Load a model or its tokenizer, from a checkpoint of transformers or from a GGUF file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from spec_plugins.errors import ConfigError, describe
from spec_plugins.hf import loading
from spec_plugins.hf.gguf_names import is_gguf, locate

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
_MODEL_OPTIONS = ("attn_implementation", "experts_implementation")


def load_model(source: str | os.PathLike[str], **options: Any) -> Any:
    """Load any generating model, a peft adapter or a GGUF file. It never runs a repository's own code.

    `options` are those of `from_pretrained`. `source` is a hub id, a folder, a GGUF file, or `owner/repository:QUANT`.
    """
    if options.pop("trust_remote_code", False):
        raise ConfigError("load_model runs no remote code. Load such a model with from_pretrained, and pass it on.")
    return _load_gguf_model(source, options) if is_gguf(source) else loading.load_model(source, **options)


def load_tokenizer(source: str | os.PathLike[str], **options: Any) -> Any:
    """Load the tokenizer and the chat template that go with `load_model(source)`. `options` are those for the hub."""
    _check_options(options, _HUB_OPTIONS, "load_tokenizer")
    if not is_gguf(source):
        return loading.load_tokenizer(os.fspath(source), **options)
    from spec_plugins.gguf.tokenizer import build_tokenizer

    with _opened(source, options) as file:
        return build_tokenizer(file)


def _load_gguf_model(source: str | os.PathLike[str], options: dict[str, Any]) -> Any:
    from spec_plugins.gguf.model import build_model

    _check_options(
        options, (*_HUB_OPTIONS, *_MODEL_OPTIONS, "dtype", "device_map", "output_loading_info"), "A GGUF file"
    )
    dtype: Any = options.get("dtype") or "auto"
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype not in ("auto", torch.float32, torch.bfloat16, torch.float16):
        raise ConfigError(f"A GGUF file loads in float32, bfloat16 or float16, not in {dtype!r}.")
    try:
        device = torch.device("cpu" if options.get("device_map") is None else options["device_map"])
    except (RuntimeError, TypeError):
        raise ConfigError(f"A GGUF file loads on one device, which {options['device_map']!r} is not.") from None
    with _opened(source, options) as file:
        model = build_model(file, None if dtype == "auto" else dtype, device, **_among(options, _MODEL_OPTIONS))
    report: dict[str, Any] = {f"{kind}_keys": set() for kind in ("missing", "unexpected", "mismatched")}
    report["error_msgs"] = []
    return (model, report) if options.get("output_loading_info") else model  # any such key has raised


@contextmanager
def _opened(source: str | os.PathLike[str], options: dict[str, Any]) -> Iterator[Any]:
    """Metadata of a wrong type or size fails wherever it is first used, in any of the libraries."""
    from spec_plugins.gguf.file import GgufFile

    file = GgufFile(locate(source, **_among(options, _HUB_OPTIONS)))
    try:
        yield file
    except (ConfigError, MemoryError, torch.OutOfMemoryError, Warning):
        raise
    except Exception as error:
        raise file.error(f"its metadata describes no model that can be built ({describe(error)})") from error


def _among(options: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key in keys and value is not None}


def _check_options(options: dict[str, Any], known: tuple[str, ...], subject: str) -> None:
    if unknown := [key for key, value in options.items() if key not in known and value is not None]:
        raise ConfigError(f"{subject} takes no option {unknown[0]!r}. It takes {', '.join(known)}.")
