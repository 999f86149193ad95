"""Time servers of OpenAI's API, one after another: greedy, streamed, with every client sending at once.

Each SERVER is NAME=COMMAND, with {port} where the port goes. Prompts are FILE:SKIP:LIMIT, as for `race.py`. Each level
of load takes prompts of its own, so that a prefix cache spares only the chat template's start.
"""

import argparse
import json
import shlex
import socket
import subprocess
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple, TypeVar

import openai

from spec_plugins import prompts
from spec_plugins.cli.arguments import DEFAULT_MODEL

T = TypeVar("T")

WARM_UP = "Count from one to fifty, in words."
MIN_REQUESTS = 4  # at a level: one client sends so many in turn


class Timing(NamedTuple):
    first_token: float  # seconds from the request
    total: float
    tokens: int
    text: str


@contextmanager
def running(command: str, model: str) -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    http = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, http_client=http)
    with subprocess.Popen(shlex.split(command.replace("{port}", str(port)))) as process:
        try:
            while process.poll() is None:
                try:
                    ask(client, model, 16, WARM_UP)
                    break
                except (openai.APIConnectionError, openai.InternalServerError):
                    time.sleep(0.5)
            yield client
        finally:
            process.terminate()


@contextmanager
def all_running(servers: list[str], model: str) -> Iterator[dict[str, openai.OpenAI]]:
    with ExitStack() as stack:
        named = (server.split("=", 1) for server in servers)
        yield {name: stack.enter_context(running(command, model)) for name, command in named}


def in_turn(methods: Iterable[T], turn: int) -> list[T]:
    """Return the methods with another one first in each turn."""
    order = list(methods)
    return order[turn % len(order) :] + order[: turn % len(order)]


def ratios(figures: dict[str, float]) -> str:
    first = next(iter(figures.values()))
    return "; ".join(f"{name} {figure:.1f} ({figure / first:.3f}x)" for name, figure in figures.items())


def ask(client: openai.OpenAI, model: str, length: int, prompt: str) -> Timing:
    start, first, text, tokens = time.perf_counter(), 0.0, "", 0
    settings = {"temperature": 0, "max_tokens": length, "stream": True, "stream_options": {"include_usage": True}}
    for chunk in client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": prompt}], **settings
    ):
        text += "".join(choice.delta.content or "" for choice in chunk.choices)
        first = first or (time.perf_counter() - start if text else 0.0)
        tokens = chunk.usage.completion_tokens if chunk.usage else tokens
    return Timing(first, time.perf_counter() - start, tokens, text)


def prompt_texts(sources: list[str], max_characters: int) -> list[str]:
    """Return the prompts of the files and of their tasks in turns."""
    files = []
    for path, skip, limit in (each.rsplit(":", 2) for each in sources):
        chosen = prompts.select(prompts.read(path), int(skip), int(limit))
        by_turn = sorted(chosen, key=lambda prompt: [each for each in chosen if each.task == prompt.task].index(prompt))
        files.append([prompt.text for prompt in by_turn if len(prompt.text) <= max_characters])
    return [text for turn in zip(*files, strict=False) for text in turn]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="gains a line of JSON for each server and level")
    parser.add_argument("--prompts", nargs="+", required=True)
    parser.add_argument("--servers", nargs="+", required=True)
    parser.add_argument("--clients", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--max-characters", type=int, default=600, help="longer prompts are left out")
    args = parser.parse_args()
    for name, command in (each.split("=", 1) for each in args.servers):
        texts = iter(prompt_texts(args.prompts, args.max_characters))
        with running(command, args.model) as client:
            for clients in args.clients:
                batch, start = list(islice(texts, max(MIN_REQUESTS, clients))), time.perf_counter()
                with ThreadPoolExecutor(clients) as pool:
                    timings = list(pool.map(partial(ask, client, args.model, args.length), batch))
                row = {
                    "server": name,
                    "clients": clients,
                    "requests": len(timings),
                    "first_token": round(median(each.first_token for each in timings), 2),
                    "each_client": round(mean(each.tokens / each.total for each in timings), 2),
                    "in_all": round(sum(each.tokens for each in timings) / (time.perf_counter() - start), 2),
                }
                print(row, flush=True)
                with args.out.open("a") as file:
                    print(json.dumps(row | {"timings": timings}), file=file)


if __name__ == "__main__":
    main()
