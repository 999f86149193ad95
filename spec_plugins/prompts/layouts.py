"""Find the prompt in a row, whichever layout it has and whichever kind of file it came from."""

from typing import Any, NamedTuple

from spec_plugins.errors import ConfigError
from spec_plugins.prompts import conversations
from spec_plugins.prompts.prompt import Conversation, Message, Prompt, joined
from spec_plugins.prompts.quoting import excerpt, listing

_INSTRUCTION_KEYS = ("instruction", "question")
_INPUT_KEYS = ("input", "context")
_CONVERSATION_KEYS = ("prompt", "messages", "conversations", "conversation")
_KEYS = tuple(dict.fromkeys((*_CONVERSATION_KEYS, "turns", *_INSTRUCTION_KEYS)))

PROMPT_COLUMNS = ("prompt", *_INSTRUCTION_KEYS)
COLUMNS = (*PROMPT_COLUMNS, *_INPUT_KEYS, "system", "category")

# Spec-Bench keeps MT-Bench's eight categories in its file, and reports them as one task.
_CHAT = {"coding", "extraction", "humanities", "math", "reasoning", "roleplay", "stem", "writing"}


class Row(NamedTuple):
    value: Any  # a line of text, a JSON value, or a table's cells by column
    line: int
    item: int | None = None  # its number in a JSON array

    @property
    def place(self) -> str:
        return f"line {self.line}" + (f", item {self.item}" if self.item else "")


def to_prompt(row: Row) -> Prompt:
    fields = _fields(row.value)
    task = str(fields.get("category") or "all")
    match fields:
        case {"prompt": str(text)} if text.strip():
            return Prompt(text, task, row.line)
        case {"turns": [str(text), *_]} if text.strip():
            return Prompt(text, "chat" if task in _CHAT else task, row.line)
    messages = _messages(fields)
    if len(messages) == 1:
        return Prompt(messages[0].content, task, row.line)
    return Conversation(joined(messages), task, row.line, messages)


def _fields(value: Any) -> dict[str, Any]:
    match value:
        case str():
            return {"prompt": value}
        case {"body": dict(request)}:  # a row of OpenAI's batch API
            return request | value
        case dict():
            return value
        case list() if conversations.is_conversation(value):
            return {"messages": value}
    raise ConfigError(f"Expected a text, an object or a list of messages, and found {excerpt(value)}.")


def _messages(fields: dict[str, Any]) -> tuple[Message, ...]:
    turns = _listed_turns(fields) or _alpaca_turns(fields)
    if not turns:
        raise _no_prompt(fields)
    if any(fields.get(key) not in (None, "", [], "[]") for key in ("tools", "functions")):
        raise ConfigError("The row defines tools, and tool use is not read.")
    messages = conversations.before_last_answer(turns)
    if fields.get("system") and messages[0].role != "system":
        return (Message("system", conversations.text_of(fields["system"])), *messages)
    return messages


def _listed_turns(fields: dict[str, Any]) -> list[Any]:
    return next((fields[key] for key in _CONVERSATION_KEYS if isinstance(fields.get(key), list) and fields[key]), [])


def _alpaca_turns(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """The instruction with its input, after any `history` of questions and answers."""
    instruction = next(filter(None, (_text(fields, key) for key in _INSTRUCTION_KEYS)), "")
    if not instruction:
        return []
    inputs = filter(None, (_text(fields, key) for key in _INPUT_KEYS))
    return [*_history(fields.get("history") or []), {"role": "user", "content": "\n\n".join([instruction, *inputs])}]


def _history(pairs: Any) -> list[dict[str, Any]]:
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ConfigError("Expected 'history' to be a JSON list of [question, answer] pairs.")
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _text(fields: dict[str, Any], key: str) -> str:
    """Return the text of a field, or "" if the field is missing or blank."""
    value = fields.get(key)
    if value is not None and not isinstance(value, str):
        raise ConfigError(f"Expected text in {key!r}, and found {excerpt(value)}.")
    return value if value and value.strip() else ""


def _no_prompt(fields: dict[str, Any]) -> ConfigError:
    if key := next((key for key in _KEYS if key in fields), None):
        value = fields[key]
        if not value or not str(value).strip():
            return ConfigError(f"{key!r} is empty.")
        return ConfigError(f"{key!r} holds no prompt: found {excerpt(value)}.")
    return ConfigError(f"Expected a prompt in one of {listing(_KEYS)}. Found {listing(list(fields)) or 'no keys'}.")
