"""The sampler that a drafter draws through. It keeps the distribution of each draw for the verifier."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins.output import Output
from spec_plugins.planner import Planner


@dataclass(frozen=True)
class Candidate:
    """One drafted token on its way to the target."""

    token: int
    confidence: float | None
    drawn_from: Tensor | None = None


class Sampler:
    """Draws one round's draft, left to right.

    Every draw is verified, whatever `propose` returns. A drafter that could drop or swap a token after seeing
    it would change the distribution that the token came from, and with it the output's.
    """

    def __init__(self, drawn: list[Candidate], output: Output, planner: Planner, limit: int) -> None:
        self._drawn, self._output, self._planner, self._limit = drawn, output, planner, limit

    def wants_more(self) -> bool:
        """Whether another draw is worth a draft step. False at the round's limit, after EOS, and when unsure."""
        drawn = self._drawn
        if len(drawn) >= self._limit or (drawn and drawn[-1].token in self._output.eos_tokens):
            return False
        return self._planner.wants_more([candidate.confidence for candidate in drawn])

    def draw(self, logits: Tensor) -> int:
        """The draft's next token, from raw `logits` [vocab] under the call's sampling settings."""
        output = self._output
        logits = logits.detach().reshape(-1).to(output.device, torch.float32)
        logits = F.pad(logits, (0, output.vocab_size - len(logits)), value=-torch.inf)  # cuts a longer one
        logits = logits.nan_to_num(nan=-torch.inf, posinf=1e4, neginf=-torch.inf)
        probs = output.preview([candidate.token for candidate in self._drawn], logits).softmax(-1)
        if not probs.sum() > 0:  # nothing is allowed, so any fixed token will do
            candidate = Candidate(0, 0.0)
        else:
            token = int(torch.multinomial(probs, 1) if output.sampling else probs.argmax())
            candidate = Candidate(token, float(probs[token]), probs if output.sampling else None)
        self._drawn.append(candidate)
        return candidate.token
