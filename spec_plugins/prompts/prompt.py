"""A prompt, as a file gave it."""

from dataclasses import dataclass
from typing import NamedTuple


class Message(NamedTuple):
    role: str  # system, user or assistant
    content: str


Content = str | tuple[Message, ...]


@dataclass(frozen=True)
class Prompt:
    """One user turn."""

    text: str
    task: str
    line: int  # where its row starts; the rows of a JSON array may share one

    @property
    def content(self) -> Content:
        return self.text


@dataclass(frozen=True)
class Conversation(Prompt):
    """Several turns, whose `text` is the messages' contents joined."""

    messages: tuple[Message, ...]

    @property
    def content(self) -> Content:
        return self.messages


def joined(content: Content) -> str:
    """The text without its roles, for a model that has no chat template."""
    if isinstance(content, str):
        return content
    return "\n\n".join(message.content for message in content if message.content)
