"""Draft by copying what followed an earlier occurrence of the sequence's longest repeated suffix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from spec_plugins import Call, ConfigError, Draft, Drafter, DraftRequest, DraftState, Feedback

from ._documents import MAX_TOKENS, check_documents, index_documents
from ._memory import CallTexts, Memory
from ._suffixes import SuffixIndex, lookup

_EVEN_ODDS_MATCH = 3  # a prior, which each call corrects: a match of this length continues half the time


@dataclass(frozen=True)
class NgramDrafter(Drafter):
    """Longest-suffix lookup in the prompt and the output. It needs no model."""

    min_match: int = 1
    memory: int = 0  # how many tokens of earlier calls to look in too
    documents: Sequence[Any] = ()  # files, or lists of token ids, to look in too

    def __post_init__(self) -> None:
        if self.min_match < 1:
            raise ConfigError(f"The option 'min_match' must be 1 or more, not {self.min_match}.")
        if not 0 <= self.memory <= MAX_TOKENS:
            raise ConfigError(f"The option 'memory' must be from 0 to {MAX_TOKENS:,} tokens, not {self.memory}.")
        check_documents(self.documents)

    def start(self, call: Call) -> DraftState:
        memory = call.cached(("memory", self.memory), lambda: Memory(self.memory)) if self.memory else None
        documents = index_documents(call, self.documents) if self.documents else None
        return NgramState(self.min_match, memory, documents)


class NgramState(DraftState):
    supports_batches = True
    looks_ahead = True

    def __init__(self, min_match: int, memory: Memory | None, documents: SuffixIndex | None) -> None:
        self._min_match = min_match
        self._memory = memory
        self._documents = documents
        self._indexes: dict[int, SuffixIndex] = {}  # by row: an encoder's input or what may be quoted, then the tokens
        self._call = memory.open() if memory else CallTexts()

    def propose(self, request: DraftRequest) -> Draft:
        if not request.ahead:
            self._call.texts[request.row] = request.tokens, request.scope
        matches = [self._own(request)]  # each is a match's length, and the tokens that followed it
        if self._memory:
            matches += self._memory.lookup(request.tokens, request.max_tokens, request.scope)
        if self._documents:
            matches.append(lookup(self._documents, request.tokens, request.max_tokens))
        length, tokens = max(matches, key=lambda match: match[0] if match[1] else 0)
        if length < self._min_match:
            return Draft([])
        return Draft(tokens, [(length + step) / (length + step + _EVEN_ODDS_MATCH) for step in range(len(tokens))])

    def observe(self, feedback: Feedback) -> None:
        self._call.texts[feedback.row] = feedback.tokens, feedback.scope  # the engine keeps the list up to date

    def on_finish(self) -> None:
        self._call.finished = True

    def _own(self, request: DraftRequest) -> tuple[int, list[int]]:
        """Look up the request's suffix in its own prompt and output."""
        if (index := self._indexes.get(request.row)) is None:
            self._indexes[request.row] = index = SuffixIndex()
            index.extend([*request.source, *request.quotable])
        num_other = len(request.source) + len(request.quotable)
        num_final = len(request.tokens) - request.ahead
        index.extend(request.tokens[len(index.tokens) - num_other : num_final])
        ahead = request.tokens[num_final:]
        match = index.advance(index.repeat, ahead)
        end = index.end(match)
        # A continuation that reaches the end of the sequence repeats from its start.
        cycle = [*index.tokens[end : end + request.max_tokens], *ahead]
        return match.length, [cycle[step % len(cycle)] for step in range(request.max_tokens)] if match.length else []
