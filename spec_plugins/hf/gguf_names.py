"""Find the GGUF file that a model's name stands for: a path, or `owner/repository:QUANT` on the hub."""

import os
import re
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from spec_plugins.errors import ConfigError

_ON_THE_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+):([\w.-]+)")
_FILE = re.compile(r"(?P<model>.*?)(-\d{5}-of-(?P<count>\d{5}))?(?P<suffix>\.gguf)", re.IGNORECASE)
_COMPANIONS = re.compile(r"(^|/)(mtp|eagle3|dflash)-|mmproj|imatrix", re.IGNORECASE)  # files that are not the model


def is_gguf(source: Any) -> bool:
    """Any file counts but a config, since Ollama's have no ending."""
    name = os.path.expanduser(source)
    if os.path.exists(name):
        return os.path.isfile(name) and not name.endswith((".json", ".toml"))
    return name.lower().endswith(".gguf") or _ON_THE_HUB.fullmatch(name) is not None


def locate(source: str | os.PathLike[str], **options: Any) -> Path:
    """Return the file, or the first part of a split one. `options` are those of `hf_hub_download`."""
    name = os.path.expanduser(source)
    if os.path.exists(name) or (match := _ON_THE_HUB.fullmatch(name)) is None:
        return Path(name).absolute()
    repository, quant = match.groups()
    try:
        files = _chosen(_files(repository, options), quant, name)
        paths = [hub.hf_hub_download(repository, file, **options) for file in files]
    except (OSError, hub.errors.HFValidationError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"Cannot download the model {name!r}. The cause: {cause}") from error
    return Path(str(paths[0]))


def parts(path: Path) -> list[Path]:
    """Return all the files of the model that `path` is one of, in order."""
    match = _FILE.fullmatch(path.name)
    if match is None or not (count := int(match["count"] or 0)):
        return [path]
    return [path.with_name(f"{match['model']}-{index + 1:05}-of-{count:05}{match['suffix']}") for index in range(count)]


def _files(repository: str, options: dict[str, Any]) -> list[str]:
    """Return the repository's files, or those in the cache if the hub cannot be reached."""
    failure: Exception | None = None
    if not options.get("local_files_only"):
        try:
            return hub.list_repo_files(repository, revision=options.get("revision"), token=options.get("token"))
        except Exception as error:  # each HTTP library has its own for a lost connection
            failure = error
    try:
        places: dict[str, Any] = {key: options.get(key) for key in ("revision", "cache_dir")}
        folder = Path(hub.snapshot_download(repository, local_files_only=True, allow_patterns=[], **places))
    except OSError as error:
        raise OSError(failure or error) from error
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]


def _chosen(files: list[str], quant: str, name: str) -> list[str]:
    """Return the parts of the model whose name ends with `quant`. `X-Q4_K_M` goes before `X-UD-Q4_K_M`."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if (match := _FILE.fullmatch(file)) and not _COMPANIONS.search(file):
            models.setdefault(match["model"], []).append(file)
    ending = re.compile(rf"(^|[-./_]){re.escape(quant.removesuffix('.gguf'))}$", re.IGNORECASE)
    if fitting := list(filter(ending.search, models)):
        return models[min(fitting, key=len)]
    choices = ", ".join(sorted({repr(re.split(r"[-./]", model)[-1]) for model in models}))
    raise ConfigError(f"Cannot find the model {name!r}. The repository has {choices or 'no GGUF file'}.")
