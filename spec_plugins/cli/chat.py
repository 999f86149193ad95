"""`spec-plugins chat`."""

import sys
import time
from argparse import Namespace
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch

from spec_plugins.cli import settings
from spec_plugins.cli.streaming import Printer, summary
from spec_plugins.errors import ConfigError
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.hook import enable
from spec_plugins.prompts import Message
from spec_plugins.stats import record
from spec_plugins.utils.signals import deferred_interrupt
from spec_plugins.utils.terminal import say
from spec_plugins.workload import Workload
from spec_plugins.workload.placement import processes

_HELP = "Ctrl-C stops an answer, /clear starts anew, and /exit or Ctrl-D leaves. End a line with \\ to go on."


def run(args: Namespace) -> None:
    if processes() > 1:
        raise ConfigError("chat runs in one process. For a sharded target, use serve.")
    settings.lasting_assistant(args, saved=None)  # a wrong flag fails before the model loads
    workload = settings.workload(args)
    model, tokenizer = workload.load()
    if not tokenizer.chat_template:
        raise ConfigError(f"{args.model} has no chat template. Use generate.")
    enable(model, settings.lasting_assistant(args, saved=getattr(model.generation_config, "assistant", None)))
    if args.seed is None:
        torch.seed()
    else:
        torch.manual_seed(args.seed)
    if sys.stdin.isatty():
        with suppress(ImportError):  # Windows has its own line editing
            import_module("readline")
        say(_HELP)
    system = [Message("system", args.system)] if args.system else []
    turns: list[Message] = []
    is_first = True
    while (text := _read()) not in (None, "/exit"):
        if text == "/clear":
            turns.clear()
        elif text:
            try:
                kept_turns, arguments = _fitted(workload, model, tokenizer, system, [*turns, Message("user", text)])
                answer = _answer(model, tokenizer, arguments, args.show_drafts, is_first)
                turns = [*kept_turns, Message("assistant", answer)]
                is_first = False
            except ConfigError as error:
                say(f"spec-plugins: {error}")
            except KeyboardInterrupt:  # a second Ctrl-C, during the prefill
                say("\nThat turn is dropped.")


def _read() -> str | None:
    """Return the user's next turn, or None at the end of the input. Ctrl-C drops what was typed."""
    lines: list[str] = []
    try:
        while True:
            prompt = "... " if lines else "> "
            line = input(prompt if sys.stdin.isatty() else "")
            if not line.endswith("\\"):
                break
            lines.append(line[:-1])
    except EOFError:
        return "\n".join(lines) or None
    except UnicodeDecodeError as error:
        raise ConfigError(f"The input is not valid {error.encoding}.") from error
    except KeyboardInterrupt:
        say("")
        return ""
    return "\n".join([*lines, line]).removeprefix("\ufeff").strip()


def _fitted(
    workload: Workload, model: Any, tokenizer: Any, system: list[Message], turns: list[Message]
) -> tuple[list[Message], dict[str, Any]]:
    """Return the turns that leave room for an answer, and the keywords of `generate` for them."""
    workload.arguments(model, tokenizer, [(*system, turns[-1])])  # raises if the new turn alone is too long
    context = ModelTraits(model).context_length
    max_prompt_length = context - min(workload.settings["max_new_tokens"], context // 4)
    while turns[1:] and len(workload.encode(tokenizer, (*system, *turns))) > max_prompt_length:
        turns = turns[max(2, len(turns) // 4 * 2) :]  # many at once, since the rest must then be prefilled again
        say("The context is full, so the earlier half of the conversation is dropped.")
    return turns, workload.arguments(model, tokenizer, [(*system, *turns)])


def _answer(model: Any, tokenizer: Any, arguments: dict[str, Any], show_drafts: bool, is_first: bool) -> str:
    """Stream one answer. Ctrl-C acts as a stopping criterion, so the call's KV blocks stay in the prefix cache."""
    start = time.perf_counter()
    with deferred_interrupt(terminate=False) as interrupted, record() as runs:
        criteria = [lambda ids, scores: torch.full((1,), interrupted.is_set(), device=ids.device)]
        sequences = model.generate(
            **arguments, stopping_criteria=criteria, streamer=Printer(tokenizer, runs, show_drafts, announces=is_first)
        )
    new_ids = sequences[0, 1 if model.config.is_encoder_decoder else arguments["input_ids"].shape[1] :]
    if show_drafts:
        say(summary(len(new_ids), time.perf_counter() - start, runs[0] if runs else None))
    return tokenizer.decode(new_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
