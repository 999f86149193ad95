"""The rows of a JSON file: the items of its one array, or its values in turn, as in JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from spec_plugins.errors import ConfigError
from spec_plugins.prompts.conversations import is_conversation
from spec_plugins.prompts.layouts import Row

_decode = json.JSONDecoder().raw_decode
_TOKEN = re.compile(r"[^\s\ufeff]")  # files joined with `cat` keep their byte-order marks
_ITEM = re.compile(r"[^\s,]")
_OPENING = re.compile(r'(?:\[\s*)+(?:\{\s*)?"|\{\s*"|\[{8}')


class _Value(NamedTuple):
    value: Any
    start: int


def is_json(text: str) -> bool:
    """Whether the text is evidently JSON, valid or broken, and not a prompt that begins by quoting some."""
    text = text.lstrip()
    if text.startswith('{"'):
        return True
    if not _OPENING.match(text):
        return False
    try:
        _, end = _decode(text)
    except json.JSONDecodeError as error:
        first_line, _, later_lines = text.rstrip().partition("\n")
        return error.lineno > 1 or not later_lines or first_line.rstrip().endswith(("]", "}"))
    except (RecursionError, ValueError):
        return True
    rest = text[end:].lstrip()
    return not rest or "\n" in text[:end] or bool(_OPENING.match(rest))


def read(text: str, path: str | Path) -> Iterator[Row]:
    values = list(_values(text, path))
    is_array = len(values) == 1 and isinstance(values[0].value, list) and not is_conversation(values[0].value)
    rows = _items(text, values[0].start) if is_array else values
    line = 1
    previous_start = 0
    for number, (value, start) in enumerate(rows, 1):
        line += text.count("\n", previous_start, start)
        previous_start = start
        yield Row(value, line, number if is_array else None)


def _values(text: str, path: str | Path) -> Iterator[_Value]:
    end = 0
    while token := _TOKEN.search(text, end):
        try:
            value, end = _decode(text, token.start())
        except (RecursionError, ValueError) as error:
            line = text.count("\n", 0, token.start()) + 1
            raise ConfigError(f"{path}, {_fault(error, line)}") from error
        yield _Value(value, token.start())


def _items(text: str, bracket: int) -> Iterator[_Value]:
    """Decode the items of a valid array one by one, since `json` does not say where each starts."""
    end = bracket + 1
    while (token := _ITEM.search(text, end)) and token.group() != "]":
        value, end = _decode(text, token.start())
        yield _Value(value, token.start())


def _fault(error: Exception, line: int) -> str:
    if isinstance(error, json.JSONDecodeError):
        begun = f", in the value that starts on line {line}" if error.lineno != line else ""
        return f"line {error.lineno}: Not valid JSON at column {error.colno}{begun}: {error.msg.removesuffix(' at')}."
    cause = "is nested too deep" if isinstance(error, RecursionError) else "has a number that is too long"
    return f"line {line}: The JSON {cause}."
