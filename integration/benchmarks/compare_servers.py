"""Time servers that are all up, in turns: each gets the same wave of requests, one from each client.

Each SERVER is NAME=COMMAND, as for `servers.py`. Prompts are FILE:SKIP:LIMIT. No prompt is sent to a server twice.
"""

import argparse
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

from servers import all_running, ask, in_turn, prompt_texts, ratios

from spec_plugins.cli.arguments import DEFAULT_MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", metavar="SERVER")
    parser.add_argument("--prompts", nargs="+", required=True)
    parser.add_argument("--waves", nargs="+", default=["1:12", "4:4", "16:2"], metavar="CLIENTS:COUNT")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--max-characters", type=int, default=600, help="longer prompts are left out")
    args = parser.parse_args()
    texts = iter(prompt_texts(args.prompts, args.max_characters))
    with all_running(args.servers, args.model) as servers:
        for level in args.waves:
            clients, count = map(int, level.split(":"))
            tokens = Counter[str]()
            seconds = dict.fromkeys(servers, 0.0)
            for wave in range(count):
                batch = list(islice(texts, clients))
                assert len(batch) == clients, "too few prompts"
                for name in in_turn(servers, wave):
                    start = time.perf_counter()
                    with ThreadPoolExecutor(clients) as pool:
                        timings = list(pool.map(partial(ask, servers[name], args.model, args.length), batch))
                    seconds[name] += time.perf_counter() - start
                    tokens[name] += sum(timing.tokens for timing in timings)
            print(f"{clients} clients, tokens/s: {ratios({name: tokens[name] / seconds[name] for name in servers})}")


if __name__ == "__main__":
    main()
