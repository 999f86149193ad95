"""The sampler that a drafter draws through. It keeps the distribution of each draw for the verifier."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins.output import Output, Row

_NEVER = -1e9  # finite, because some processors fail on a row that allows nothing


@dataclass(frozen=True)
class Candidate:
    """One drafted token on its way to the target."""

    token: int
    confidence: float | None = None
    drawn_from: Tensor | None = None


class Sampler:
    """Draws one row's draft for one round, left to right.

    Every draw is verified, whatever `propose` returns. A drafter that could drop or swap a token after seeing
    it would change the distribution that the token came from, and with it the output's.
    """

    def __init__(
        self,
        drawn: list[Candidate],
        output: Output,
        row: Row,
        limit: int,
        pays: Callable[[int], bool],
        barred: frozenset[int],
    ) -> None:
        """`pays(n)` says whether a draw after `n` is worth its step, and `barred` tokens are never drawn."""
        self._drawn, self._output, self._row, self._limit, self._pays = drawn, output, row, limit, pays
        self._barred = [token for token in barred if 0 <= token < output.vocab_size]

    def wants_more(self) -> bool:
        """Whether another draw is worth a draft step. False at the round's limit, after EOS, and when unsure."""
        drawn = self._drawn
        if len(drawn) >= self._limit or (drawn and drawn[-1].token in self._output.eos_tokens):
            return False
        return self._pays(len(drawn))

    def draw(self, logits: Tensor) -> int:
        """The draft's next token, from raw `logits` [vocab] under the call's sampling settings."""
        output = self._output
        logits = logits.detach().reshape(-1).to(output.device, torch.float32)
        logits = F.pad(logits, (0, output.vocab_size - len(logits)), value=_NEVER)  # cuts a longer one
        logits = logits.nan_to_num(nan=_NEVER).clamp_(_NEVER, -_NEVER)
        if self._barred:
            logits[self._barred] = -torch.inf
        probs = output.preview(self._row, [candidate.token for candidate in self._drawn], logits).softmax(-1)
        if not probs.sum() > 0:  # nothing is allowed, so any fixed token will do
            candidate = Candidate(0, 0.0)
        else:
            token = int(torch.multinomial(probs, 1) if output.sampling else probs.argmax())
            candidate = Candidate(token, float(probs[token]), probs if output.sampling else None)
        self._drawn.append(candidate)
        return candidate.token
