"""The one typed object behind `assistant=`, the toggle, a TOML file and the command line."""

import numbers
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from spec_plugins.api.drafter import Drafter
from spec_plugins.api.verifier import Verifier
from spec_plugins.errors import ConfigError
from spec_plugins.utils.files import read_text
from spec_plugins.utils.memory import total_memory
from spec_plugins.utils.options import construct

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_DRAFT_TOKENS = 128
MAX_NESTING = 40  # levels of lists and dicts in one setting
PREFIX_CACHE_BYTES = 2 << 30  # unless a number is given
MIN_TEMPERATURE = 1e-5  # anything lower is greedy in effect, and can overflow the logits
OWN_KEYS = ("drafter", "verifier", "draft_tokens", "engine")
_IMPLIED = {"prediction": "auto", "model": "model", "drafters": "cascade"}  # the drafter, by the first option found

Kernels = Literal["auto", "torch", "off"]


@dataclass(frozen=True)
class EngineConfig:
    """Core settings that change the speed and never the output's distribution."""

    kernels: Kernels = "auto"
    calibrate: bool = True  # time a large model's layers on a CPU once, and keep the result on disk
    fused: bool = True  # run a model's pass as one native program, where it can be
    trees: bool = True  # let drafts branch
    static: bool = False  # passes of a few fixed shapes, and rounds that stay on the device
    graphs: bool = False  # those passes as CUDA graphs
    compile: bool = False  # those passes through torch.compile
    prefix_cache: bool | int = False  # keep the KV cache between calls, up to so many bytes
    auto_static: bool = field(default=True, compare=False)  # no key: without `static`, an accelerator has static shapes

    def __post_init__(self) -> None:
        if self.prefix_cache < 0:
            raise ConfigError(f"engine.prefix_cache must be true, false or a number of bytes, not {self.prefix_cache}.")

    @property
    def prefix_cache_bytes(self) -> int:
        if self.prefix_cache is True:
            return min(PREFIX_CACHE_BYTES, total_memory() // 8)
        return int(self.prefix_cache)

    @property
    def is_static(self) -> bool:
        """Whether static shapes are asked for, whatever the device."""
        return self.static or self.graphs or self.compile

    def is_static_on(self, device: Any) -> bool:
        return self.is_static or (self.auto_static and device.type != "cpu")

    def stays_on(self, device: Any) -> bool:
        """Whether drafts are drawn and verified on `device` in bulk, and not read there a token at a time."""
        return self.is_static or device.type != "cpu"


Engine = EngineConfig  # its name in the pickles of earlier releases


@dataclass(frozen=True, kw_only=True)
class AssistantConfig:
    """A checked `assistant=` setting. Make one with `parse`."""

    drafter: str | Drafter = "auto"
    drafter_options: Mapping[str, Any] = field(default_factory=dict)
    verifier: str | Verifier | None = None  # None: `rejection` with sampling, else `greedy`
    verifier_options: Mapping[str, Any] = field(default_factory=dict)
    draft_tokens: int | Literal["auto"] = "auto"
    engine: EngineConfig = EngineConfig()

    def __post_init__(self) -> None:
        length = self.draft_tokens
        is_count = isinstance(length, numbers.Integral) and not isinstance(length, bool)
        if not (0 <= int(length) <= MAX_DRAFT_TOKENS if is_count else length == "auto"):
            raise ConfigError(
                f"draft_tokens must be 'auto' or a whole number from 0 to {MAX_DRAFT_TOKENS}, not {length!r}."
            )
        if not isinstance(self.drafter, str | Drafter):
            raise ConfigError(f"drafter must be a name or a Drafter, not {type(self.drafter).__name__}.")
        if not isinstance(self.verifier, str | Verifier | None):
            raise ConfigError(f"verifier must be a name, a dict or a Verifier, not {type(self.verifier).__name__}.")
        for plugin, options in ((self.drafter, self.drafter_options), (self.verifier, self.verifier_options)):
            if options and not isinstance(plugin, str):
                raise ConfigError(f"Options ({', '.join(map(str, options))}) go with a name, not with an object.")

    @classmethod
    def parse(cls, value: Any) -> "AssistantConfig":
        """The config for any form of `assistant=` that turns speculation on."""
        if isinstance(value, cls):
            return value
        _check_nesting(value)
        table = value if isinstance(value, Mapping) else _expand(value)
        options = {key: item for key, item in table.items() if key not in OWN_KEYS}
        own = {key: item for key, item in table.items() if key in OWN_KEYS and item is not None}
        own.setdefault("drafter", next((name for key, name in _IMPLIED.items() if key in options), "auto"))
        if isinstance(own.get("verifier"), Mapping):
            own["verifier_options"] = dict(own["verifier"])
            if "name" not in own["verifier_options"]:
                raise ConfigError("A verifier given as a dict needs the key 'name'.")
            own["verifier"] = own["verifier_options"].pop("name")
        engine = own.pop("engine", {})
        if not isinstance(engine, Mapping):
            raise ConfigError(f"engine must be a dict, such as {{'kernels': 'auto'}}, not {engine!r}.")
        settings = construct(EngineConfig, engine, "engine", auto_static="static" not in engine)
        return cls(drafter_options=options, engine=settings, **own)


def _check_nesting(value: Any) -> None:
    """Refuse what would overflow the stack when it is copied, compared or printed. Walks a level at a time."""
    containers = (Mapping, list, tuple)
    level = [value] if isinstance(value, containers) else []
    for _ in range(MAX_NESTING):
        contents = (container.values() if isinstance(container, Mapping) else container for container in level)
        nested = (items for items in contents if set(map(type, items)) != {int})  # skips a document's token ids
        level = list({id(item): item for items in nested for item in items if isinstance(item, containers)}.values())
        if not level:
            return
    raise too_deep("The assistant setting holds itself, or")


def too_deep(subject: str) -> ConfigError:
    return ConfigError(f"{subject} is nested more than {MAX_NESTING} levels deep.")


def _expand(value: Any) -> dict[str, Any]:
    """The dict that a short form of `assistant=` stands for."""
    if value is True:
        return {"drafter": "auto"}
    is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and ("/" in value or os.sep in value))
    if not is_path and isinstance(value, str | Drafter):
        return {"drafter": value}
    if isinstance(value, list | tuple):
        return {"drafter": "cascade", "drafters": value}
    if is_path or hasattr(value, "forward"):
        return {"drafter": "model", "model": value}
    raise ConfigError(
        "assistant must be a drafter's name, a hub id, a folder, a loaded model, a Drafter object, a list "
        f"of those, a dict, True or False, not {value!r}."
    )


def load_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The `assistant=` dict whose keys a TOML file holds at its top level."""
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from error
    except RecursionError:
        raise too_deep(str(path)) from None
    AssistantConfig.parse(table)  # a drafter's own options are checked when it is made
    return table
