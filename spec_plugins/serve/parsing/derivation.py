"""Find a model's markup in turns that its chat template has rendered from known values.

llama.cpp derives its parsers in a similar way. A syntax counts only if it parses a harder turn back to its calls.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import regex

from spec_plugins.serve.parsing.calls import CallSyntax, JsonCalls, NamedCalls, TaggedCalls
from spec_plugins.serve.parsing.dialect import Dialect, Reasoning
from spec_plugins.serve.parsing.parser import OutputParser
from spec_plugins.serve.parsing.reader import TAG, units

Call = tuple[str, Any]  # a name and its arguments
Span = tuple[int, int]

CONTENT = "probecontent"
REASONING = "probereasoning"
_ARGUMENTS = {"akey": 73519, "bkey": "bvalue", "ckey": "cvalue"}  # sorted, since some templates sort them
CALLS: list[Call] = [("probefirst", _ARGUMENTS), ("probesecond", _ARGUMENTS)]
_HARD_CALL: Call = "probefirst", {"akey": 2, "bkey": ' "a"\\n\n{b}, ', "ckey": "7", "dkey": [{"e": True}, 0.5]}
_TYPES = {"akey": "integer", "bkey": "string", "ckey": "string", "dkey": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": name, "description": key} for key, name in _TYPES.items()}}
_MAX_MARKUP = 200  # characters before a call; more mean that the two turns differ in something else


def reasoning_in(rendered: str) -> Reasoning | None:
    """Return the tags around `REASONING`. The opening one may name a channel."""
    match = regex.search(rf"((?:{TAG})\w*)\s*{REASONING}\s*({TAG})", rendered)
    return Reasoning(match[1], match[2]) if match else None


def calls_part(plain: str, with_calls: str, reasoning: Reasoning | None) -> str:
    """Return what a conversation has in the place where the `plain` one has `CONTENT`."""
    before, _, after = plain.rpartition(CONTENT)
    part = with_calls.removeprefix(_common_start(before, with_calls))
    part = part.removesuffix(_common_end(after, part))
    return part.rpartition(reasoning.close)[2] if reasoning else part


def call_syntax(render: Callable[[Sequence[Call]], str], count: int) -> CallSyntax | None:
    """`render` gives the text of a turn's calls, and takes up to `count` of them."""
    text = render(CALLS[:count])
    names = [name for name, _ in CALLS[:count]]
    for derive in (_json_calls, _named_calls, _bare_object_calls, _tagged_calls):
        with suppress(IndexError, StopIteration, ValueError):  # the text lacks what that shape has
            syntax = derive(text, names)
            if all(_parsed(syntax, render(calls)) == calls for calls in (CALLS[:count], [_HARD_CALL])):
                return syntax
    return None


def _json_calls(text: str, names: list[str]) -> CallSyntax:
    spans = []
    for name in names:
        span, members = next((span, value) for span, value in _objects(text) if name in value.values())
        spans.append(span)
    name_key = next(key for key, value in members.items() if value == names[-1])
    arguments_key = next(key for key, value in members.items() if value == _ARGUMENTS)
    return JsonCalls(**_markup_around(text, spans), name_key=name_key, arguments_key=arguments_key)


def _named_calls(text: str, names: list[str]) -> CallSyntax:
    objects = [span for span, value in _objects(text) if value == _ARGUMENTS]
    spans = [(text.index(name), stop) for name, (_, stop) in zip(names, objects, strict=True)]
    name_close = text[spans[0][0] + len(names[0]) : objects[0][0]]
    return NamedCalls(**_markup_around(text, spans), name_close=name_close)


def _bare_object_calls(text: str, names: list[str]) -> CallSyntax:
    quote = _between(text, "bkey:", "bvalue")
    spans = [_span(text, name, f"cvalue{quote}}}") for name in names]
    return NamedCalls(**_markup_around(text, spans), name_close=_between(text, names[0], "{"), quote=quote)


def _tagged_calls(text: str, names: list[str]) -> CallSyntax:
    after_name = _between(text, names[0], "akey")
    after_value = _between(text, "bvalue", "ckey")
    key_open = _common_end(after_name, after_value)
    value_close = after_value.removesuffix(key_open).rstrip()
    spans = [_span(text, name, "cvalue" + value_close) for name in names]
    return TaggedCalls(
        **_markup_around(text, spans),
        name_close=after_name.removesuffix(key_open),
        key_open=key_open,
        string_open=_between(text, "bkey", "bvalue"),
        other_open=_between(text, "akey", str(_ARGUMENTS["akey"])),
        value_close=value_close,
    )


def _markup_around(text: str, bodies: Sequence[Span]) -> dict[str, str]:
    """What both calls have before and after them is a call's own markup, and the rest is the section's."""
    before = text[: bodies[0][0]].lstrip()
    after = text[bodies[-1][1] :].rstrip()
    if len(before) > _MAX_MARKUP:
        raise ValueError("This is more than markup.")
    if len(bodies) == 1:
        return {"call_open": before, "call_close": after}
    between = text[bodies[0][1] : bodies[1][0]]
    call_close = _common_start(between, after)
    call_open = _common_end(between.removeprefix(call_close), before)
    return {
        "section_open": before.removesuffix(call_open),
        "call_open": call_open,
        "call_close": call_close,
        "separator": between.removeprefix(call_close).removesuffix(call_open),
        "section_close": after.removeprefix(call_close),
    }


def _parsed(syntax: CallSyntax, text: str) -> list[Call] | None:
    """Return the calls in `text`, or None if it seems to have content too."""
    parser = OutputParser(Dialect(calls=syntax), tools={name: SCHEMA for name, _ in CALLS})
    parts = parser.feed(text)
    parts.extend(parser.end(was_cut=False))
    return None if parts.content.strip() else [(str(call.name), json.loads(call.arguments)) for call in parts.calls]


def _objects(text: str) -> Iterator[tuple[Span, dict[str, Any]]]:
    """Yield each JSON object in `text`, nested ones too."""
    for brace in regex.finditer(r"\{", text):
        with suppress(ValueError):
            value, stop = json.JSONDecoder().raw_decode(text, brace.start())
            yield (brace.start(), stop), value


def _span(text: str, first: str, last: str) -> Span:
    start = text.index(first)
    return start, text.index(last, start + len(first)) + len(last)


def _between(text: str, first: str, last: str) -> str:
    start, stop = _span(text, first, last)
    return text[start + len(first) : stop - len(last)]


def _common_start(left: str, right: str) -> str:
    return "".join(_common_units(units(left), units(right)))


def _common_end(left: str, right: str) -> str:
    return "".join(_common_units(units(left)[::-1], units(right)[::-1])[::-1])


def _common_units(left: list[str], right: list[str]) -> list[str]:
    return [unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], zip(left, right, strict=False))]
