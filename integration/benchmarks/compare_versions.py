"""Time `auto` with the draft in this tree against another version of the package, greedy and interleaved.

    pip install --no-deps --target old-site OLD_CLONE
    python integration/benchmarks/compare_versions.py old-site humaneval.jsonl:8 spec_bench.jsonl:2

Each file is followed by how many prompts of each task to take. With --batch, each file's prompts run as one batch,
whose rows end after 16 tokens, 32, and so on.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import spec_plugins

MODEL, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
ROW_STEP = 16


def serve(name: str, dtype: str, draft: str, length: str) -> None:
    """Answer each line of prompts with the new tokens and the seconds. It uses only what every version has."""
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16" if dtype == "int8" else dtype)
    model = spec_plugins.enable(spec_plugins.quantize(model) if dtype == "int8" else model)
    assistant = {"drafter": "auto", "model": draft} if draft else "auto"
    for line in sys.stdin:
        chats = [[{"role": "user", "content": text}] for text in json.loads(line)]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        settings: dict[str, Any] = {"max_new_tokens": int(length), "do_sample": False}
        if len(chats) > 1:
            ends = inputs["input_ids"].shape[1] + ROW_STEP * torch.arange(1, len(chats) + 1)
            settings |= {"max_new_tokens": ROW_STEP * len(chats), "min_new_tokens": ROW_STEP * len(chats)}
            settings["stopping_criteria"] = [lambda ids, _, ends=ends: ids.shape[1] >= ends]
        with spec_plugins.record() as runs:
            start = time.perf_counter()
            model.generate(**inputs, **settings, assistant=assistant)
            seconds = time.perf_counter() - start
        print(json.dumps([runs[0].new_tokens, seconds, seconds - runs[0].seconds["prompt"]]), flush=True)


def main() -> None:
    from spec_plugins import prompts  # an old version has no such module

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("site", help="a folder in which the other version is installed")
    parser.add_argument("files", nargs="+", metavar="FILE:LIMIT")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--draft", default=DRAFT, help="empty for none")
    parser.add_argument("--dtype", default="bfloat16", help="or int8, for `quantize`")
    parser.add_argument("--new-tokens", default="128")
    parser.add_argument("--batch", action="store_true")
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()

    command, pipes = (
        [sys.executable, __file__, "serve", arguments.model, arguments.dtype, arguments.draft, arguments.new_tokens],
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
    )
    environments = {"other": os.environ | {"PYTHONPATH": arguments.site}, "this": os.environ}
    workers = {name: subprocess.Popen(command, env=env, text=True, **pipes) for name, env in environments.items()}

    def run(name: str, texts: list[str]) -> Tensor:
        print(json.dumps(texts), file=workers[name].stdin, flush=True)
        return torch.tensor(json.loads(workers[name].stdout.readline()))

    for name in workers:
        run(name, ["Say hello.", "Count to ten."][: 1 + arguments.batch])  # loads, calibrates and probes
    for path, limit in (each.rsplit(":", 1) for each in arguments.files):
        texts = [prompt.text for prompt in prompts.select(prompts.read(path), 0, int(limit))]
        totals = dict.fromkeys(workers, torch.zeros(3))
        for turn, batch in enumerate(([texts] if arguments.batch else [[text] for text in texts]) * arguments.repeats):
            for name in sorted(workers, reverse=bool(turn % 2)):
                totals[name] = totals[name] + (result := run(name, batch))
                print(name, [round(each, 2) for each in result.tolist()], file=sys.stderr)
        other, this = (each[0] / each[1:] for each in totals.values())
        print(f"{path}: {other[0]:.2f} tokens/s there, {this[0]:.2f} here.", end=" ")
        print(f"{this[0] / other[0]:.3f}x end to end, {this[1] / other[1]:.3f}x without the prefill.", flush=True)
    for worker in workers.values():
        worker.communicate()


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["serve"] else main()
