"""`spec-plugins generate`."""

import io
import sys
import time
from argparse import Namespace
from typing import Any, Literal

import torch

from spec_plugins.cli import generate_file, settings
from spec_plugins.cli.streaming import Printer, summary
from spec_plugins.config import AssistantConfig
from spec_plugins.errors import ConfigError
from spec_plugins.hook import enable
from spec_plugins.prompts import Message
from spec_plugins.runner.ranks import Ranks
from spec_plugins.stats import record
from spec_plugins.workload.placement import is_first_process, processes


def run(args: Namespace) -> None:
    if args.prompts is not None:
        return generate_file.run(args)
    if args.out or args.batch_size:
        raise ConfigError("--out and --batch-size go with --prompts FILE.")
    if args.prompt == "-" and processes() > 1:
        raise ConfigError("Under torchrun, give the prompt as an argument: only one process would get standard input.")
    prompt = _standard_input() if args.prompt == "-" else args.prompt
    if not prompt.strip():
        raise ConfigError("The prompt is empty.")
    _assistant(args, saved=None)  # a wrong flag fails before the model loads
    workload = settings.workload(args)
    model, tokenizer = workload.load()
    assistant = _assistant(args, saved=getattr(model.generation_config, "assistant", None))
    # A default assistant that cannot run falls back to plain decoding. One passed to `generate` raises instead.
    enable(model, assistant)
    requested = assistant if args.assistant or args.config else None
    if args.system and (args.raw or not tokenizer.chat_template):
        raise ConfigError("--system needs a chat template, which --raw leaves out and some models lack.")
    content = (Message("system", args.system), Message("user", prompt)) if args.system else prompt
    arguments = workload.arguments(model, tokenizer, [content])
    seed = torch.seed() if args.seed is None else args.seed
    ranks = Ranks.of(model)
    torch.manual_seed(ranks.share(seed) if ranks else seed)  # plain decoding samples on every rank
    start = time.perf_counter()
    with record() as runs:
        continues = (args.raw or not tokenizer.chat_template) and not model.config.is_encoder_decoder
        continued_ids = arguments["input_ids"][0].tolist() if continues else []
        streamer = Printer(tokenizer, runs, args.show_drafts, continued_ids) if is_first_process() else None
        sequences = model.generate(**arguments, assistant=requested, streamer=streamer)
    new_tokens = sequences.shape[1] - (1 if model.config.is_encoder_decoder else arguments["input_ids"].shape[1])
    if is_first_process():
        print(summary(new_tokens, time.perf_counter() - start, runs[0] if runs else None), file=sys.stderr)


def _standard_input() -> str:
    """Bytes that are not UTF-8 become surrogates, as in a command-line argument, so the same check refuses them."""
    return io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), "utf-8-sig", "surrogateescape").read()


def _assistant(args: Namespace, saved: Any) -> AssistantConfig | Literal[False]:
    if args.assistant == "none":
        return False
    return settings.assistant_config(args, args.assistant, settings.default_assistant(args, saved))
