"""Record a run of aider, which edits a small project in ten turns, and replay its requests to servers in turns.

Each SERVER is NAME=COMMAND, as for `servers.py`. `record` takes one, and needs `aider` on the path. In a replay, an
answer is greedy and may be as long as the recorded one.
"""

import argparse
import json
import os
import subprocess
import tempfile
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import openai
from servers import all_running, in_turn, ratios

MODEL = "local"
MAX_TOKENS = 700
SOURCE = '''"""A shop's stock."""


class Stock:
    def __init__(self):
        self.items = {}

    def add(self, name, count, price):
        entry = self.items.setdefault(name, {"count": 0, "price": price})
        entry["count"] += count

    def remove(self, name, count):
        self.items[name]["count"] -= count

    def value(self):
        total = 0
        for entry in self.items.values():
            total += entry["count"] * entry["price"]
        return total

    def report(self):
        for name, entry in self.items.items():
            print(name, entry["count"], entry["price"])
'''
TURNS = [
    "Make remove raise a ValueError if there are too few items.",
    "Rename value to total_value.",
    "Make report sort the items by name.",
    "Add a method count_of(name) that returns 0 for an unknown name.",
    "Make add raise a ValueError if count is negative.",
    "Use sum in total_value.",
    "Add a docstring to the class.",
    "Make remove delete an item whose count reaches zero.",
    "Add a method clear that empties the stock.",
    "Make report print the total value at the end.",
]


def record(client: openai.OpenAI, out: Path) -> None:
    class Recorder(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
            reply = client.chat.completions.create(model=MODEL, messages=messages, temperature=0, max_tokens=MAX_TOKENS)
            requests.append({"messages": messages, "max_tokens": reply.usage.completion_tokens})
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(reply.to_json().encode())

    requests: list[dict[str, object]] = []
    with HTTPServer(("127.0.0.1", 0), Recorder) as proxy, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        Path(folder, "stock.py").write_text(SOURCE)
        Path(folder, ".aider.model.metadata.json").write_text('{"openai/local": {"litellm_provider": "openai"}}')
        flags = (
            f"--openai-api-base http://127.0.0.1:{proxy.server_port}/v1 --openai-api-key none --model openai/{MODEL}"
        )
        flags += " --no-stream --no-git --no-auto-lint --yes-always --no-show-model-warnings --no-check-update"
        flags += " --no-analytics --no-show-release-notes --max-chat-history-tokens 8000"
        env = {"PATH": os.environ["PATH"], "HOME": folder, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        turns = "\n".join([*TURNS, "/exit", ""])
        subprocess.run(["aider", *flags.split(), "stock.py"], input=turns, text=True, cwd=folder, env=env, check=True)
    out.write_text(json.dumps(requests), encoding="utf-8")


def replay(servers: dict[str, openai.OpenAI], recording: Path) -> None:
    seconds = dict.fromkeys(servers, 0.0)
    counts = {name: Counter[str]() for name in servers}
    for turn, request in enumerate(json.loads(recording.read_text(encoding="utf-8"))):
        for name in in_turn(servers, turn):
            start = time.perf_counter()
            usage = servers[name].chat.completions.create(model=MODEL, temperature=0, **request).usage
            seconds[name] += (elapsed := time.perf_counter() - start)
            read = usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens
            counts[name].update(prompt=usage.prompt_tokens, read=read, output=usage.completion_tokens)
            print(f"turn {turn}, {name}: read {read}, wrote {usage.completion_tokens} in {elapsed:.1f} s", flush=True)
    print(f"Tokens: {counts}\nSeconds: {ratios(seconds)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("record", "replay"))
    parser.add_argument("recording", type=Path)
    parser.add_argument("servers", nargs="+", metavar="SERVER")
    args = parser.parse_args()
    with all_running(args.servers, MODEL) as servers:
        if args.action == "record":
            record(*servers.values(), args.recording)
        else:
            replay(servers, args.recording)


if __name__ == "__main__":
    main()
