"""Time two servers that are both up, in turns: each gets the same wave of requests, one from each client.

Each SERVER is a command, as for `servers.py`. Prompts are FILE:SKIP:LIMIT. No prompt is sent to a server twice.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

from servers import ask, prompt_texts, running

from spec_plugins.cli.arguments import DEFAULT_MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs=2, metavar="SERVER")
    parser.add_argument("--prompts", nargs="+", required=True)
    parser.add_argument("--waves", nargs="+", default=["1:12", "4:4", "16:2"], metavar="CLIENTS:COUNT")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--max-characters", type=int, default=600, help="longer prompts are left out")
    args = parser.parse_args()
    texts = iter(prompt_texts(args.prompts, args.max_characters))
    with running(args.servers[0], args.model) as first, running(args.servers[1], args.model) as second:
        for level in args.waves:
            clients, count = map(int, level.split(":"))
            tokens = dict.fromkeys((first, second), 0)
            seconds = dict.fromkeys((first, second), 0.0)
            for wave in range(count):
                batch = list(islice(texts, clients))
                assert len(batch) == clients, "too few prompts"
                for server in (second, first) if wave % 2 else (first, second):
                    start = time.perf_counter()
                    with ThreadPoolExecutor(clients) as pool:
                        timings = list(pool.map(partial(ask, server, args.model, args.length), batch))
                    seconds[server] += time.perf_counter() - start
                    tokens[server] += sum(timing.tokens for timing in timings)
            before, after = (tokens[server] / seconds[server] for server in (first, second))
            print(f"{clients} clients: {before:.2f} and {after:.2f} tokens/s, {after / before:.3f}x", flush=True)


if __name__ == "__main__":
    main()
