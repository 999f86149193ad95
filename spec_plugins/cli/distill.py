"""`spec-plugins distill`."""

import shlex
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import torch

from spec_plugins import prompts
from spec_plugins.cli import settings
from spec_plugins.errors import ConfigError, require
from spec_plugins.training.folder import Job, RunFolder, save_held_out
from spec_plugins.utils.terminal import printable, say
from spec_plugins.workload.placement import is_first_process, processes


def run(args: Namespace) -> None:
    packages = ["accelerate", "peft"] if args.draft else ["accelerate"]
    require("distill", *packages)
    from spec_plugins.training.distillation import Distillation

    if processes() > 1 and args.device not in (None, "cpu"):
        raise ConfigError("With several processes each takes a GPU of its own, so --device can only be cpu.")
    distinct = list({prompt.content: prompt for prompt in prompts.read(args.prompts)}.values())
    if len(distinct) < 2:
        raise ConfigError(f"{args.prompts} holds one distinct prompt, and distill must hold some out. Give hundreds.")
    job = Job(settings.workload(args), args.draft, args.head, distinct, args.draft_tokens, args.seed or 0)
    folder = RunFolder(Path(args.out).expanduser(), job)
    with folder.claimed():
        if folder.state.after:
            _say(f"Nothing was trained: the run in {folder.path} has finished.")
            folder.remove_working_files()  # a kill may have left them
        else:
            try:
                Distillation(job, folder, args.minutes * 60, args.batch_size).run()
            except torch.OutOfMemoryError as error:
                raise ConfigError("The device ran out of memory. Go on with a smaller --batch-size.") from error
            except KeyboardInterrupt:
                _say(f"\nSaved to {folder.path}. The same command goes on from here.")
                raise
    if is_first_process():
        print(printable(_report(args, job, folder)))


def _report(args: Namespace, job: Job, folder: RunFolder) -> str:
    path = str(folder.path.absolute())
    state = folder.state
    before = state.before
    after = state.after
    assert before and after
    bench = ["--model", args.model, "--assistant", path]
    with suppress(ConfigError):  # with no cache folder, bench takes its own prompts
        bench += ["--prompts", str(save_held_out(job.split()[1]))]
    lines = [
        f"Trained for {state.steps} steps on {state.answers} answers, in {state.seconds / 60:.1f} minutes in all.",
        f"Tokens a target pass, on {after.prompts} held-out prompts with drafts of {args.draft_tokens}:",
        f"  before  {before.tokens_per_pass:.2f}  ({args.draft or 'no drafter'})",
        f"  after   {after.tokens_per_pass:.2f}  ({after.tokens_per_pass / before.tokens_per_pass - 1:+.0%})",
        f"Use it with assistant={path!r}, and time it with:",
        f"  spec-plugins bench {shlex.join(bench)}",
    ]
    if after.tokens_per_pass <= before.tokens_per_pass:
        lines.insert(4, "Training did not help. Try more prompts or more --minutes, in a new folder.")
    return "\n".join(lines)


def _say(text: str) -> None:
    if is_first_process():
        say(text)
