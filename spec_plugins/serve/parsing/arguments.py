"""Read a call's arguments in each notation, and write them as JSON while they arrive."""

import ast
import json
import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import regex

from spec_plugins.serve.parsing.reader import SPACE, MalformedError, Reader, Reading, Sink

MAX_DEPTH = 64  # of nested values, and of a schema's references

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_PYTHON_LITERALS = {"True": True, "False": False, "None": None}
_MAX_PYTHON_LENGTH = 10_000
# How a value of each type can start. A string that starts otherwise can be streamed at once.
_STARTS = {
    "null": r"null|None",
    "boolean": r"[Tt]rue|[Ff]alse",
    "integer": r"-?\d",
    "number": r"-?\d",
    "array": r"\[",
    "object": r"\{",
}
ANY_TYPE = frozenset({"string", *_STARTS})


def load_json(text: str) -> Any:
    """Raises ValueError for all that a client could not parse, NaN included."""

    def finite(number: str) -> float:
        value = float(number)
        if not math.isfinite(value):
            raise ValueError(f"{number} is no JSON number.")
        return value

    try:
        return json.loads(text, parse_constant=finite, parse_float=finite)
    except RecursionError as error:
        raise ValueError("The value is nested too deeply.") from error


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def read_json(reader: Reader, sink: Sink, stops: str) -> Reading[None]:
    """Pass on JSON text up to the first of `stops` that is in no string or bracket. Leave that character unread."""
    depth = 0
    while True:
        match = yield from reader.expect_later(r"[^\s\w.:+-]", sink)
        character = match[0]
        if not depth and character in stops:
            reader.position = match.start()
            return
        depth += (character in "[{") - (character in "]}")
        if depth < 0 or character not in '[]{},"':
            reader.position = match.start()
            raise MalformedError
        sink(character)
        if character == '"':
            yield from _read_json_string(reader, sink)


def _read_json_string(reader: Reader, sink: Sink) -> Reading[None]:
    """Models sometimes write a raw line break in a string, which JSON forbids. So escape it."""
    while True:
        match = yield from reader.expect_later(r'(?s)\\.|["\x00-\x1f]', sink)
        sink(_escaped(match[0]) if match[0] < " " else match[0])
        if match[0] == '"':
            return


def read_bare_members(reader: Reader, sink: Sink, quote: str, depth: int = 0) -> Reading[None]:
    """Read an object after its opening brace, where keys are bare and strings lie unescaped between two `quote`s."""
    closes = yield from reader.match(SPACE + r"\}")
    while not closes:
        # A key may hold colons, so it ends at the first one that a value follows.
        value_start = rf"{regex.escape(quote)}|[{{\[\"]|[^\s:,{{}}\[<][^:,{{}}<]{{0,256}}[,}}]"
        key = yield from reader.expect(rf"{SPACE}([^:{{}}]{{1,256}}(?::[^:,{{}}]{{1,256}})*?):{SPACE}({value_start})")
        reader.position = key.start(2)
        sink(to_json(key[1].strip().removeprefix(quote).removesuffix(quote).strip('"')) + ": ")
        yield from _read_bare_value(reader, sink, quote, depth)
        separator = yield from reader.expect(SPACE + r"([,}])")
        closes = separator if separator[1] == "}" else None
        sink("" if closes else ", ")


def _read_bare_value(reader: Reader, sink: Sink, quote: str, depth: int) -> Reading[None]:
    if depth > MAX_DEPTH:
        raise MalformedError
    if (yield from reader.match(SPACE + regex.escape(quote))):
        sink('"')
        yield from reader.expect_later(regex.escape(quote), lambda text: sink(_escaped(text)))
        sink('"')
    elif (yield from reader.match(SPACE + r"\{")):
        sink("{")
        yield from read_bare_members(reader, sink, quote, depth + 1)
        sink("}")
    elif (yield from reader.match(SPACE + r"\[")):
        sink("[")
        while not (yield from reader.match(SPACE + r"\]")):
            if (yield from reader.match(SPACE + ",")):
                sink(", ")
            yield from _read_bare_value(reader, sink, quote, depth + 1)
        sink("]")
    else:
        pieces: list[str] = []
        yield from read_json(reader, pieces.append, stops=",]}")
        text = "".join(pieces).strip()
        if not text:
            raise MalformedError
        sink(_typed_json(text, ANY_TYPE))


class UnquotedValue:
    """Takes a value that is written without quotes, so that only its allowed `types` tell 12 from "12"."""

    def __init__(self, types: frozenset[str], sink: Sink) -> None:
        self._types = types
        self._sink = sink
        self._other_starts = "|".join(_STARTS[name] for name in sorted(types & _STARTS.keys()))
        self._held: str | None = ""  # None once it is known to be a string, which is streamed

    def add(self, text: str) -> None:
        if self._held is None:
            self._sink(_escaped(text))
            return
        self._held += text
        if self._is_string(self._held):
            self._sink('"' + _escaped(self._held))
            self._held = None

    def end(self) -> None:
        self._sink('"' if self._held is None else _typed_json(self._held, self._types))

    def _is_string(self, start: str) -> bool:
        if "string" not in self._types:
            return False
        return not (self._other_starts and regex.match(self._other_starts, start, partial=True))


def allowed_types(schema: Any, root: Mapping[str, Any]) -> frozenset[str]:
    """Return the JSON types that a value of `schema` may have. `root` is what its references point into."""
    types: set[str] = set()
    for part in _alternatives(schema, root):
        declared = part.get("type")
        types.update(name for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str))
        choices = [part["const"]] if "const" in part else part.get("enum")
        if isinstance(choices, list):
            types.update(map(_type_name, choices))
        if part.get("nullable") is True:
            types.add("null")
    return frozenset(types) & ANY_TYPE or ANY_TYPE


def member_schemas(root: Mapping[str, Any], key: str) -> list[Any]:
    """Return each schema that `root` may hold the member `key` of an object to."""
    schemas = []
    for part in _alternatives(root, root):
        properties = part.get("properties")
        is_named = isinstance(properties, Mapping) and key in properties
        schemas.append(part["properties"][key] if is_named else part.get("additionalProperties"))
    return schemas


def _alternatives(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return `schema`, and each that it refers to or combines, once."""
    seen: dict[int, Mapping[str, Any]] = {}
    pending = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, Mapping) and id(part) not in seen:
            seen[id(part)] = part
            pending += [part.get("anyOf"), part.get("oneOf"), part.get("allOf"), _referred(part.get("$ref"), root)]
    return list(seen.values())


def _referred(reference: Any, root: Any) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    for name in reference.split("/")[1:MAX_DEPTH]:
        root = root.get(name) if isinstance(root, Mapping) else None
    return root


def _typed_json(text: str, types: frozenset[str]) -> str:
    """Return the value of `text` if it has an allowed type, or if a string is not allowed either. Else the string."""
    with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        value = _literal(text.strip())
        name = _type_name(value)
        is_allowed = name != "string" and (name in types or (name == "integer" and "number" in types))
        if "string" not in types or (is_allowed and not text[0].isspace()):
            return to_json(value)
    return to_json(text)


def _literal(text: str) -> Any:
    """Some templates print values as Python does, and their models have learnt that."""
    if text in _PYTHON_LITERALS:
        return _PYTHON_LITERALS[text]
    try:
        return load_json(text)
    except ValueError:
        if not text.startswith(("[", "{")) or len(text) > _MAX_PYTHON_LENGTH:
            raise
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of an unknown escape in a string
        return ast.literal_eval(text)


def _type_name(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def _escaped(text: str) -> str:
    return to_json(text)[1:-1]
