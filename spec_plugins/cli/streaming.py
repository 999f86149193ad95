"""Print an answer as it comes, with each token's origin if that is asked for."""

import os
import sys
from collections.abc import Sequence
from typing import Any, TextIO, get_args

from spec_plugins.stats import Origin, Speculation, describe_paths
from spec_plugins.utils.detokenizer import Detokenizer
from spec_plugins.utils.terminal import printable, say

# The underlines show on spaces, and to those who cannot tell the colours apart.
_COLOURS = {"accepted": "32", "recovered": "4;31", "bonus": "1;4;34"}


class Printer:
    """A streamer for one row. A piped stdout gets the bare answer, and the marked answer then goes to stderr."""

    def __init__(
        self,
        tokenizer: Any,
        runs: Sequence[Speculation],
        show_drafts: bool,
        continued_ids: Sequence[int] = (),
        announces: bool = True,
    ) -> None:
        """`runs` is the list from `record()`. It gains the call's stats as the call starts, unless it decodes plainly.

        `continued_ids` holds the prompt's ids if the answer continues the prompt's text. If it `announces`, it names
        the runner and the drafters before the first token.
        """
        self._detokenizer = Detokenizer(tokenizer, prompt_ids=continued_ids)
        self._runs = runs
        self._announces = announces
        self._show_drafts = show_drafts
        self._live = show_drafts and sys.stdout.isatty()
        self._seen: list[tuple[str, Origin]] = []
        self._past_prompt = False

    def put(self, tokens: Any) -> None:
        if self._past_prompt:
            if self._announces and self._runs and not self._seen:
                say(describe_paths(self._runs[0]))
            text = self._detokenizer(int(tokens))
            origin = self._runs[0].origins[0][len(self._seen)] if self._runs else "plain"
            self._add(text, origin)
        self._past_prompt = True

    def end(self) -> None:
        self._add(self._detokenizer.rest(), self._seen[-1][1] if self._seen else "plain")
        print(flush=True)
        if self._show_drafts:
            if not self._live:
                print("".join(_marked(text, origin, sys.stderr) for text, origin in self._seen), file=sys.stderr)
            print("key:", *(_marked(origin, origin, sys.stderr) for origin in get_args(Origin)), file=sys.stderr)

    def _add(self, text: str, origin: Origin) -> None:
        self._seen.append((text, origin))
        if self._live:
            text = _marked(text, origin, sys.stdout)
        elif sys.stdout.isatty():
            text = printable(text)
        else:  # a file keeps its line ends
            text = "\r".join(map(printable, text.split("\r")))
        print(text, end="", flush=True)


def _marked(text: str, origin: Origin, stream: TextIO) -> str:
    text = printable(text)
    if not text:
        return ""
    if stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        return f"\x1b[{_COLOURS[origin]}m{text}\x1b[0m" if origin in _COLOURS else text
    return text if origin == "accepted" else f"[{origin[0]}:{text}]"


def summary(new_tokens: int, seconds: float, stats: Speculation | None) -> str:
    setup = stats.seconds["setup"] if stats else 0.0
    seconds -= setup
    line = f"{new_tokens} tokens in {seconds:.1f} s ({new_tokens / seconds:.1f} tokens/s)"
    if stats is None:
        return f"{line} | plain decoding"
    line += (
        f" | {stats.tokens_per_pass:.2f} tokens per target pass"
        f" | {stats.accepted} of {stats.drafted} drafts accepted ({stats.acceptance_rate:.0%})"
        f" | {setup:.1f} s to set up the drafter"
    )
    if stats.cached_tokens:
        line += f" | {stats.cached_tokens} prompt tokens cached"
    return line
