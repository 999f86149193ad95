"""How a model marks its reasoning and its tool calls."""

from dataclasses import astuple, dataclass, replace

from spec_plugins.serve.parsing.calls import CallSyntax, JsonCalls


@dataclass(frozen=True)
class Reasoning:
    """The markup around a model's reasoning, which can only come first in a turn."""

    open: str
    close: str
    answer_open: str = ""  # what must come before the answer, with or without reasoning

    def is_open_after(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.open)

    def is_over_after(self, prompt: str) -> bool:
        return not self.answer_open and prompt.rstrip().endswith(self.close)


@dataclass(frozen=True)
class Dialect:
    reasoning: Reasoning | None = None
    calls: CallSyntax | None = None
    has_channels: bool = False  # a turn is a series of messages in OpenAI's Harmony format, as gpt-oss writes it

    @property
    def markup(self) -> str:
        """A text that holds each control token which the parser has to see."""
        pieces = [*(astuple(self.reasoning) if self.reasoning else ()), self.calls.markup if self.calls else ""]
        return " ".join([*pieces, "<|constrain|><|call|><|return|>" if self.has_channels else ""])

    @property
    def can_call(self) -> bool:
        return self.has_channels or self.calls is not None

    def without_calls(self) -> "Dialect":
        return replace(self, calls=None)

    def within(self, begun: str) -> tuple["Dialect", str]:
        """Return the dialect of a turn that goes on from the text `begun`, and the markup that is open there."""
        reasoning = self.reasoning
        if reasoning and reasoning.open in begun and reasoning.close not in begun:
            return self, reasoning.open
        return replace(self, reasoning=None) if begun.strip() else self, ""

    def under_grammar(self, with_calls: bool) -> "Dialect":
        """A JSON schema can shape only a call that is JSON, so models that write others are held to bare JSON."""
        calls = self.calls if isinstance(self.calls, JsonCalls) else JsonCalls()
        return Dialect(self.reasoning, calls if with_calls else None)


HARMONY = Dialect(
    Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"),
    has_channels=True,
)
