"""Measure the server's KV cache on long prompts of random tokens. Run it with `tests` on PYTHONPATH.

memory   One request of 6,000 tokens beside 15 of 100: the memory that they take, against that of their tokens.
shared   16 clients with one system prompt of 2,000 tokens, and then `n=8`: what is computed, and what is stored.
prefill  A prompt of 6,000 tokens in the server and in one `generate`, in turns.

With --site, the server is another version's, installed in that folder. It may report only the resident memory.
"""

import argparse
import os
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any

import psutil
import torch
from serving import Server, metric, server
from transformers import AutoConfig, AutoModelForCausalLM

import spec_plugins


def tokens(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(100, 20000), k=count)


def complete(live: Server, model: str, prompt: list[int], length: int, **fields: Any) -> Any:
    """The bias keeps the answer from ending early."""
    fields |= {"max_tokens": length, "logit_bias": {"2": -100}, "seed": 0, "timeout": 3600}
    return live.client.completions.create(model=model, prompt=prompt, **fields).usage


def peak_during(live: Server, requests: list[Callable[[], Any]]) -> tuple[list[Any], str]:
    """Send the requests at once. Return their usage, and the time and the peak memory in words."""
    process = psutil.Process(live.process.pid)
    before = resident = process.memory_info().rss
    used = 0.0
    start = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = list(map(pool.submit, requests))
        while wait(replies, timeout=0.5).not_done:
            resident = max(resident, process.memory_info().rss)
            with suppress(TypeError):  # an earlier version has no such metric
                used = max(used, metric(live.url.removeprefix("http://"), 'kv_cache_bytes{state="used"}'))
    seconds = time.perf_counter() - start
    figures = f"{seconds:.1f} s, KV cache {used / 1e6:.1f} MB, resident +{(resident - before) / 1e6:.0f} MB"
    return [reply.result() for reply in replies], figures


def memory(live: Server, model: str, token_bytes: int) -> None:
    """The short requests start once the long prompt is read, so that all 16 run together."""
    long = tokens(6000, 0)
    complete(live, model, long, 1)
    prompts = [long, *(tokens(100, seed) for seed in range(1, 16))]
    _, figures = peak_during(live, [partial(complete, live, model, prompt, 64) for prompt in prompts])
    held = sum(len(prompt) + 64 for prompt in prompts)
    print(f"memory: {figures}; their tokens take {held * token_bytes / 1e6:.1f} MB at most")


def shared(live: Server, model: str, token_bytes: int) -> None:
    system = tokens(2000, 0)
    usages, figures = peak_during(
        live, [partial(complete, live, model, system + tokens(20, seed), 48) for seed in range(1, 17)]
    )
    computed = sum(usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens for usage in usages)
    print(f"16 clients: {figures}; {computed} tokens computed; the system prompt is {2000 * token_bytes / 1e6:.1f} MB")
    _, figures = peak_during(live, [partial(complete, live, model, tokens(2000, 17), 48, n=8)])
    print(f"n=8: {figures}")


def prefill(live: Server, model: str, token_bytes: int) -> None:
    target = spec_plugins.enable(AutoModelForCausalLM.from_pretrained(model), {"draft_tokens": 0})
    methods: dict[str, Callable[[list[int]], Any]] = {
        "server": lambda prompt: complete(live, model, prompt, 1),
        "generate": lambda prompt: target.generate(torch.tensor([prompt]), max_new_tokens=1),
    }
    seconds = dict.fromkeys(methods, 0.0)
    for seed, name in enumerate(["server", "generate", "server", "generate", "generate", "server"]):
        start = time.perf_counter()
        methods[name](tokens(6000 if seed > 1 else 50, seed))  # the first of each warms up
        seconds[name] += (time.perf_counter() - start) / 2 if seed > 1 else 0
    print(f"prefill: {seconds['server']:.1f} s in the server, and {seconds['generate']:.1f} s in generate")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cases = {case.__name__: case for case in (memory, shared, prefill)}
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--site")
    args = parser.parse_args()
    config = AutoConfig.from_pretrained(args.model)
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * config.dtype.itemsize
    env = os.environ | {"PYTHONPATH": args.site, "PYTHONSAFEPATH": "1"} if args.site else None
    for name in args.cases:
        with server("--model", args.model, "--assistant", "ngram", env=env) as live:
            complete(live, args.model, tokens(300, 99), 8)  # compiles the kernels, and touches the weights
            cases[name](live, args.model, token_bytes)


if __name__ == "__main__":
    main()
