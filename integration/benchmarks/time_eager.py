"""Time `assistant="auto"` against plain `generate` on models that take the eager runner, interleaved.

    python integration/benchmarks/time_eager.py spec_bench.jsonl:20:1

The file is followed by how many prompts of each task to skip, and to take.
"""

import argparse
import time
from statistics import median
from typing import Any

import torch

import spec_plugins
from spec_plugins import prompts
from spec_plugins.loading import load_tokenizer

SAMPLED = {"do_sample": True}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "flan-t5": ("google/flan-t5-small", SAMPLED),
}
METHODS = {"plain": False, "no drafter": {"draft_tokens": 0}, "auto": "auto"}
PROMPT_CHARACTERS = 400  # so that decoding, and not the prompt's pass, takes most of the time


def compare(name: str, texts: list[str], settings: dict[str, Any], repeats: int) -> dict[str, list[float]]:
    """Return each method's seconds for each call. Every call makes the same number of tokens."""
    model = spec_plugins.enable(spec_plugins.load_model(name))
    tokenizer = load_tokenizer(name)
    seconds: dict[str, list[float]] = {method: [] for method in METHODS}
    for turn, text in enumerate([texts[0], *texts * repeats]):
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = tokenizer(text, return_tensors="pt")
        order = list(METHODS)
        for method in order[turn % len(order) :] + order[: turn % len(order)]:
            torch.manual_seed(turn)
            start = time.perf_counter()
            model.generate(**inputs, **settings, assistant=METHODS[method], pad_token_id=0)
            seconds[method].append(time.perf_counter() - start)
    return {method: calls[1:] for method, calls in seconds.items()}  # the first turn probes and calibrates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", metavar="FILE:SKIP:LIMIT")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    path, skip, limit = arguments.file.rsplit(":", 2)
    texts = [prompt.text[:PROMPT_CHARACTERS] for prompt in prompts.select(prompts.read(path), int(skip), int(limit))]
    lengths = dict.fromkeys(["max_new_tokens", "min_new_tokens"], arguments.new_tokens)
    for case in arguments.cases:
        name, settings = CASES[case]
        seconds = compare(name, texts, settings | lengths, arguments.repeats)
        plain = seconds.pop("plain")
        print(f"{name}: plain makes {len(plain) * arguments.new_tokens / sum(plain):.1f} tokens/s")
        for method, calls in seconds.items():
            ratios = [theirs / ours for theirs, ours in zip(plain, calls, strict=True)]
            print(f"  {method}: {sum(plain) / sum(calls):.2f}x in all, {median(ratios):.2f}x at the median", flush=True)


if __name__ == "__main__":
    main()
