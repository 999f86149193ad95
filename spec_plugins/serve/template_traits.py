"""What a chat template takes and writes, found by rendering made-up conversations."""

import hashlib
import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

from spec_plugins.serve.fields import Json
from spec_plugins.serve.parsing import derivation
from spec_plugins.serve.parsing.calls import CallSyntax, GraniteCalls, JsonCalls
from spec_plugins.serve.parsing.declared import DeclaredCalls
from spec_plugins.serve.parsing.derivation import CALLS, CONTENT, REASONING, Call
from spec_plugins.serve.parsing.dialect import HARMONY, Dialect, Reasoning

_SHORT_ID = 9  # Mistral's templates take ids of no other length
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# For templates that ask the model for this markup, and have no place for it in an earlier turn.
_KNOWN_REASONING = (Reasoning("<think>", "</think>"), Reasoning("[THINK]", "[/THINK]"))
HERMES = JsonCalls(call_open="<tool_call>\n", call_close="\n</tool_call>", separator="\n")
# transformers drops a content of None from a message. Put before a template, this gives it back.
_NULL_CONTENT = (
    "{%- set restored = namespace(messages=[]) -%}{%- for message in messages -%}"
    "{%- set restored.messages = restored.messages + [dict(message, content=message.get('content'))] -%}"
    "{%- endfor -%}{%- set messages = restored.messages -%}"
)
IMAGE = f"\ufdd1{secrets.token_hex(16)}\ufdd1"  # stands for an image in a message's text, and no client can know it


@dataclass(frozen=True)
class CallFormat:
    """The form in which a template takes an earlier turn's calls."""

    has_null_content: bool = False  # the template shows calls only in a message whose content is None
    has_text_arguments: bool = False  # the template takes arguments as JSON text, and not as an object
    has_short_ids: bool = True
    max_calls: int = 2  # 1 if the template shows only one call of a message

    def message(self, calls: Sequence[tuple[str, Call]], content: str = "") -> Json:
        """Return an assistant's message. Each of the `calls` comes after its id."""
        listed = []
        for call_id, (name, arguments) in calls:
            if self.has_text_arguments:
                arguments = json.dumps(arguments, ensure_ascii=False)
            function = {"name": name, "arguments": arguments}
            listed.append({"id": self.call_id(call_id), "type": "function", "function": function})
        return {"role": "assistant", "content": None if self.has_null_content else content, "tool_calls": listed}

    def call_id(self, given: str) -> str:
        if not self.has_short_ids or (len(given) == _SHORT_ID and given.isascii() and given.isalnum()):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:_SHORT_ID]


