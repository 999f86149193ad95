"""Time the decoding of edits that quote their prompt, with the file as a `prediction` and without, in turns.

Each SERVER is NAME=COMMAND, as for `servers.py`. Each edit renames a function of Python's own library. With --call,
the file comes numbered, as an agent reads it, and the answer is a call of a tool, which has no prediction.
"""

import argparse
import inspect
import time
from collections import Counter
from importlib import import_module
from itertools import product
from typing import Any

from servers import all_running, in_turn

FUNCTIONS = ["shlex.quote", "glob.escape", "colorsys.rgb_to_hsv", "string.capwords"]
FUNCTIONS += ["fnmatch.filter", "textwrap.indent", "linecache.getlines", "copy.copy", "calendar.monthrange"]
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}, "content": {"type": "string"}}}
PARAMETERS |= {"required": ["path", "content"], "additionalProperties": False}
WRITE = {"type": "function", "function": {"name": "write", "description": "Write a file.", "parameters": PARAMETERS}}


def requests_for(path: str, as_call: bool) -> dict[str, dict[str, Any]]:
    module, name = path.split(".")
    source = inspect.getsource(getattr(import_module(module), name))
    task = f"Rename the function to {name}_v2, and change nothing else."
    if as_call:
        listing = "".join(f"{number:6}\t{line}" for number, line in enumerate(source.splitlines(keepends=True), 1))
        messages = [{"role": "user", "content": f"This is a.py:\n{listing}\n{task} Write the whole file back."}]
        return {"call": {"messages": messages, "tools": [WRITE], "tool_choice": "required", "reasoning_effort": "none"}}
    plain = {"messages": [{"role": "user", "content": f"```python\n{source}```\n{task} Answer with the whole code."}]}
    return {"quoted": plain, "predicted": plain | {"prediction": {"type": "content", "content": source}}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", metavar="SERVER")
    parser.add_argument("--call", action="store_true")
    parser.add_argument("--functions", nargs="+", default=FUNCTIONS)
    args = parser.parse_args()
    totals: dict[tuple[str, str], Counter[str]] = {}
    with all_running(args.servers, "local") as servers:
        for turn, path in enumerate(args.functions):
            requests = requests_for(path, args.call)
            for name, kind in in_turn(product(servers, requests), turn):
                settings = {"temperature": 0, "max_tokens": 300, "stream_options": {"include_usage": True}}
                chunks = servers[name].chat.completions.create(model="local", stream=True, **settings, **requests[kind])
                arrivals = [(time.perf_counter(), chunk.usage) for chunk in chunks]
                usage = arrivals[-1][1]
                total = totals.setdefault((name, kind), Counter())
                total.update(tokens=usage.completion_tokens - 1, seconds=arrivals[-1][0] - arrivals[0][0])
                total.update(passes=getattr(usage, "speculation", {}).get("target_passes", 0))
    for (name, kind), total in totals.items():
        print(f"{name}, {kind}: {total['tokens'] / total['seconds']:.1f} tokens/s, {dict(total)}")


if __name__ == "__main__":
    main()
