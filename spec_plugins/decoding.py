"""Assemble one speculative call from its config, and run it as `generate`'s decoding method."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from spec_plugins import compat, costs, loop
from spec_plugins.call import Call
from spec_plugins.config import AssistantConfig
from spec_plugins.drafting import Drafting
from spec_plugins.errors import ConfigError
from spec_plugins.output import Output
from spec_plugins.planner import Planner
from spec_plugins.protocols import Drafter, Verifier
from spec_plugins.registry import Kind, registry
from spec_plugins.runner import TargetRunner
from spec_plugins.stats import Speculation, timed
from spec_plugins.store import Store


def resolve(config: AssistantConfig, sampling: bool, store: Store) -> tuple[Drafter, Verifier]:
    """The plugins that `config` names, or the error that says what is wrong with it."""
    drafter = _plugin("drafter", config.drafter, config.drafter_options, store)
    chosen = config.verifier if config.verifier is not None else "rejection" if sampling else "greedy"
    verifier = _plugin("verifier", chosen, config.verifier_options, store)
    if sampling and not verifier.supports_sampling:
        raise ConfigError(
            f"The verifier {_name(chosen)!r} cannot sample, and this call has do_sample=True (perhaps from the "
            "model's generation_config). Use the verifier 'rejection', or pass do_sample=False."
        )
    return drafter, verifier


class Decoding:
    """The `custom_generate` callable for one call. transformers hands it no streamer, so it carries its own."""

    def __init__(
        self, model: Any, config: AssistantConfig, drafter: Drafter, verifier: Verifier, store: Store, streamer: Any
    ) -> None:
        """Starts the drafter, so that one that cannot serve says so before anything is streamed."""
        self._config, self._verifier, self._streamer = config, verifier, streamer
        self.stats = Speculation()
        kernels = config.engine.kernels
        self._call = Call(model, kernels, store)
        with timed(self.stats, "setup"), torch.no_grad():
            self._state = drafter.start(self._call)
            self._planner = Planner(config.draft_tokens, costs.pass_cost(model, kernels), self._state)

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        config, stats, kernels = self._config, self.stats, self._config.engine.kernels
        output = Output(input_ids, generation_config, logits_processor, stopping_criteria, self._streamer)
        with TargetRunner(model, kernels, input_ids, model_kwargs, generation_config) as target:
            self._call._runner = target
            loop.first_token(target, self._verifier, output, stats)
            drafting = Drafting(_name(config.drafter), self._state, self._planner, output)
            loop.speculate(target, drafting, self._verifier, output, stats)
        stats.new_tokens = output.ids.shape[1] - input_ids.shape[1]
        stats.target_passes = target.passes + stats.new_tokens * output.passes_per_token
        return output.close(model_kwargs[compat.CACHE_KEY])


def _plugin(kind: Kind, chosen: Any, options: Mapping[str, Any], store: Store) -> Any:
    if not isinstance(chosen, str):
        return chosen
    entry = registry().find(kind, chosen)
    return store.get((entry, options), lambda: entry.create(options))


def _name(plugin: object) -> str:
    return plugin if isinstance(plugin, str) else type(plugin).__name__
