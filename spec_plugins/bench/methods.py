"""The ways of decoding that the benchmark compares."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from spec_plugins.config import AssistantConfig
from spec_plugins.loading import load_model

PLAIN = "plain generate"
LOOKUP_TOKENS = 10


@dataclass(frozen=True)
class Method:
    name: str
    assistant: AssistantConfig | None = None
    assistant_model: str | None = None
    lookup_tokens: int | None = None

    def arguments(self, model: Any) -> dict[str, Any]:
        """Its keywords for `generate`. This loads transformers' draft model, so ask once."""
        arguments: dict[str, Any] = {"assistant": self.assistant or False}
        if self.assistant_model:
            arguments["assistant_model"] = load_model(self.assistant_model, dtype=model.dtype).to(model.device)
        if self.lookup_tokens:
            arguments["prompt_lookup_num_tokens"] = self.lookup_tokens
        return arguments


def lineup(assistants: dict[str, AssistantConfig], baselines: Sequence[str]) -> list[Method]:
    """Plain `generate` first, then the baselines, then ours."""
    methods = [Method(PLAIN)]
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
