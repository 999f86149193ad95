"""`spec-plugins generate --prompts`."""

import hashlib
import json
import random
import sys
import time
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from tqdm import tqdm

from spec_plugins import prompts
from spec_plugins.cli import settings
from spec_plugins.cli.answer_file import AnswerFile
from spec_plugins.config import AssistantConfig
from spec_plugins.engine.standalone import ONE_SEQUENCE, default_num_seqs, standalone_engine
from spec_plugins.errors import ConfigError, describe
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.prompts import Conversation, Message, Prompt
from spec_plugins.request import Request
from spec_plugins.stats import describe_paths
from spec_plugins.utils.detokenizer import Detokenizer
from spec_plugins.utils.terminal import printable, say
from spec_plugins.workload import Workload
from spec_plugins.workload.placement import processes

Calls = Mapping[int, dict[str, Any]]  # the keywords of `generate` for one prompt, by its index
Outputs = Iterator[tuple[int, list[int] | Exception]]  # each prompt's index and its new tokens, as they come


def run(args: Namespace) -> None:
    if args.out is None:
        raise ConfigError("--prompts needs --out FILE, for the answers.")
    if args.show_drafts or processes() > 1:
        raise ConfigError("--prompts takes no --show-drafts, and does not run under torchrun.")
    _assistant(args, saved=None)  # a wrong flag or file fails before the model loads
    workload = settings.workload(args)
    rows = prompts.read(args.prompts)
    file = AnswerFile(args.out, rows, _digest(workload, args))
    if len(file.answers) == len(rows):
        return say(f"{args.out} has all {len(rows)} answers already.")

    model, tokenizer = workload.load()
    if args.system and (args.raw or not tokenizer.chat_template):
        raise ConfigError("--system needs a chat template, which --raw leaves out and some models lack.")
    calls = {
        index: workload.batch_arguments(model, tokenizer, [_with_system(prompt, args.system)])
        for index, prompt in enumerate(rows)
        if index not in file.answers
    }
    assistant = _assistant(args, saved=getattr(model.generation_config, "assistant", None))
    generate = _one_at_a_time if model.config.is_encoder_decoder else _batched
    continues = (args.raw or not tokenizer.chat_template) and not model.config.is_encoder_decoder
    ends = model.generation_config.eos_token_id
    stop_tokens = ends if isinstance(ends, list) else [ends]
    start = time.perf_counter()
    num_tokens = 0
    with tqdm(total=len(rows), initial=len(file.answers), unit="prompt") as bar:
        for index, output in generate(model, assistant, calls, args):
            if isinstance(output, Exception):
                tqdm.write(printable(f"Line {rows[index].line} failed ({describe(output)})."), sys.stderr)
                continue
            prompt_ids = calls[index]["input_ids"][0].tolist()
            detokenizer = Detokenizer(tokenizer, prompt_ids=prompt_ids if continues else ())
            answer = {
                "text": "".join(map(detokenizer, output)) + detokenizer.rest(),
                "finish_reason": "stop" if output[-1] in stop_tokens else "length",
                "prompt_tokens": len(prompt_ids),
                "new_tokens": len(output),
            }
            file.add(index, answer)
            num_tokens += len(output)
            bar.update()
    file.tidy()
    if num_failed := len(rows) - len(file.answers):
        raise ConfigError(f"{num_failed} of the prompts failed. The others' answers are in {args.out}.")
    seconds = time.perf_counter() - start
    say(f"{num_tokens} tokens in {seconds:.1f} s ({num_tokens / seconds:.1f} tokens/s). The answers are in {args.out}.")


def _batched(model: Any, assistant: AssistantConfig, calls: Calls, args: Namespace) -> Outputs:
    """A prompt joins the batch as soon as another has left it."""
    slots = min(len(calls), args.batch_size or default_num_seqs(ModelTraits(model)))
    max_length = max(call["input_ids"].shape[1] + call["max_new_tokens"] for call in calls.values())
    waiting = deque(calls.items())
    indices: dict[Request, int] = {}
    with standalone_engine(model, assistant, slots, max_length) as (engine, make_request):
        tqdm.write(describe_paths(engine.stats), sys.stderr)
        while waiting or indices:
            while waiting and len(indices) < slots:
                index, call = waiting.popleft()
                keywords = {name: value for name, value in call.items() if not isinstance(value, torch.Tensor)}
                try:
                    request = make_request(call["input_ids"][0].tolist(), _seed(args, index), **keywords | ONE_SEQUENCE)
                except ConfigError as error:  # it does not fit in the KV cache
                    yield index, error
                    continue
                indices[request] = index
                engine.add(request)
            for request in engine.step():
                yield indices.pop(request), request.error or request.output_ids


def _one_at_a_time(model: Any, assistant: AssistantConfig, calls: Calls, args: Namespace) -> Outputs:
    """For an encoder-decoder, whose requests cannot join a batch."""
    for index, call in calls.items():
        torch.manual_seed(_seed(args, index))
        yield index, model.generate(**call, assistant=assistant)[0, 1:].tolist()


def _seed(args: Namespace, index: int) -> int:
    """Each prompt has its own, so that its answer depends neither on the batch nor on a restart."""
    return random.Random(None if args.seed is None else f"{args.seed} {index}").getrandbits(32)


def _with_system(prompt: Prompt, system: str | None) -> Prompt:
    if not system:
        return prompt
    turns = (Message("user", prompt.content),) if isinstance(prompt.content, str) else prompt.content
    return Conversation(prompt.text, prompt.task, prompt.line, (Message("system", system), *turns))


def _digest(workload: Workload, args: Namespace) -> str:
    """Return a short name for all that decides an answer besides its prompt."""
    placement = workload.placement
    facts = workload.model, placement.dtype, placement.quantize, workload.raw, workload.settings, args.system, args.seed
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]


def _assistant(args: Namespace, saved: Any) -> AssistantConfig:
    """Prompts often start alike, so they share a prefix cache. Only `coupled` frees a sample from its batch."""
    config = settings.lasting_assistant(args, saved)
    return replace(config, verifier=config.verifier or "coupled")
