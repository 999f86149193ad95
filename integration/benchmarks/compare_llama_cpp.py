"""Time llama.cpp's server and this package on the same token ids, greedy and interleaved.

python integration/benchmarks/compare_llama_cpp.py LLAMA_SERVER TARGET.gguf DRAFT.gguf PROMPTS:N... [--quantize]
"""

import argparse
import json
import socket
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import spec_plugins
from spec_plugins import prompts
from spec_plugins.cli.arguments import DEFAULT_DRAFT, DEFAULT_MODEL

NEW_TOKENS = 64
DRAFTS = {
    "its default draft": "--spec-type draft-simple",
    "a tuned draft": "--spec-type ngram-simple,draft-simple --spec-draft-n-max 15 --spec-draft-p-min 0.5",
}

# From a prompt's ids and a length, to the number of new tokens and the seconds that the prompt's pass took.
Method = Callable[[list[int], int], tuple[int, float]]

fetch = build_opener(ProxyHandler({})).open


@contextmanager
def server(command: list[str]) -> Iterator[Method]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -t {torch.get_num_threads()} -c 2048 -np 1 --cache-ram 0 -lv 1"
    url = f"http://127.0.0.1:{port}"

    def complete(ids: list[int], length: int) -> tuple[int, float]:
        body = {"prompt": ids, "n_predict": length, "temperature": 0, "top_k": 1, "cache_prompt": False}
        timings = json.load(fetch(Request(f"{url}/completion", json.dumps(body).encode())))["timings"]
        return timings["predicted_n"], timings["prompt_ms"] / 1e3

    with subprocess.Popen([*command, *flags.split()]) as process:
        try:
            while not is_up(url):
                if process.poll() is not None:
                    raise SystemExit(f"{command[0]} ended with status {process.returncode}.")
                time.sleep(0.2)
            yield complete
        finally:
            process.terminate()


def is_up(url: str) -> bool:
    with suppress(URLError), fetch(f"{url}/health"):
        return True
    return False


def ours(model: Any, assistant: dict[str, Any], ids: list[int], length: int) -> tuple[int, float]:
    inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
    with spec_plugins.record() as runs:
        model.generate(**inputs, assistant=assistant, max_new_tokens=length, do_sample=False)
    return runs[0].new_tokens, runs[0].seconds["prompt"]


def compare(methods: dict[str, Method], rows: list[list[int]]) -> None:
    names, runs = list(methods), defaultdict(list)
    for index, ids in enumerate(rows):
        turn = index % len(names)
        for name in names[turn:] + names[:turn]:
            start = time.perf_counter()
            runs[name].append((*methods[name](ids, NEW_TOKENS), time.perf_counter() - start))
    for name in names:
        tokens, reading, seconds = map(sum, zip(*runs[name], strict=True))
        print(
            f"  {name:32}{tokens / seconds:6.2f} tokens/s end to end, {tokens / (seconds - reading):6.2f} without "
            f"the prompt, {sum(map(len, rows)) / reading:4.0f} prompt tokens/s, {tokens} tokens",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("server", "target", "draft"):
        parser.add_argument(name)
    parser.add_argument("prompts", nargs="+", help="a file, a colon, and how many prompts to take of each task")
    parser.add_argument("--quantize", action="store_true", help="round this package's target to 8 bits")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = spec_plugins.enable(AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL))
    if args.quantize:
        spec_plugins.quantize(model)

    def encode(text: str) -> list[int]:
        chat = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]

    with ExitStack() as stack:
        plain = [args.server, "-m", args.target]
        methods = {"llama.cpp": stack.enter_context(server(plain))}
        for name, flags in DRAFTS.items():
            methods[f"llama.cpp, {name}"] = stack.enter_context(server([*plain, "-md", args.draft, *flags.split()]))
        methods["ours, no drafter"] = partial(ours, model, {"drafter": "ngram", "draft_tokens": 0})
        methods["ours, auto with the draft"] = partial(ours, model, {"drafter": "auto", "model": DEFAULT_DRAFT})
        for method in methods.values():
            method(encode("Count from one to twenty."), 6)
        for path, _, limit in (each.rpartition(":") for each in args.prompts):
            print(path)
            compare(methods, [encode(each.text) for each in prompts.select(prompts.read(path), 0, int(limit))])


if __name__ == "__main__":
    main()
