"""Turn a config's names into drafter and verifier objects, which a `Store` keeps between calls."""

from collections.abc import Mapping
from typing import Any

from spec_plugins.api.drafter import Drafter
from spec_plugins.api.verifier import Verifier
from spec_plugins.config import AssistantConfig
from spec_plugins.errors import ConfigError
from spec_plugins.plugins.registry import Kind, name_of, registry
from spec_plugins.utils.store import Store


def find_drafter(config: AssistantConfig, store: Store) -> Drafter:
    return _plugin("drafter", config.drafter, config.drafter_options, store)


def resolve(config: AssistantConfig, sampling: bool, store: Store) -> tuple[Drafter, Verifier]:
    """Return the plugins that `config` names, or raise an error that says what is wrong with it."""
    drafter = find_drafter(config, store)
    default = "rejection" if sampling else "greedy"
    chosen = default if config.verifier is None else config.verifier
    verifier = _plugin("verifier", chosen, config.verifier_options, store)
    if sampling and not verifier.supports_sampling:
        raise ConfigError(
            f"The verifier {name_of(chosen)!r} cannot sample, and this call has do_sample=True (perhaps from the "
            "model's generation_config). Use the verifier 'rejection', or pass do_sample=False."
        )
    return drafter, verifier


def _plugin(kind: Kind, chosen: Any, options: Mapping[str, Any], store: Store) -> Any:
    if not isinstance(chosen, str):
        return chosen
    entry = registry().find(kind, chosen)
    return store.get((entry, options), lambda: entry.create(_copied(options)))


def _copied(value: Any) -> Any:
    """Copy an option's containers. A plugin outlives the call, so it must not share a list that the caller changes."""
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    if type(value) not in (list, tuple):
        return value
    is_ids = set(map(type, value)) == {int}  # token ids may number millions, so skip the recursion for them
    return type(value)(value if is_ids else map(_copied, value))
