"""Keep text from a model, a file or a plugin from acting on the terminal."""

import sys

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """`text` with its control characters spelled out."""
    return text.translate(_CONTROLS)


def say(text: str) -> None:
    """Print a notice to standard error."""
    print(printable(text), file=sys.stderr, flush=True)
