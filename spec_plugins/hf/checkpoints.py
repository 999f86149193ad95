"""Tell whether a model's files have changed, for work that resumes from what an earlier process saved."""

import json
import os
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path

from transformers.utils import cached_file

from spec_plugins.hf.gguf_names import is_gguf, locate, parts

_ADAPTER = "adapter_config.json"
_PATTERNS = ("*.safetensors", "*model*.bin", "*.jinja", "tokenizer*", "config.json", "generation_config.json", _ADAPTER)
_BLOCK = 1 << 24


def digest(name: str) -> str | None:
    """Return a digest of the files that decide a model's output, or None if it is no folder or downloaded hub model.

    It reads the files whole, so it is the same on every device, and after they have been copied or saved again.
    """
    if is_gguf(name):
        paths = parts(locate(name))
        return _checksum(paths) if all(map(Path.is_file, paths)) else None
    folder = _folder(name)
    if folder is None:
        return None
    own = _checksum(sorted({path for pattern in _PATTERNS for path in folder.glob(pattern) if path.is_file()}))
    base = None
    with suppress(KeyError, OSError, TypeError, ValueError):
        base_name = json.loads((folder / _ADAPTER).read_bytes())["base_model_name_or_path"]
        base = digest(base_name) if _folder(base_name) != folder else None
    return own + (base or "")


def _checksum(paths: list[Path]) -> str:
    crc = 0
    for path in paths:
        with path.open("rb") as file:
            for block in iter(partial(file.read, _BLOCK), b""):
                crc = zlib.crc32(block, crc)
    return f"{crc:08x}"


def _folder(name: str) -> Path | None:
    local = os.path.expanduser(name)
    if os.path.isdir(local):
        return Path(local).resolve()
    for file in ("config.json", _ADAPTER):
        with suppress(OSError, ValueError):
            return Path(cached_file(name, file, local_files_only=True)).parent
    return None
