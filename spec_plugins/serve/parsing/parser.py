"""The streaming parser of one turn."""

from collections.abc import Callable
from functools import partial

import regex

from spec_plugins.serve.parsing.calls import CallSyntax, read_json_members
from spec_plugins.serve.parsing.dialect import Dialect, Reasoning
from spec_plugins.serve.parsing.reader import END, SPACE, TAG, MalformedError, Reader, Reading, pattern_of
from spec_plugins.serve.parsing.turn import Parts, Tools, Turn

_HEADER = SPACE + r"(?:<\|start\|>assistant)?((?: ?to=[^<]{1,300})?<\|channel\|>.{1,400}?)<\|message\|>"
_MESSAGE_END = r"<\|(?:end|call|return)\|>"


class OutputParser:
    """Call `feed` with each piece of the output, and then `end`."""

    def __init__(
        self, dialect: Dialect, prompt: str = "", tools: Tools | None = None, single_call: bool = False
    ) -> None:
        """With `single_call`, the turn is over after its first whole call."""
        self.dialect = dialect
        self.is_reasoning = False
        self._single_call = single_call
        self._reader = Reader()
        self._turn = Turn(tools or {})
        is_reasoning = dialect.reasoning is not None and dialect.reasoning.is_open_after(prompt)
        self._steps = self._read_messages() if dialect.has_channels else self._read_turn(is_reasoning)

    @property
    def is_done(self) -> bool:
        return self._single_call and self._turn.num_whole_calls > 0

    @property
    def has_calls_to_run(self) -> bool:
        return self._turn.num_whole_calls > 0 and not self._turn.is_in_call

    @property
    def text(self) -> str:
        return self._reader.text

    @property
    def open_call(self) -> tuple[str, str] | None:
        """The name of the call that is being read, and its text so far."""
        if not (self._turn.is_in_call and self._turn.call_name):
            return None
        return self._turn.call_name, self._reader.text[self._reader.opened_at :]

    def is_closing_tag(self, stop: str) -> bool:
        """Whether a stop string only takes the place of markup that ends a call, and so cuts nothing."""
        syntax = self.dialect.calls
        return bool(syntax and stop.strip() in regex.findall(TAG, syntax.call_close + syntax.section_close))

    def feed(self, text: str) -> Parts:
        self._reader.text += text
        next(self._steps, None)
        return self._turn.take_parts()

    def end(self, was_cut: bool) -> Parts:
        """The output `was_cut` if a length limit or a stop string ended it."""
        self._reader.has_ended = True
        self._reader.was_cut = was_cut
        return self.feed("")

    def _read_turn(self, is_reasoning: bool) -> Reading[None]:
        syntax = self.dialect.calls
        if self.dialect.reasoning:
            yield from self._read_reasoning(self.dialect.reasoning, is_reasoning)
        if syntax and not syntax.opener:
            yield from self._read_calls(syntax, self._reader.position)
        while not self.is_done:
            opener = yield from self._reader.until((syntax and syntax.opener) or END, self._turn.add_content)
            if not (syntax and syntax.opener and opener):
                return
            yield from self._read_calls(syntax, opener.start())

    def _read_reasoning(self, reasoning: Reasoning, is_open: bool) -> Reading[None]:
        reader = self._reader
        if (yield from reader.match(pattern_of(reasoning.open))) or is_open:
            self.is_reasoning = True
            yield from reader.skip_whitespace()
            yield from self._read_to_close(pattern_of(reasoning.close))
            self.is_reasoning = False
            yield from reader.skip_whitespace()
        yield from reader.match(pattern_of(reasoning.answer_open))

    def _read_to_close(self, close: str) -> Reading[None]:
        """A call within the reasoning is only mentioned, unless the model ends its turn with no close after it."""
        reader = self._reader
        syntax = self.dialect.calls
        opener = syntax.opener if syntax and syntax.opener else "(?!)"
        match = yield from reader.until(f"(?P<close>{close})|{opener}", self._turn.add_reasoning)
        if match is None or match["close"]:
            return
        held = [match[0]]
        if (yield from reader.until(close, held.append)) or reader.was_cut:
            self._turn.add_reasoning("".join(held))
        else:
            reader.position = match.start()

    def _read_calls(self, syntax: CallSyntax, start: int) -> Reading[None]:
        """Read one section of calls, whose opener began at `start` and has been read."""
        reader = self._reader
        while True:
            reader.opened_at = start
            if not (yield from self._try_call(partial(syntax.read_call, reader, self._turn), bool(syntax.opener))):
                return
            start = reader.position
            if self.is_done or not (yield from self._read_separator(syntax)):
                break
        yield from reader.match(pattern_of(syntax.section_close))
        yield from reader.match(SPACE + END)

    def _read_separator(self, syntax: CallSyntax) -> Reading[bool]:
        """Return whether another call follows. Calls with no markup follow each other directly, or after a `;`."""
        if syntax.opener:
            return bool(syntax.next_opener and (yield from self._reader.match(syntax.next_opener)))
        brace = yield from self._reader.match(rf"{SPACE}[;,]?{SPACE}\{{")
        if brace:
            self._reader.position = brace.end() - 1
        return brace is not None

    def _try_call(self, read_call: Callable[[], Reading[None]], is_marked: bool) -> Reading[bool]:
        """Return whether the call was whole. One that was cut stays unfinished, and a malformed one becomes content."""
        reader = self._reader
        turn = self._turn
        try:
            yield from read_call()
            turn.end_call()
        except MalformedError:
            if reader.was_cut and (is_marked or turn.is_in_call):
                reader.position = len(reader.text)
            else:
                turn.abandon_call(reader.text[reader.opened_at : reader.position])
            return False
        return True

    def _read_messages(self) -> Reading[None]:
        """Read Harmony's messages. Each has a header with its channel, and with its recipient if it is a call."""
        reader = self._reader
        turn = self._turn
        used_channels = set()
        while not self.is_done and not (yield from reader.match(SPACE + END)):
            match = yield from reader.match(_HEADER)
            if match is None and reader.was_cut:
                return
            header = match[1] if match else ""
            recipient = regex.search(r"to=functions\.([^\s<]+)", header)
            if recipient and turn.tools:
                reader.opened_at = reader.position
                if (yield from self._try_call(partial(self._read_message_call, recipient[1]), is_marked=True)):
                    continue
            is_reasoning = "<|channel|>analysis" in header and not recipient
            sink = turn.add_reasoning if is_reasoning else turn.add_content
            sink("\n" if is_reasoning in used_channels and not recipient else "")
            used_channels.add(is_reasoning)
            self.is_reasoning = is_reasoning
            yield from reader.until(_MESSAGE_END, sink)
            self.is_reasoning = False

    def _read_message_call(self, name: str) -> Reading[None]:
        yield from self._reader.expect(SPACE + r"\{")
        self._turn.begin_call(name)
        yield from read_json_members(self._reader, self._turn)
        if not (yield from self._reader.match(SPACE + _MESSAGE_END)) and self._reader.was_cut:
            raise MalformedError
