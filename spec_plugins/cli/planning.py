"""Turn the flags of `bench` into a plan."""

from argparse import Namespace
from pathlib import Path

from spec_plugins import prompts
from spec_plugins.bench import methods, paper
from spec_plugins.bench.plan import BUILT_IN_PROMPTS, Plan, Trial
from spec_plugins.cli import settings
from spec_plugins.cli.arguments import DEFAULT_DRAFT, DEFAULT_MODEL, PAPER_PROMPTS, parser
from spec_plugins.config import AssistantConfig
from spec_plugins.errors import ConfigError
from spec_plugins.workload.placement import processes

_SET_BY_THE_PAPER = (
    *("prompts", "batch_size", "config", "verifier", "draft_tokens"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p"),
)


def plan(args: Namespace) -> Plan:
    baselines = [name for name in args.baselines if name != "unquantized" or args.quantize]
    trials = _paper_trials(args, baselines) if args.paper else [_user_trial(args, baselines)]
    return Plan(trials, args.repeats, args.seed or 0, memory=not (args.no_memory or args.paper) and processes() == 1)


def _user_trial(args: Namespace, baselines: list[str]) -> Trial:
    chosen = prompts.select(prompts.read(args.prompts or BUILT_IN_PROMPTS), args.skip, args.limit)
    if args.config and not args.assistant:
        assistants = {Path(args.config).name: settings.assistant_config(args, None, None)}
    else:
        configs = [settings.assistant_config(args, name, None) for name in args.assistant or ["auto"]]
        if args.model == DEFAULT_MODEL and not args.assistant:
            configs.append(settings.assistant_config(args, None, {"drafter": "auto", "model": DEFAULT_DRAFT}))
        assistants = methods.named(configs)
    batches = [chosen[start : start + args.batch_size] for start in range(0, len(chosen), args.batch_size)]
    return Trial("", settings.workload(args), methods.lineup(assistants, baselines, len(batches[0]) > 1), batches)


def _paper_trials(args: Namespace, baselines: list[str]) -> list[Trial]:
    defaults = parser().parse_args(["bench"])
    for name in _SET_BY_THE_PAPER:
        if getattr(args, name) != getattr(defaults, name):
            raise ConfigError(f"--paper has its own settings, so it takes no --{name.replace('_', '-')}.")
    drafts = args.assistant or ([DEFAULT_DRAFT] if args.model == DEFAULT_MODEL else [])
    if len(drafts) != 1 or drafts[0].lstrip()[:1] in "{[" or AssistantConfig.parse(drafts[0]).drafter != "model":
        raise ConfigError("--paper needs one --assistant: a draft model's hub id or folder.")
    summaries, code = map(prompts.read, args.paper)
    summaries = [prompt for prompt in summaries if prompt.task == "summarization"] or summaries
    chosen = (prompts.select(pool, args.skip, args.limit or PAPER_PROMPTS) for pool in (summaries, code))
    return paper.trials(settings.workload(args), drafts[0], baselines, *chosen)
