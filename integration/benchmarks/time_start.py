"""Time `spec-plugins generate` to its first token against the imports alone, and give its peak memory.

    time_start.py MODEL [more arguments of the command]

The two alternate, after one start that fills the caches. For POSIX systems.
"""

import os
import statistics
import subprocess
import sys
import time

ROUNDS = 5
IMPORTS = "import torch; from transformers import LlamaForCausalLM; print()"


def run(*arguments: str) -> tuple[float, float]:
    """Return the seconds to the first byte of output, and the peak of resident megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-u", *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert process.stdout is not None
    process.stdout.read(1)
    seconds = time.perf_counter() - start
    process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(arguments)} failed.")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    command = "-m", "spec_plugins", "generate", "--max-new-tokens", "16", "--model", *sys.argv[1:], "Count to twenty."
    print(f"The first start takes {run(*command)[0]:.1f} s")
    imports, starts = zip(*((run("-c", IMPORTS), run(*command)) for _ in range(ROUNDS)), strict=True)
    for name, runs in (("The imports", imports), ("The command", starts)):
        seconds, peaks = zip(*runs, strict=True)
        print(f"{name}: a median of {statistics.median(seconds):.2f} s, and a peak of {max(peaks):,.0f} MB")


if __name__ == "__main__":
    main()
