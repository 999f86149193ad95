"""What the parser has found in an assistant's turn."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from spec_plugins.serve.parsing.arguments import load_json
from spec_plugins.serve.parsing.reader import MalformedError

Tools = Mapping[str, Mapping[str, Any]]  # the JSON schema of each tool's arguments, by its name


@dataclass
class CallPart:
    index: int
    name: str | None  # in the call's first part
    arguments: str  # the parts join to JSON, which is complete only if the call is


@dataclass
class Parts:
    """A piece of a turn."""

    content: str = ""
    reasoning: str = ""
    calls: list[CallPart] = field(default_factory=list)
    whole: list[int] = field(default_factory=list)  # calls that have ended, and can be run
    malformed: list[int] = field(default_factory=list)  # calls that began and then broke; their text is in the content

    def extend(self, later: "Parts") -> None:
        self.content += later.content
        self.reasoning += later.reasoning
        self.whole += later.whole
        self.malformed += later.malformed
        for part in later.calls:
            if self.calls and self.calls[-1].index == part.index:
                self.calls[-1].arguments += part.arguments
            else:
                self.calls.append(CallPart(part.index, part.name, part.arguments))


class Turn:
    """Holds back the closing brace of a call's arguments until the whole call has been read."""

    def __init__(self, tools: Tools) -> None:
        self.tools = tools
        self.num_whole_calls = 0
        self.is_in_call = False
        self.call_name: str | None = None  # of the latest call
        self._parts = Parts()
        self._index = -1  # of the latest call
        self._members: list[str] = []  # the JSON text of the latest call's arguments, in pieces

    def take_parts(self) -> Parts:
        """Return what is new since the last time."""
        parts = self._parts
        self._parts = Parts()
        return parts

    def add_content(self, text: str) -> None:
        self._parts.content += text

    def add_reasoning(self, text: str) -> None:
        self._parts.reasoning += text

    def begin_call(self, name: str) -> None:
        self._index += 1
        self._members = []
        self.is_in_call = True
        self.call_name = name
        self._parts.calls.append(CallPart(self._index, name, "{"))

    def add_members(self, text: str) -> None:
        """Add JSON text from between the braces of the arguments."""
        self._members.append(text)
        self._parts.extend(Parts(calls=[CallPart(self._index, None, text)]))

    def end_call(self) -> None:
        try:
            load_json("{" + "".join(self._members) + "}")
        except ValueError as error:
            raise MalformedError from error
        self.add_members("}")
        self.is_in_call = False
        self.num_whole_calls += 1
        self._parts.whole.append(self._index)

    def abandon_call(self, text: str) -> None:
        """Pass on a malformed call as the `text` that the model wrote."""
        if self.is_in_call:
            self._parts.malformed.append(self._index)
        self.is_in_call = False
        self.add_content(text)
