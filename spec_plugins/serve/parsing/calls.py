"""The three shapes of a tool call. Their markup is the chat template's own: see `derivation`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

import regex

from spec_plugins.serve.parsing import arguments
from spec_plugins.serve.parsing.arguments import UnquotedValue, load_json, to_json
from spec_plugins.serve.parsing.reader import END, SPACE, MalformedError, Match, Reader, Reading, pattern_of, units
from spec_plugins.serve.parsing.turn import Turn


@dataclass(frozen=True, kw_only=True)
class CallSyntax(ABC):
    """A turn's calls are written as: section_open, call_open BODY call_close, separator, ..., section_close."""

    section_open: str = ""
    call_open: str = ""
    call_close: str = ""
    separator: str = ""
    section_close: str = ""

    @property
    def markup(self) -> str:
        return " ".join(map(str, astuple(self)))

    @cached_property
    def opener(self) -> str:
        """The pattern that ends the content. If it is empty, a call can only come first."""
        return pattern_of(self.section_open + self.call_open)

    @cached_property
    def next_opener(self) -> str:
        """The pattern between two calls, or an empty one."""
        return pattern_of(self.separator + self.call_open)

    @abstractmethod
    def read_call(self, reader: Reader, turn: Turn) -> Reading[None]:
        """Read a call from its body to its close. Begin it in `turn`, and leave it to the caller to end it."""

    def _read_close(self, reader: Reader) -> Reading[None]:
        """A model may leave the close out, as when it ends its turn in its place."""
        if not (yield from reader.match(pattern_of(self.call_close))) and reader.was_cut:
            raise MalformedError


