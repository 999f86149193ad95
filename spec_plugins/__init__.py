"""Exact speculative sampling for `transformers`: `enable(model)`, then `model.generate(..., assistant=...)`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spec_plugins.api.drafter import (
    BatchSampler,
    Call,
    Draft,
    Drafter,
    DraftRequest,
    DraftRunner,
    DraftState,
    Features,
    Feedback,
    HeadRunner,
    Sampler,
    Scored,
    Team,
    Workspace,
)
from spec_plugins.api.hookspecs import hookimpl
from spec_plugins.api.verifier import Block, Position, Verifier
from spec_plugins.config import load_config
from spec_plugins.errors import ConfigError, PluginError, SpecPluginsError, UnsupportedError
from spec_plugins.plugins.registry import register_plugin, unregister_plugin
from spec_plugins.sampling.processors import stateless
from spec_plugins.stats import Speculation, record

if TYPE_CHECKING:
    from spec_plugins.conformance import check
    from spec_plugins.hook import disable, enable
    from spec_plugins.loading import load_model, load_tokenizer
    from spec_plugins.quantization.model_copy import quantize, quantized_copy

__all__ = [
    "BatchSampler",
    "Block",
    "Call",
    "ConfigError",
    "Draft",
    "DraftRequest",
    "DraftRunner",
    "DraftState",
    "Drafter",
    "Features",
    "Feedback",
    "HeadRunner",
    "PluginError",
    "Position",
    "Sampler",
    "Scored",
    "SpecPluginsError",
    "Speculation",
    "Team",
    "UnsupportedError",
    "Verifier",
    "Workspace",
    "check",
    "disable",
    "enable",
    "hookimpl",
    "load_config",
    "load_model",
    "load_tokenizer",
    "quantize",
    "quantized_copy",
    "record",
    "register_plugin",
    "stateless",
    "unregister_plugin",
]

# These import torch, which takes seconds, so they load on first use and `spec-plugins --help` stays quick.
_LAZY = {
    "check": "conformance",
    "disable": "hook",
    "enable": "hook",
    "load_model": "loading",
    "load_tokenizer": "loading",
    "quantize": "quantization.model_copy",
    "quantized_copy": "quantization.model_copy",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # or a type checker would take any name

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
