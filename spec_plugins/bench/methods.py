"""The ways of decoding that the benchmark compares."""

import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import PurePath
from typing import Any

import torch

from spec_plugins.bench.results import PLAIN, Entry
from spec_plugins.config import AssistantConfig, EngineConfig
from spec_plugins.errors import ConfigError
from spec_plugins.loading import load_model, load_tokenizer
from spec_plugins.workload import Workload

LOOKUP_TOKENS = 10


@dataclass(frozen=True)
class Method:
    name: str
    assistant: AssistantConfig | None = None
    assistant_model: str | None = None
    lookup_tokens: int | None = None
    unquantized: bool = False
    length: int | None = None
    listed: bool = True

    @property
    def entry(self) -> Entry:
        return Entry(_as_dict(self.assistant) if self.assistant else None, self.length, self.listed)

    def adapted(self, workload: Workload) -> Workload:
        return replace(workload, placement=replace(workload.placement, quantize=None)) if self.unquantized else workload

    @contextmanager
    def explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except (BrokenExecutor, torch.OutOfMemoryError) as error:
            raise ConfigError(f"{self.name} seems to run out of memory{self._hint}: {error}") from error

    @property
    def _hint(self) -> str:
        return "" if self.assistant or self.name == PLAIN else " (--baselines can leave it out)"

    def first_run(self, model: Any, tokenizer: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        """Generate once, which loads and compiles what the method needs. Returns its keywords for `generate`."""
        arguments: dict[str, Any] = {"assistant": self.assistant or False}
        if self.assistant_model:
            draft = load_model(self.assistant_model, dtype=model.dtype).to(inputs["input_ids"].device)
            arguments["assistant_model"] = draft
            if draft.config.get_text_config().vocab_size != model.config.get_text_config().vocab_size:
                arguments |= {"tokenizer": tokenizer, "assistant_tokenizer": load_tokenizer(self.assistant_model)}
        if self.lookup_tokens:
            arguments["prompt_lookup_num_tokens"] = self.lookup_tokens
        try:
            model.generate(**inputs, **arguments)
        except ValueError as error:
            raise ConfigError(f"{self.name} cannot run here{self._hint}: {error}") from error
        return arguments


def lineup(assistants: dict[str, AssistantConfig], baselines: Sequence[str], batched: bool) -> list[Method]:
    """Plain `generate` first, then the baselines, then ours."""
    methods = [Method(PLAIN)]
    if batched and {"assistant_model", "prompt_lookup"} & set(baselines):
        warnings.warn("transformers' own methods are left out: they do not take batches.", stacklevel=1)
        baselines = [name for name in baselines if name in ("no_drafter", "unquantized")]
    if "unquantized" in baselines:
        methods.append(Method("plain generate, unquantized", unquantized=True))
    if "assistant_model" in baselines:
        drafts = (config.drafter_options.get("model") for config in assistants.values())
        if draft := next(filter(None, drafts), None):
            methods.append(Method("transformers assistant_model", assistant_model=draft))
        else:
            warnings.warn("transformers' assistant_model is left out: no --assistant is a draft model.", stacklevel=1)
    if "prompt_lookup" in baselines:
        methods.append(Method("transformers prompt_lookup", lookup_tokens=LOOKUP_TOKENS))
    if "no_drafter" in baselines:
        engine = next(iter(assistants.values())).engine
        methods.append(Method("ours, no drafter", AssistantConfig(drafter="ngram", draft_tokens=0, engine=engine)))
    return methods + [Method(f"ours, {name}", config) for name, config in assistants.items()]


def named(configs: Sequence[AssistantConfig]) -> dict[str, AssistantConfig]:
    """Key each config by a short name. A model goes by the last part of its path, unless two names would collide."""
    settings = list(map(_as_dict, configs))
    names = [_name(setting, short=True) for setting in settings]
    if len(set(names)) < len(names):
        names = [_name(setting, short=False) for setting in settings]
    return dict(zip(names, configs, strict=True))


def _name(value: Any, short: bool) -> str:
    if isinstance(value, dict):
        first = value.get("model" if value.get("drafter") == "model" else "drafter")
        rest = ", ".join(
            f"{key}={_name(item, short)}" for key, item in value.items() if key != "drafter" and item is not first
        )
        return " ".join(filter(None, [first and _name(first, short), rest and f"({rest})"]))
    if isinstance(value, list):
        return "+".join(_name(item, short) for item in value)
    return (PurePath(value).name or value) if short and isinstance(value, str) else str(value)


def _as_dict(config: AssistantConfig) -> dict[str, Any]:
    """The `assistant=` dict that gives `config`, without its defaults."""
    verifier = {"name": config.verifier, **config.verifier_options} if config.verifier_options else config.verifier
    engine = {key: value for key, value in asdict(config.engine).items() if value != getattr(EngineConfig, key)}
    if not engine.pop("auto_static", True):
        engine["static"] = config.engine.static
    length = None if config.draft_tokens == "auto" else config.draft_tokens
    optional = {"verifier": verifier, "draft_tokens": length, "engine": engine or None}
    given = {key: value for key, value in optional.items() if value is not None}
    return {"drafter": config.drafter, **config.drafter_options} | given