class TemplateTraits:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._source = str(tokenizer.chat_template)
        self._declared = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
        answer = {"role": "assistant", "content": CONTENT}
        self._needs_parts = False
        if CONTENT not in self._rendered(answer):  # SmolVLM's template, for one, drops a content that is no list
            self._needs_parts = True
            self._needs_parts = CONTENT in self._rendered(answer)
        self._plain = self._rendered(answer)
        self.shows_tools = self._rendered() != self._rendered(tools=None)
        bare_tool = {"type": "function", "function": {"name": "bare"}}
        self.needs_full_tools = not self._rendered(tools=[bare_tool])  # with a description and parameters
        with_default = {"properties": {"x": {"type": "integer", "enum": [1], "default": 1}}, "type": "object"}
        function = {"name": "choose", "description": "", "parameters": with_default}
        self.needs_text_defaults = not self._rendered(tools=[{"type": "function", "function": function}])

        formats = self._call_formats()
        self.reasoning_key, reasoning = self._reasoning(formats[:1])
        self._reasoning_markup = reasoning
        derived = ((call_format, self._derived_syntax(call_format)) for call_format in formats)
        default = formats[0] if formats else None, None
        self.call_format: CallFormat | None  # None if the template drops an earlier turn's calls
        self.call_format, syntax = next((pair for pair in derived if pair[1]), default)
        # Where the template can show a call and no tool, this is what tells the model how to write one.
        self.example_call = self._calls_text(self.call_format, [("NAME", {"KEY": "VALUE"})]) if syntax else None
        is_harmony = HARMONY.reasoning and HARMONY.reasoning.answer_open + CONTENT in self._plain
        self.dialect = HARMONY if is_harmony else Dialect(reasoning, syntax or self._stated_syntax())
        self.calls_take_no_content = bool(is_harmony) or self._puts_content_after_results()

    def render(self, messages: Sequence[Json], **options: Any) -> str:
        if any(message["content"] is None for message in messages):
            options["chat_template"] = _NULL_CONTENT + self._tokenizer.get_chat_template(tools=options.get("tools"))
        messages = _in_parts(messages, only_with_images=not self._needs_parts)
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def reads(self, variable: str) -> bool:
        return variable in self._source

    def written_call(self, call: Call) -> str:
        """Return a call as the template writes it, or an empty text."""
        return self._calls_text(self.call_format, [call]) if self.call_format else ""

    def _puts_content_after_results(self) -> bool:
        """Gemma 4's template puts a call's content after the result. It then ends the turn, and opens no new one."""
        if self.call_format is None:
            return False
        result = {"role": "tool", "tool_call_id": self.call_format.call_id("call_0"), "content": "proberesult"}
        rendered = self._rendered(self.call_format.message([("call_0", CALLS[0])], CONTENT), result)
        return rendered.find(CONTENT) > rendered.find(result["content"]) >= 0

    def _call_formats(self) -> list[CallFormat]:
        """Return the formats in which the template shows a call."""
        formats = []
        for has_null_content, has_text_arguments in product((False, True), repeat=2):
            call_format = CallFormat(has_null_content, has_text_arguments)
            if "bvalue" not in self._with_calls(call_format, CALLS[:1]):
                continue
            with_any_id = replace(call_format, has_short_ids=False)
            if self._with_calls(with_any_id, CALLS[:1]):
                call_format = with_any_id
            shows_both = self._with_calls(call_format, CALLS).count("bvalue") > 1
            formats.append(replace(call_format, max_calls=2 if shows_both else 1))
        return formats

    def _reasoning(self, formats: Sequence[CallFormat]) -> tuple[str, Reasoning | None]:
        """Return the key under which the template reads a message's reasoning, and its markup."""
        answer = {"role": "assistant", "content": CONTENT}
        messages = [answer, *(call_format.message([("call_0", CALLS[0])]) for call_format in formats)]
        for key, message in product(_REASONING_KEYS, messages):
            rendered = self._rendered(message | {key: REASONING}, enable_thinking=True)
            if REASONING in rendered:
                return key, derivation.reasoning_in(rendered) or self._stated_reasoning()
        return _REASONING_KEYS[0], self._stated_reasoning()

    def _stated_reasoning(self) -> Reasoning | None:
        for field in filter(None, map(self._declared.get, _REASONING_KEYS)):
            if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
                return Reasoning(field["open"].strip(), field["close"].strip())
        added = self._tokenizer.get_added_vocab()
        return next((known for known in _KNOWN_REASONING if known.close in self._source or known.close in added), None)

    def _derived_syntax(self, call_format: CallFormat) -> CallSyntax | None:
        return derivation.call_syntax(partial(self._calls_text, call_format), call_format.max_calls)

    def _stated_syntax(self) -> CallSyntax | None:
        declared = DeclaredCalls(field=self._declared.get("tool_calls", {}))
        if declared.opener:
            return declared
        if "<|tool_call|>" in self._source:
            return GraniteCalls()
        return HERMES if "<tool_call>" in self._source else None

    def _calls_text(self, call_format: Any, calls: Sequence[Call]) -> str:
        return derivation.calls_part(self._plain, self._with_calls(call_format, calls), self._reasoning_markup)

    def _with_calls(self, call_format: CallFormat, calls: Sequence[Call]) -> str:
        return self._rendered(call_format.message([(f"call_{index}", call) for index, call in enumerate(calls)]))

    def _rendered(self, *answers: Json, **options: Any) -> str:
        """Return a question and the `answers` to it, or an empty text if the template refuses them."""
        functions = ({"name": name, "description": "A tool.", "parameters": derivation.SCHEMA} for name, _ in CALLS)
        tools = [{"type": "function", "function": function} for function in functions]
        messages = [{"role": "user", "content": "Go on."}, *answers]
        try:
            return self.render(messages, **{"tools": tools} | options)
        except Exception:  # a template may raise anything
            return ""


def _in_parts(messages: Sequence[Json], only_with_images: bool = False) -> list[Json]:
    """Return the messages with each content as a list of texts and images."""

    def parts_of(content: Any) -> Any:
        if not isinstance(content, str) or (only_with_images and IMAGE not in content):
            return content
        pieces = [piece for piece in re.split(f"({IMAGE})", content) if piece] or [""]
        return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]

    return [message | {"content": parts_of(message["content"])} for message in messages]
