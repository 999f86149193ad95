"""The process of a schema's trial: `python schema_compiler.py SECONDS < grammar`. It imports no torch."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import llguidance

_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # well under that of the server's threads, so that what fits here fits there


def compile_within_limits(grammar: str, seconds: float) -> None:
    """The operating system kills the process if it exceeds its limit of memory or CPU time."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
        signal.setitimer(signal.ITIMER_PROF, seconds)
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_first_mask, grammar).result()


def _first_mask(grammar: str) -> None:
    llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    compile_within_limits(sys.stdin.read(), float(sys.argv[1]))
