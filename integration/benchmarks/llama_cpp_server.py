"""llama.cpp's server as a method of `race.py`: greedy, on token ids, with no cache between requests."""

import json
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import torch

# From a batch of prompts and a length, to each one's new tokens and the seconds that the prompts' pass took.
Method = Callable[[list[list[int]], int], tuple[list[list[int]], float]]

_fetch = build_opener(ProxyHandler({})).open


@contextmanager
def server(command: list[str], context: int = 2048) -> Iterator[Method]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -t {torch.get_num_threads()} -c {context} -np 1 --cache-ram 0 -lv 1"
    url = f"http://127.0.0.1:{port}"

    def complete(prompts: list[list[int]], length: int) -> tuple[list[list[int]], float]:
        (ids,), settings = prompts, {"temperature": 0, "top_k": 1, "cache_prompt": False, "return_tokens": True}
        body = json.dumps({"prompt": ids, "n_predict": length, **settings}).encode()
        reply = json.load(_fetch(Request(f"{url}/completion", body)))
        return [reply["tokens"]], reply["timings"]["prompt_ms"] / 1e3

    with subprocess.Popen([*command, *flags.split()]) as process:
        try:
            while not _is_up(url):
                if process.poll() is not None:
                    raise SystemExit(f"{command[0]} ended with status {process.returncode}.")
                time.sleep(0.2)
            yield complete
        finally:
            process.terminate()


def _is_up(url: str) -> bool:
    with suppress(URLError), _fetch(f"{url}/health"):
        return True
    return False
