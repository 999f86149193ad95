"""Send a server many requests from 16 clients, some bad and some cut off. Check each reply, and the server's memory.

The server's KV cache is too small for the load, so requests wait and are preempted.

Run it with `tests` on PYTHONPATH. With no --model it serves a tiny random one, which drafts for itself.
"""

import argparse
import json
import random
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from http.client import HTTPConnection
from typing import Any

import psutil
from serving import metric, save_chat_model, server

CLIENTS, KINDS, SAMPLES = 16, 100, 8
WORDS = ["the", "a", "cat", "river", "counts", "sings", "why", "does", "red", "seven", "under", "slowly"]
BAD = ["{", "[]", '{"messages": []}', '{"assistant": "ngram"}', '{"messages": [{"role": "user"}], "n": 99}']
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}
EXTRAS: list[dict[str, Any]] = [
    {},
    {"n": 2},
    {"stop": ["e"]},
    {"frequency_penalty": 0.5},
    {"prediction": {"type": "content", "content": "the cat counts seven"}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
]


def body(kind: int) -> dict[str, Any]:
    rng = random.Random(kind)
    text = " ".join(WORDS[: rng.choice([0, 8])] + rng.choices(WORDS, k=rng.randint(1, 12)))
    settings = {"temperature": rng.choice([0, 1]), "seed": kind, "max_tokens": rng.randint(1, 64), "stream": True}
    return {"messages": [{"role": "user", "content": text}], "logprobs": True, **settings, **rng.choice(EXTRAS)}


def post(address: str, text: str, max_lines: int | None = None) -> tuple[int, list[Any]]:
    """Return the status, and the chunks' choices in the order of their indices. It hangs up after `max_lines`."""
    with closing(HTTPConnection(address, timeout=600)) as connection:
        connection.request("POST", "/v1/chat/completions", text)
        if max_lines == 0:
            return 0, []
        with connection.getresponse() as response:
            lines = response.readlines() if max_lines is None else [response.readline() for _ in range(max_lines)]
    choices = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith(b"data: {")]
    return response.status, sorted(choices, key=lambda choice: choice["index"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--share", type=float, default=0.25, help="of the KV memory that the load wants at its peak")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        name = args.model or save_chat_model(folder)
        flags = ["--model", name] + ([] if args.model else ["--assistant", name, "--draft-tokens", "3"])
        with server(*flags, "--prefix-cache-gb", 0, "--draft-tokens", 0) as live:
            alone = [post(live.url.removeprefix("http://"), json.dumps(body(kind))) for kind in range(KINDS)]
        flags += ["--prefix-cache-gb", 0.02 if args.model else 0.001, "--prefill-chunk", 16]
        with server(*flags, "--prefix-cache-gb", 0) as live, ThreadPoolExecutor(CLIENTS) as pool:
            address = live.url.removeprefix("http://")
            replies = [pool.submit(post, address, json.dumps(body(kind))) for kind in range(KINDS)]
            wanted_bytes = 0.0
            while wait(replies, timeout=0.05).not_done:
                wanted_bytes = max(wanted_bytes, metric(address, 'kv_cache_bytes{state="used"}'))
        with server(*flags, "--kv-cache-gb", args.share * wanted_bytes / 2**30) as live:
            address, memory = live.url.removeprefix("http://"), []

            def one(index: int) -> str:
                rng = random.Random(index)
                if (index + 1) % (args.requests // SAMPLES) == 0:
                    memory.append(psutil.Process(live.process.pid).memory_info().rss >> 20)
                kind, fate = rng.randrange(KINDS), rng.random()
                if fate < 0.1:
                    return "refused" if post(address, rng.choice(BAD))[0] == 400 else "NOT REFUSED"
                if fate < 0.3:
                    post(address, json.dumps(body(kind)), max_lines=rng.randrange(6))
                    return "cut off"
                return "equal" if post(address, json.dumps(body(kind))) == alone[kind] else "DIFFERENT"

            with ThreadPoolExecutor(CLIENTS) as pool:
                outcomes = Counter(pool.map(one, range(args.requests)))
            print(f"The load wants {wanted_bytes:.0f} bytes. Preemptions: {metric(address, 'preemptions_total'):.0f}")
    print(dict(outcomes), f"resident MB: {memory}", "".join(line for line in live.log if "Error" in line), sep="\n")
    raise SystemExit(any(map(str.isupper, outcomes)) or {status for status, _ in alone} != {200})


if __name__ == "__main__":
    main()