@dataclass(frozen=True, kw_only=True)
class JsonCalls(CallSyntax):
    """`{"name": "f", "arguments": {"x": 1}}`, as in Hermes, Qwen3, Llama 3 and Mistral Nemo."""

    name_key: str = "name"
    arguments_key: str = "arguments"

    def read_call(self, reader: Reader, turn: Turn) -> Reading[None]:
        argument_keys = self.arguments_key, "arguments", "parameters"
        members: dict[str, Any] = {}
        separator = yield from reader.expect(SPACE + r"(\{)")
        while separator[1] != "}":
            key = (yield from reader.expect(rf'{SPACE}"(\w{{1,64}})"{SPACE}:'))[1]
            if not self.opener and key not in (self.name_key, "type", "id", *argument_keys):
                raise MalformedError  # with no markup, other JSON is content
            can_stream = key in argument_keys and self.name_key in members and not turn.is_in_call
            if can_stream and (yield from reader.match(SPACE + r"\{")):
                self._begin(turn, members)
                yield from read_json_members(reader, turn)
            else:
                members[key] = yield from _read_json_value(reader)
            separator = yield from reader.expect(SPACE + r"([,}])")
        if not turn.is_in_call:  # the arguments came before the name, or as a string, or not at all
            given = [members[key] for key in argument_keys if key in members]
            if not (given or self.opener):
                raise MalformedError
            text = members_of(given[0] if given else None)
            self._begin(turn, members)
            turn.add_members(text)
        yield from self._read_close(reader)

    def written(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Return the text of calls, each of which is a name and its arguments."""
        members = ({self.name_key: name, self.arguments_key: values} for name, values in calls)
        bodies = (self.call_open + json.dumps(body, ensure_ascii=False) + self.call_close for body in members)
        return self.section_open + self.separator.join(bodies) + self.section_close

    def _begin(self, turn: Turn, members: dict[str, Any]) -> None:
        name = members.get(self.name_key)
        if not isinstance(name, str) or not (self.opener or name in turn.tools):
            raise MalformedError
        turn.begin_call(name)


@dataclass(frozen=True, kw_only=True)
class GraniteCalls(JsonCalls):
    """Granite 3.1 often spells its opening token without the bars."""

    section_open: str = "<|tool_call|>["
    separator: str = ", "
    section_close: str = "]"

    @cached_property
    def opener(self) -> str:
        return f"(?:{pattern_of(self.section_open)}|{pattern_of(self.section_open.replace('|', ''))})"


@dataclass(frozen=True, kw_only=True)
class NamedCalls(CallSyntax):
    """The name, and then the arguments as one object, as in DeepSeek V3, Gemma 4 and later Mistrals."""

    name_close: str = ""
    quote: str = ""  # if there is one, the object is no JSON: its keys are bare, and its strings lie between these

    def read_call(self, reader: Reader, turn: Turn) -> Reading[None]:
        name = _name_pattern(self.name_close)
        header = yield from reader.expect(rf"{SPACE}{name}[^{{]{{0,{2 * len(self.name_close) + 8}}}\{{")
        turn.begin_call(header["name"])
        if self.quote:
            yield from arguments.read_bare_members(reader, turn.add_members, self.quote)
        else:
            yield from read_json_members(reader, turn)
        yield from self._read_close(reader)


@dataclass(frozen=True, kw_only=True)
class TaggedCalls(CallSyntax):
    """The name, and then each argument between tags, as in Qwen3-Coder, Qwen3.5, Nemotron, GLM and DeepSeek V3.2."""

    name_close: str
    key_open: str
    string_open: str  # between a key and a string
    other_open: str  # between a key and any other value; where the two are equal, the tool's schema decides
    value_close: str

    @cached_property
    def opener(self) -> str:
        """Models with two nested tags around a call often leave the outer one out."""
        outer, *inner = units((self.section_open + self.call_open).strip())
        if len(outer) > 1 and "".join(inner).lstrip().startswith("<"):
            return f"(?:{pattern_of(outer)})?{pattern_of(''.join(inner))}"
        return pattern_of(outer + "".join(inner))

    def read_call(self, reader: Reader, turn: Turn) -> Reading[None]:
        name = _name_pattern(self.name_close)
        match = yield from reader.expect(SPACE + name + pattern_of(self.name_close) + self._next_key_or_close)
        turn.begin_call(match["name"])
        schema = turn.tools.get(match["name"], {})
        while match["next_key"]:
            match = yield from self._read_argument(reader, turn, schema)
            turn.add_members(", " if match["next_key"] else "")
        if match["end"] is not None and reader.was_cut:
            raise MalformedError

    def _read_argument(self, reader: Reader, turn: Turn, schema: Any) -> Reading[Match]:
        """Only the template's own whitespace around a value is markup. A closing tag counts only if markup follows."""
        opens = f"(?:(?P<string>{pattern_of(self.string_open)})|{pattern_of(self.other_open)})"
        header = yield from reader.expect(r"(?P<key>[^\n]{1,256}?)" + opens)
        key = header["key"].strip()
        if self.string_open == self.other_open:
            types = arguments.allowed_types(arguments.member_schemas(schema, key), schema)
        else:
            types = frozenset({"string"}) if header["string"] else arguments.ANY_TYPE - {"string"}
        turn.add_members(to_json(key) + ": ")
        before = self.string_open[len(self.string_open.rstrip()) :]
        after = self.value_close[: -len(self.value_close.lstrip())]
        close = f"(?:{regex.escape(after)})?" + pattern_of(self.value_close).removeprefix(SPACE)
        yield from reader.match(regex.escape(before))
        value = UnquotedValue(types, turn.add_members)
        match = yield from reader.expect_later(close + self._next_key_or_close, value.add)
        value.end()
        return match

    @cached_property
    def _next_key_or_close(self) -> str:
        inner_close = pattern_of(units(self.call_close.strip())[0])
        early_end = f"(?:{inner_close})?{SPACE}{END}"
        return f"(?:(?P<next_key>{pattern_of(self.key_open)})|{pattern_of(self.call_close)}|{early_end})"


def read_json_members(reader: Reader, turn: Turn) -> Reading[None]:
    """Read a call's arguments from after their opening brace."""
    yield from arguments.read_json(reader, turn.add_members, stops="}")
    yield from reader.expect(r"\}")


def members_of(value: Any) -> str:
    """Return the JSON between the braces of arguments that are an object, the JSON text of one, or None."""
    try:
        if isinstance(value, str):
            value = load_json(value)
        elif value is None:
            value = {}
    except ValueError as error:
        raise MalformedError from error
    if not isinstance(value, dict):
        raise MalformedError
    return to_json(value)[1:-1]


def _read_json_value(reader: Reader) -> Reading[Any]:
    pieces: list[str] = []
    yield from arguments.read_json(reader, pieces.append, stops=",}")
    try:
        return load_json("".join(pieces))
    except ValueError as error:
        raise MalformedError from error


def _name_pattern(close: str) -> str:
    return rf'(?P<name>[^\s<>\[\]{{}}"{regex.escape(close.strip()[:1])}]{{1,256}}+)'
