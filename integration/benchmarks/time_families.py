"""Time what has no peer in `race.py`. Methods take turns, and each line is a ratio of their total times.

`time_families.py lora|grpo|gpt2|experts FILE:SKIP:N ...`, `time_families.py rollback MODEL`, or
`time_families.py head`.
"""

import copy
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import spec_plugins
from spec_plugins import prompts
from spec_plugins.cli.arguments import DEFAULT_MODEL
from spec_plugins.conformance.device.models import Sizes, llama, save_head
from spec_plugins.engine.standalone import standalone_engine
from spec_plugins.runner.calibration import cpu_name
from spec_plugins.runner.expert_costs import Mixture
from spec_plugins.runner.interface import ForwardBatch

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
NEW_TOKENS = 64
NO_DRAFTER = {"draft_tokens": 0}


def encoded(name: str, source: str) -> list[torch.Tensor]:
    path, skip, count = source.rsplit(":", 2)
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = [prompt.text for prompt in prompts.select(prompts.read(path), int(skip), int(count))]
    if tokenizer.chat_template:
        chat = partial(tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False)
        texts = [chat([{"role": "user", "content": text}]) for text in texts]
    return [tokenizer(text, return_tensors="pt", add_special_tokens=False).input_ids[:, -900:] for text in texts]


def race(name: str, methods: dict[str, Callable[..., Any]], sources: list[str], rows: int = 1, **settings: Any) -> None:
    """Print each method's speed against the first's."""
    settings = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "pad_token_id": 0} | settings
    for method in methods.values():
        method(torch.arange(5, 25).expand(rows, -1), **settings)
    for source in sources:
        seconds = Counter[str]()
        for index, ids in enumerate(encoded(name, source)):
            for label in list(methods)[:: 1 if index % 2 else -1]:
                start = time.perf_counter()
                methods[label](ids.expand(rows, -1), attention_mask=torch.ones_like(ids).expand(rows, -1), **settings)
                seconds[label] += time.perf_counter() - start
        first, *others = methods
        ratios = ", ".join(f"{label} {seconds[first] / seconds[label]:.2f}x" for label in others)
        print(f"{source}: {first} {seconds[first]:.1f} s; {ratios}", flush=True)


def with_lora(name: str) -> Any:
    model = get_peft_model(spec_plugins.load_model(name), LoraConfig(r=16, target_modules="all-linear"))
    for key, weight in model.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(weight, std=1e-3)
    return spec_plugins.enable(model.eval())


def lora(*sources: str) -> None:
    live = with_lora(DEFAULT_MODEL)
    merged = copy.deepcopy(live).merge_and_unload()
    methods = {"merged": merged.generate, "live": live.generate}
    race(DEFAULT_MODEL, {label: partial(call, assistant=NO_DRAFTER) for label, call in methods.items()}, list(sources))


def grpo(*sources: str) -> None:
    """As TRL calls `generate`: a model in training, each prompt 8 times, and sampling from the whole vocabulary."""
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    model = with_lora(name).train()
    methods = {label: partial(model.generate, assistant=label == "auto") for label in ("plain", "auto")}
    race(name, methods, list(sources), rows=8, do_sample=True, top_k=0, min_new_tokens=None)


def gpt2(*sources: str) -> None:
    name = "openai-community/gpt2"
    model = spec_plugins.enable(spec_plugins.load_model(name))
    assistants = {"plain": False, "no drafter": NO_DRAFTER, "auto": True}
    methods = {label: partial(model.generate, assistant=assistant) for label, assistant in assistants.items()}
    race(name, methods, list(sources), min_new_tokens=None)


def head() -> None:
    """A random EAGLE-3 head of the 1.7B's width drafts 4 tokens a round for a random target."""
    sizes = Sizes(49152, 2048, 8192, 4, 32, 8)
    model = spec_plugins.enable(llama(sizes, torch.device("cpu"), torch.bfloat16))
    seconds = Counter[bool]()
    with TemporaryDirectory() as folder:
        assistant = {"model": save_head(sizes, torch.bfloat16, Path(folder)), "draft_tokens": 4}
        for turn, is_native in enumerate((True, False, False, True) * 3):
            eagerly = patch("spec_plugins.spec_decode.call.DraftCall.head_runner", return_value=None)
            with spec_plugins.record() as runs, nullcontext() if is_native else eagerly:
                model.generate(torch.arange(5, 205)[None], max_new_tokens=24, assistant=assistant)
            seconds[is_native] += (turn > 1) * runs[0].seconds["draft"] / (runs[0].target_passes - 1) / 5
    print(f"drafting takes {1e3 * seconds[True]:.1f} ms a round natively, and {1e3 * seconds[False]:.1f} ms eagerly")


@torch.no_grad()
def rollback(name: str) -> None:
    """A pass of 4 tokens keeps 2 of them, and a pass of 1 keeps its own."""
    with standalone_engine(spec_plugins.load_model(name), NO_DRAFTER, 1) as (engine, make_request):
        request = make_request(list(range(5, 205)), max_new_tokens=1000)
        engine.add(request)
        engine.step()
        length = request.cache_length
        seconds = Counter[int]()
        for count in (1, 4) * 64:
            path = range(min(2, count))
            length += len(path)
            start = time.perf_counter()
            engine.target.forward(ForwardBatch({request.slot: [7] * count}), {})
            engine.target.commit({request.slot: path}, {request.slot: length}, 0)
            seconds[count] += time.perf_counter() - start
    print(f"a pass of 1 takes {seconds[1] / 64 * 1e3:.1f} ms, and one of 4 takes {seconds[4] / seconds[1]:.2f}x that")


@torch.no_grad()
def experts(*sources: str) -> None:
    """Count the experts that consecutive tokens of Granite's answers choose, beside what the policy expects."""
    model = spec_plugins.enable(spec_plugins.load_model(GRANITE))
    mixture = Mixture.of(model.config)
    assert mixture is not None
    shares: dict[int, list[float]] = {tokens: [] for tokens in (2, 4, 8, 16)}
    for ids in (ids for source in sources for ids in encoded(GRANITE, source)):
        sequence = model.generate(ids, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, assistant=NO_DRAFTER)
        logits = torch.stack(model(sequence, output_router_logits=True).router_logits)[:, -NEW_TOKENS:]
        chosen = torch.zeros_like(logits).scatter_(-1, logits.topk(mixture.top_k).indices, 1)
        for tokens, found in shares.items():
            found.append(chosen.unfold(1, tokens, 1).amax(-1).mean().item())
    for tokens, found in shares.items():
        print(f"{tokens} tokens read {sum(found) / len(found):.2f} of them, against {mixture.share_read(tokens):.2f}")


if __name__ == "__main__":
    print(cpu_name())
    {case.__name__: case for case in (lora, grpo, gpt2, head, rollback, experts)}[sys.argv[1]](*sys.argv[2:])
