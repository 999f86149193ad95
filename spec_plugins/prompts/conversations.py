"""Turn a list of OpenAI's or ShareGPT's messages into the turns that a model is to answer."""

from typing import Any

from spec_plugins.errors import ConfigError
from spec_plugins.prompts.prompt import Message
from spec_plugins.prompts.quoting import excerpt

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_call", "observation"), "tool"),
}


def is_conversation(items: list[Any]) -> bool:
    """Tell a list of messages from a list of rows."""
    match items:
        case [{"role": _, "content": _} | {"from": _, "value": _}, *_]:
            return True
    return False


def before_last_answer(turns: list[Any]) -> tuple[Message, ...]:
    """Return the messages before the last answer, or all of them if the conversation ends with a question.

    The last answer may span several turns, and its content is not checked.
    """
    roles = list(map(_role, turns))
    last_question = max((place for place, role in enumerate(roles) if role in ("user", "tool")), default=0)
    end = roles.index("assistant", last_question) if "assistant" in roles[last_question:] else len(turns)
    messages = tuple(map(_message, turns[:end], roles))
    if not any(message.role == "user" and message.content.strip() for message in messages):
        raise ConfigError("The conversation has no user turn with text.")
    return messages


def text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "\n".join(map(_part_text, content))
    raise ConfigError("A message has no content." if content is None else f"A message is not text: {excerpt(content)}.")


def _role(turn: Any) -> str:
    match turn:
        case {"role": str(name)} | {"from": str(name)}:
            if role := _ROLES.get(name.strip().lower()):
                return role
            raise ConfigError(f"A message has the role {excerpt(name)}. Expected system, user or assistant.")
    raise ConfigError(
        f"Expected a message with 'role' and 'content', or 'from' and 'value', and found {excerpt(turn)}."
    )


def _message(turn: dict[str, Any], role: str) -> Message:
    if role == "tool" or turn.get("tool_calls") or turn.get("function_call"):
        raise ConfigError("The conversation has a tool call or its result, and tool use is not read.")
    return Message(role, text_of(turn.get("content", turn.get("value"))))


def _part_text(part: Any) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": kind}:
            raise ConfigError(f"A message has a part of type {excerpt(kind)}, and only text is read.")
    raise ConfigError(f"A message has a part that is not text: {excerpt(part)}.")
