"""Turn the flags that the commands share into configs."""

import json
from argparse import Namespace
from dataclasses import replace
from typing import Any

from spec_plugins.cli.arguments import DEFAULT_DRAFT, DEFAULT_MODEL
from spec_plugins.config import MIN_TEMPERATURE, AssistantConfig, load_config, too_deep
from spec_plugins.errors import ConfigError
from spec_plugins.plugins.resolve import resolve
from spec_plugins.utils.store import Store
from spec_plugins.workload import Workload
from spec_plugins.workload.placement import Placement


def workload(args: Namespace) -> Workload:
    options = {
        name: value for name in ("temperature", "top_k", "top_p", "min_p") if (value := getattr(args, name)) is not None
    }
    sampling = (args.do_sample or bool(options)) and options.get("temperature", 1) >= MIN_TEMPERATURE
    settings: dict[str, Any] = {"do_sample": sampling, "max_new_tokens": args.max_new_tokens}
    if sampling:
        settings.update(options)
    if args.repetition_penalty is not None:
        settings["repetition_penalty"] = args.repetition_penalty
    return Workload(args.model, placement(args), args.raw, settings)


def placement(args: Namespace) -> Placement:
    return Placement(args.dtype, args.device, args.quantize, args.disk_layers)


def default_assistant(args: Namespace, saved: Any) -> Any:
    """Return the model's `saved` toggle, or else `auto`, with a draft for the default model."""
    return saved or {"drafter": "auto", "model": DEFAULT_DRAFT if args.model == DEFAULT_MODEL else None}


def assistant_config(args: Namespace, chosen: str | None, default: Any) -> AssistantConfig:
    """The flags, over `--config`, over `default`. It is checked here, since a model takes a while to load."""
    if chosen is not None and chosen.lstrip().startswith(("{", "[")):
        if args.config:
            raise ConfigError("Give the whole setting either as JSON in --assistant, or in --config.")
        default = _from_json(chosen)
        chosen = None
    config = AssistantConfig.parse(load_config(args.config) if args.config else chosen or default)
    if chosen is not None:
        flag = AssistantConfig.parse(chosen)
        kept = config.drafter_options if flag.drafter == config.drafter else {}
        config = replace(config, drafter=flag.drafter, drafter_options={**kept, **flag.drafter_options})
    if args.verifier is not None and args.verifier != config.verifier:
        config = replace(config, verifier=args.verifier, verifier_options={})
    if args.draft_tokens is not None:
        config = replace(config, draft_tokens=args.draft_tokens)
    resolve(config, "do_sample" in args and workload(args).settings["do_sample"], Store())
    return config


def lasting_assistant(args: Namespace, saved: Any) -> AssistantConfig:
    """For a command that answers many prompts. The prefix cache's size is the flag's, the setting's or the default."""
    if args.assistant == "none":
        config = AssistantConfig(draft_tokens=0)
    else:
        config = assistant_config(args, args.assistant, default_assistant(args, saved))
    size = config.engine.prefix_cache or True if args.prefix_cache_gb is None else round(args.prefix_cache_gb * 2**30)
    return replace(config, engine=replace(config.engine, prefix_cache=size))


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(f"--assistant is not valid JSON: {error}") from error
    except RecursionError:
        raise too_deep("--assistant") from None
