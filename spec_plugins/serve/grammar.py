"""Hold an answer to a JSON schema, with llguidance. The model's reasoning before it stays free."""

import json
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import llguidance
import llguidance.hf
import regex
import torch
from torch import Tensor

from spec_plugins.serve.fields import Json
from spec_plugins.serve.parsing.calls import JsonCalls
from spec_plugins.serve.parsing.dialect import Dialect, Reasoning
from spec_plugins.serve.parsing.reader import TAG

# Free whitespace would let a weak model write nothing else.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_GAP = r"/\s{1,4}/?"


class Schemas(NamedTuple):
    """The output is calls that fit `call`, or an answer that fits `answer`. At least one is given."""

    param: str  # the field of the request to name in an error
    answer: Json | None
    call: Json | None
    max_calls: int = 1

    def grammars(self) -> list[Json]:
        """Return each schema as a grammar of llguidance, under its field's name."""
        named = {"answer": self.answer, "call": self.call}
        return [{"name": name, "json_schema": schema} for name, schema in named.items() if schema is not None]


def styled(schema: Json, is_strict: bool) -> Json:
    """Unless it `is_strict`, a keyword that cannot be enforced is skipped. A `$ref` is never fetched."""
    return schema | {"x-guidance": _JSON_STYLE | {"lenient": not is_strict, "coerce_one_of": not is_strict}}


def call_schema(functions: Sequence[Json], syntax: JsonCalls) -> Json:
    """Return the JSON schema of a call of any of `functions`."""

    def schema_of(index: int, function: Json) -> Json:
        # Its own `$id` keeps a reference such as "#/$defs/Item" within the tool's schema.
        parameters = {"type": "object", **(function.get("parameters") or {}), "$id": f"urn:tool:{index}"}
        properties = {syntax.name_key: {"const": function["name"]}, syntax.arguments_key: parameters}
        return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}

    is_strict = any(function.get("strict") for function in functions)
    return styled({"anyOf": [schema_of(index, function) for index, function in enumerate(functions)]}, is_strict)


class GrammarConstraint:
    """Allows only the tokens that keep the output within a grammar. It keeps state, so it sees no draft."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self._has_begun = False

    def copy(self) -> "GrammarConstraint":
        """Return one for another request. This one must not have been called."""
        return GrammarConstraint(self._matcher.deep_copy())

    def continuation(self, last_token: int, guess: Sequence[int]) -> Sequence[int]:
        """Return the tokens that the grammar forces after the output's `last_token`, or what it allows of a `guess`."""
        ahead = self._matcher.deep_copy()  # so that looking ahead can change no mask
        ahead.consume_token(last_token)
        forced: list[int] = ahead.compute_ff_tokens()
        return max(forced, guess[: ahead.validate_tokens(list(guess))] if guess else (), key=len)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if self._has_begun:
            self._matcher.consume_token(int(ids[0, -1]))
        self._has_begun = True
        allowed = bytearray(self._matcher.compute_logit_bias())
        if self._matcher.is_error():
            raise ValueError(f"The schema cannot be followed further: {self._matcher.get_error().splitlines()[0]}")
        mask = torch.frombuffer(allowed, dtype=torch.uint8)[: scores.shape[1]] == 0
        return scores.masked_fill(mask.to(scores.device), -torch.inf)


class Grammars:
    """Makes constraints for one tokenizer, which takes a second to index at the first request that needs one."""

    def __init__(self, tokenizer: Any, vocab_size: int, stop_tokens: Sequence[int]) -> None:
        self._arguments = tokenizer, max(vocab_size, len(tokenizer)), list(stop_tokens) or None
        self._added = tokenizer.added_tokens_decoder
        self._indexed: Any = None
        self._tags: dict[str, int] = {}  # the added tokens that llguidance matches by id, and never as text
        self._lock = threading.Lock()

    def constraint(self, schemas: Schemas, dialect: Dialect, prompt: str) -> GrammarConstraint:
        """Raises ValueError for a schema that cannot be enforced. The schemas must have passed a `SchemaTrial`."""
        with self._lock:
            if self._indexed is None:
                self._indexed = llguidance.hf.from_tokenizer(*self._arguments)
                is_tag = self._indexed.is_special_token
                self._tags = {added.content: token for token, added in self._added.items() if is_tag(token)}
        # llguidance would turn a forced text that spells a tag into that tag's token, and then refuse the token.
        spells_tag = not self._tags.keys().isdisjoint(regex.findall(TAG, json.dumps(schemas, ensure_ascii=False)))
        options = '%llguidance {"no_forcing": true}\n' if spells_tag else ""
        turn = {"name": "turn", "lark_grammar": options + self._turn(schemas, dialect, prompt)}
        grammar = json.dumps({"grammars": [turn, *schemas.grammars()]})
        matcher = llguidance.LLMatcher(self._indexed, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(matcher.get_error().splitlines()[0])
        return GrammarConstraint(matcher)

    def _turn(self, schemas: Schemas, dialect: Dialect, prompt: str) -> str:
        """Return the rules of a whole turn, in Lark."""
        bodies = [] if schemas.answer is None else ["@answer"]
        if syntax := dialect.calls:
            opener = self._markup(syntax.section_open + syntax.call_open)
            between = self._markup(syntax.call_close + syntax.separator + syntax.call_open)
            others = f"({between} @call){{0,{schemas.max_calls - 1}}}" if schemas.max_calls > 1 else ""
            bodies.append(f"{opener} @call {others} {self._markup(syntax.call_close + syntax.section_close)}")
        body = f"({' | '.join(bodies)})"
        reasoning = dialect.reasoning
        if reasoning is None or reasoning.is_over_after(prompt):
            return f"start: {body}"
        gap = "" if reasoning.answer_open else _GAP
        lead = f"reasoning {gap}"
        if not reasoning.is_open_after(prompt):
            lead = f"({gap} {self._markup(reasoning.open)} {lead})?"
        return f"start: {lead} {self._markup(reasoning.answer_open)} {body}\n{self._reasoning(reasoning)}"

    def _reasoning(self, reasoning: Reasoning) -> str:
        """Return the rule `reasoning`: any text, and then its close."""
        first, *rest = filter(None, regex.split(f"({TAG})", reasoning.close))
        close = json.dumps(first, ensure_ascii=False)
        if first not in self._tags:
            return f"reasoning: text {self._markup(''.join(rest))}\ntext[lazy]: /(?s:.*)/ {close}"
        other_tags = [token for name, token in self._tags.items() if name != first and not self._added[token].special]
        mentions = f"(<[{','.join(map(str, other_tags))}]> TEXT?)*" if other_tags else ""
        text = f"TEXT: /(?s:.+)/ & ~(/(?s:.*)/ {close} /(?s:.*)/)"  # the parser would take a spelled close for the end
        return f"reasoning: TEXT? {mentions} {self._markup(reasoning.close)}\n{text}"

    def _markup(self, text: str) -> str:
        pieces = filter(None, regex.split(f"({TAG})", text))
        return " ".join(
            f"<[{self._tags[piece]}]>" if piece in self._tags else json.dumps(piece, ensure_ascii=False)
            for piece in pieces
        )
