"""Find the tokens that come next whatever the model has to say: those that a grammar forces, and a call's markup.

The engine verifies them as a draft, in the pass that reads the token before them. So they cannot change the output.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import regex

from spec_plugins.serve.fields import Json
from spec_plugins.serve.grammar import GrammarConstraint
from spec_plugins.serve.parsing.derivation import Call
from spec_plugins.serve.parsing.parser import OutputParser
from spec_plugins.serve.parsing.reader import TAG

_MAX_TOOLS = 128  # whose markup is looked for
_MAX_KEYS = 16  # of each
_STRING = "probevalue"  # the made-up value of a string
_OTHER = 73519  # and of any other type


class Fragment(NamedTuple):
    """A stretch of markup between two of a call's values."""

    text: str
    cue: str  # its start, after which the rest is likely

    @classmethod
    def of(cls, text: str) -> "Fragment":
        cue = regex.match(rf"\s*(?:{TAG}|\S\s*\S)", text)
        return cls(text, cue[0] if cue else text)

    def rest_after(self, output: str) -> str | None:
        """Return what `output` lacks of the fragment, if it ends within it. An escaped quote starts none."""
        start = max(0, len(output) - len(self.text))
        while (start := output.find(self.cue, start)) >= 0:
            if self.text.startswith(output[start:]) and output[start - 1 : start] != "\\":
                return self.text[len(output) - start :]
            start += 1
        return None


def fragments_by_tool(functions: Sequence[Json], write: Callable[[Call], str]) -> dict[str, list[Fragment]]:
    """Return the markup of a call of each function with its required arguments. `write` gives the text of a call.

    The call gets made-up values and is split at them: `{"name": "f", "arguments": {"x": "`, `", "y": `, `}}`.
    """
    by_tool = {}
    for function in functions[:_MAX_TOOLS]:
        written = write((function["name"], _example_arguments(function.get("parameters") or {}))).strip()
        if function["name"] in written:
            by_tool[function["name"]] = list(map(Fragment.of, regex.split(f"{_STRING}|{_OTHER}", written)))
    return by_tool


def _example_arguments(schema: Json) -> Json:
    """A client's schema may hold anything."""
    properties = schema.get("properties")
    required = schema.get("required")
    if not isinstance(properties, dict):
        return {}
    wanted = set(map(str, required)) if isinstance(required, list) else set()
    keys = [key for key in properties if key in wanted][:_MAX_KEYS] or list(properties)[:1]
    return {key: _STRING if _is_text(properties[key]) else _OTHER for key in keys}


def _is_text(schema: object) -> bool:
    return isinstance(schema, dict) and "string" in json.dumps(schema.get("type", "string"))


@dataclass(frozen=True)
class Scaffold:
    """Implements `Request.scaffold`."""

    output_ids: Sequence[int]  # the request's own list
    parser: OutputParser
    fragments: Mapping[str, Sequence[Fragment]]
    constraint: GrammarConstraint | None
    encode: Callable[[str], list[int]]

    def __call__(self) -> Sequence[int]:
        markup = self._next_markup()
        guess = self._tokens_of(markup) if markup else []
        return self.constraint.continuation(self.output_ids[-1], guess) if self.constraint else guess

    def _next_markup(self) -> str:
        """Return the rest of the open call's first fragment that fits, or what all calls that fit have in common."""
        if self.parser.is_reasoning:
            return ""
        if call := self.parser.open_call:
            name, text = call
            unwritten = (fragment for fragment in self.fragments.get(name, ()) if fragment.text not in text)
            return next(iter(_rests(unwritten, self.parser.text)), "")
        return os.path.commonprefix(_rests((own[0] for own in self.fragments.values()), self.parser.text))  # noqa: RUF071

    def _tokens_of(self, markup: str) -> list[int]:
        """Tokenize it after a line break, since some tokenizers put a space before the start of a text."""
        for lead in ("\n", "a"):
            lead_ids = self.encode(lead)
            ids = self.encode(lead + markup)
            if ids[: len(lead_ids)] == lead_ids:
                return ids[len(lead_ids) :]
        return []


def _rests(fragments: Iterable[Fragment], output: str) -> list[str]:
    return [rest for fragment in fragments if (rest := fragment.rest_after(output))]
