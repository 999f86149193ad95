"""The logits processors that OpenAI's API needs and transformers lacks."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import llguidance
import llguidance.hf
import torch
from torch import Tensor

from spec_plugins.sampling.processors import stateless

# Free whitespace would let a weak model write nothing else.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@stateless
@dataclass
class Penalties:
    """Lowers each token of the answer so far: by `presence` once, and by `frequency` for each time."""

    prompt_length: int
    presence: float
    frequency: float

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        answer = ids[:, self.prompt_length :]
        counts = torch.zeros_like(scores).scatter_add_(1, answer, torch.ones_like(answer, dtype=scores.dtype))
        return scores - self.frequency * counts - self.presence * counts.sign()


@stateless
class LogitBias:
    def __init__(self, biases: Mapping[int, float]) -> None:
        self._ids, self._values = torch.tensor(list(biases)), torch.tensor([list(biases.values())])

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        return scores.index_add(1, self._ids.to(scores.device), self._values.to(scores))


class JsonConstraint:
    """Allows only the tokens that keep the answer within a schema. It keeps state, so it sees no draft."""

    def __init__(self, matcher: Any) -> None:
        self._matcher, self._has_begun = matcher, False

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if self._has_begun:
            self._matcher.consume_token(int(ids[0, -1]))
        self._has_begun, allowed = True, bytearray(self._matcher.compute_logit_bias())
        if self._matcher.is_error():
            raise ValueError(f"The schema cannot be followed further: {self._matcher.get_error().splitlines()[0]}")
        mask = torch.frombuffer(allowed, dtype=torch.uint8)[: scores.shape[1]] == 0
        return scores.masked_fill(mask.to(scores.device), -torch.inf)


class JsonSchemas:
    """Makes constraints for one tokenizer, which takes a second to index at the first request that needs one."""

    def __init__(self, tokenizer: Any, vocab_size: int, stop_tokens: Sequence[int]) -> None:
        self._arguments = tokenizer, max(vocab_size, len(tokenizer)), list(stop_tokens) or None
        self._indexed: Any = None
        self._lock = threading.Lock()

    def constraints(self, schema: Mapping[str, Any], count: int, is_strict: bool) -> list[JsonConstraint]:
        """Raises ValueError for a schema that cannot be enforced, or unless `is_strict` skips those of its keywords.

        A `$ref` is never fetched.
        """
        with self._lock:
            self._indexed = self._indexed or llguidance.hf.from_tokenizer(*self._arguments)
        options = _JSON_STYLE | {"lenient": not is_strict, "coerce_one_of": not is_strict}
        grammar = llguidance.LLMatcher.grammar_from_json_schema(dict(schema), overrides=options)
        matcher = llguidance.LLMatcher(self._indexed, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(matcher.get_error().splitlines()[0])
        return [JsonConstraint(matcher.deep_copy()) for _ in range(count)]
