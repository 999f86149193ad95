"""Time a long prompt's first token on a server with --prefix-cache-dir: cold, and after each of two restarts.

COMMAND is as for `servers.py`, and gains that flag. Before the second restart, the files leave the page cache.
"""

import argparse
import inspect
import os
import tempfile
import time
import warnings
from pathlib import Path

from servers import running


def forget(folder: str) -> None:
    os.sync()
    for path in Path(folder).rglob("*.kv"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command")
    parser.add_argument("--tokens", type=int, default=6000)
    args = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)  # the openai client says so of /v1/completions
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        for name in ("cold", "restarted", "restarted, and read from the disk"):
            if len(runs) == 2:
                forget(folder)
            with running(f"{args.command} --served-model-name local --prefix-cache-dir {folder}", "local") as client:
                body = {"prompt": inspect.getsource(argparse)[: 8 * args.tokens]}
                ids = client.post(str(client.base_url.join("/tokenize")), body=body, cast_to=object)["tokens"]
                settings = {"temperature": 0, "max_tokens": 16, "logprobs": 20, "stream": True}
                start = time.perf_counter()
                chunks = client.completions.create(model="local", prompt=ids[: args.tokens], **settings)
                arrivals = [(time.perf_counter() - start, chunk.choices) for chunk in chunks]
            runs.append((arrivals[0][0], [choices for _, choices in arrivals]))
            share = runs[-1][0] / runs[0][0]
            print(f"{name}: {runs[-1][0]:.2f} s, {share:.1%} of cold; equal logprobs: {runs[-1][1] == runs[0][1]}")


if __name__ == "__main__":
    main()
