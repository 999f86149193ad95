"""Give the drafters a chat's files in the form in which a tool call would quote them.

An agent reads a file with line numbers, and edits it within a JSON string. Either breaks a lookup at every line.
"""

import json
from collections.abc import Iterator, Sequence

import regex

from spec_plugins.serve.task import Message

_LINE_NUMBER = regex.compile(r"(?m)^ {0,8}\d{1,6}(?:\t|→|: |\| )")


def quotable_texts(messages: Sequence[Message], is_json: bool) -> Iterator[str]:
    """Yield the texts of the user and of tools as a call's argument would have them, where the prompt has not."""
    for message in messages:
        if message.role in ("user", "tool") and "\n" in message.text:
            text = _LINE_NUMBER.sub("", message.text)
            text = json.dumps(text, ensure_ascii=False) if is_json else text
            if text != message.text:
                yield text
