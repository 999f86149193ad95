"""A prompt, as a file gave it."""

from dataclasses import dataclass
from typing import NamedTuple


class Message(NamedTuple):
    role: str  # system, user or assistant
    content: str


Content = str | tuple[Message, ...]


@dataclass(frozen=True)
class Prompt:
    """One user turn. A plan's digest covers this class's repr, so a new field would strand every saved run."""

    text: str
    task: str
    line: int  # where its row starts; the rows of a JSON array may share one

    @property
    def content(self) -> Content:
        return self.text


@dataclass(frozen=True)
class Conversation(Prompt):
    """Several turns, whose `text` is theirs joined."""

    messages: tuple[Message, ...]

    @property
    def content(self) -> Content:
        return self.messages


def joined(content: Content) -> str:
    """The text without its roles, for a model that has no chat template."""
    return content if isinstance(content, str) else "\n\n".join(each.content for each in content if each.content)
