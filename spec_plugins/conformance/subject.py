"""The plugin under test, and the tiny models that it is tried on."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from spec_plugins.api.drafter import Call, Draft, Drafter, DraftRequest, DraftState, Team
from spec_plugins.api.verifier import Verifier
from spec_plugins.config import AssistantConfig
from spec_plugins.errors import unknown
from spec_plugins.hook import enable
from spec_plugins.plugins.registry import registry
from spec_plugins.plugins.resolve import resolve
from spec_plugins.utils.store import Store

_NOISE = 0.2  # as a share of a weight's standard deviation: a draft is then often right, and often wrong


def tiny_model(vocab_size: int, noisy: bool = False) -> Any:
    """Always the same model, or its `noisy` twin. Its weights are large, so its output is varied and far from ties."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=vocab_size, bos_token_id=None, eos_token_id=None, initializer_range=0.2, **sizes)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = LlamaForCausalLM(config).float().eval()
        if noisy:
            for weight in model.parameters():
                weight += _NOISE * weight.std() * torch.randn_like(weight)
    return model


def _twin(vocab_size: int) -> Callable[[tuple[int, ...]], Tensor]:
    """A function for the noisy twin's next logits. It is cached: thousands of samples share a few dozen contexts."""
    model = tiny_model(vocab_size, noisy=True)
    return functools.cache(lambda tokens: model(torch.tensor([tokens])).logits[0, -1])


class _TwinDrafter(Drafter):
    """Gives a verifier something to verify."""

    def start(self, call: Call) -> DraftState:
        return _TwinState(call.cached("twin", lambda: _twin(call.target.config.vocab_size)))


class _TwinState(DraftState):
    def __init__(self, twin: Callable[[tuple[int, ...]], Tensor]) -> None:
        self._twin = twin

    def propose(self, request: DraftRequest) -> list[int]:
        draft: list[int] = []
        while request.sampler.wants_more():
            draft.append(request.sampler.draw(self._twin((*request.tokens, *draft)).clone()))
        return draft


class Branching(Drafter):
    """A team of `drafter` and a lookup that proposes three branches of two tokens."""

    def __init__(self, drafter: Any) -> None:
        self._drafter = drafter

    def start(self, call: Call) -> Team:
        return Team([_Fan(call.target.config.vocab_size), self._drafter])


class _Fan(Drafter, DraftState):
    supports_trees = True

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def start(self, call: Call) -> DraftState:
        return self

    def propose(self, request: DraftRequest) -> Draft:
        tokens = [(request.tokens[-1] + step) % self._vocab_size for step in (1, 2, 3)]
        return Draft(tokens + tokens, [0.3] * 6, [-1, -1, -1, 0, 1, 2])


class Subject:
    def __init__(self, plugin: Any) -> None:
        drafters = {entry.name for entry in registry().entries("drafter")}
        verifiers = {entry.name for entry in registry().entries("verifier")}
        if isinstance(plugin, str) and plugin not in drafters | verifiers:
            raise unknown("drafter or verifier", plugin, drafters | verifiers, " ".join(registry().failures))
        if isinstance(plugin, Verifier) or (isinstance(plugin, str) and plugin not in drafters):
            plugin = {"drafter": _TwinDrafter(), "verifier": plugin}
        self._config = AssistantConfig.parse(plugin)
        self.samples = self._config.verifier is None or self._resolved(4)[1].supports_sampling

    def prepare(self, vocab_size: int) -> tuple[Any, AssistantConfig]:
        """An enabled target, and the plugin's config for it, in which the drafter is an object."""
        drafter = self._resolved(vocab_size)[0]
        return enable(tiny_model(vocab_size)), replace(self._config, drafter=drafter, drafter_options={})

    def _resolved(self, vocab_size: int) -> tuple[Drafter, Verifier]:
        """Build the drafter and the verifier. A drafter that requires the option `model` gets the target's twin."""
        config = self._config
        if isinstance(config.drafter, str):
            option = inspect.signature(registry().find("drafter", config.drafter).factory).parameters.get("model")
            if option is not None and option.default is option.empty:
                options = {"model": tiny_model(vocab_size, noisy=True), **config.drafter_options}
                config = replace(config, drafter_options=options)
        return resolve(config, False, Store())
