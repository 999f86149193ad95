"""Calls of any other shape, where the tokenizer describes them in a response template. Their arguments come whole."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex
from transformers.utils.chat_parsing import ResponseParser

from spec_plugins.serve.parsing.calls import CallSyntax, members_of
from spec_plugins.serve.parsing.reader import END, MalformedError, Reader, Reading
from spec_plugins.serve.parsing.turn import Turn


@dataclass(frozen=True, kw_only=True)
class DeclaredCalls(CallSyntax):
    field: dict[str, Any]  # the response template's `tool_calls`

    @property
    def markup(self) -> str:
        return str(self.field).replace("\\", "")

    @cached_property
    def opener(self) -> str:
        return self._anchor("open")

    def read_call(self, reader: Reader, turn: Turn) -> Reading[None]:
        start = reader.opened_at
        yield from reader.until(self._anchor("close") or END, lambda body: None)
        if reader.was_cut:
            raise MalformedError
        for index, (name, members) in enumerate(self._calls_in(reader.text[start : reader.position], turn)):
            if index:
                turn.end_call()
            turn.begin_call(name)
            turn.add_members(members)

    def _calls_in(self, text: str, turn: Turn) -> list[tuple[str, str]]:
        tools = [{"name": name, "parameters": schema} for name, schema in turn.tools.items()]
        template = {"start_anchor": "unused", "fields": {"tool_calls": self.field}}
        try:
            parser = ResponseParser(template, prefix="", tools=tools)
            parser.feed(text)
            parsed = parser.finalize()[0]["tool_calls"]
            groups = parsed if isinstance(parsed, list) else [parsed]
            calls = [call for group in groups for call in (group if isinstance(group, list) else [group])]
            functions = [call.get("function", call) for call in calls]
            named = [(str(function["name"]), members_of(function.get("arguments"))) for function in functions]
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise MalformedError from error
        if not named:
            raise MalformedError
        return named

    def _anchor(self, side: str) -> str:
        literals = self.field.get(side, [])
        pattern = "|".join(map(regex.escape, [literals] if isinstance(literals, str) else literals))
        pattern = self.field.get(f"{side}_pattern", pattern)
        return pattern and f"(?s:{pattern})"
