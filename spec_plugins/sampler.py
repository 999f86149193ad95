"""The sampler that a drafter draws through. It keeps the distribution of each draw for the verifier."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins.output import Output, Row
from spec_plugins.running import graphs

_NEVER = -1e9  # finite, because some processors fail on a row that allows nothing


@dataclass(frozen=True)
class Candidate:
    """One drafted token on its way to the target."""

    token: int
    confidence: float | None = None
    drawn_from: Tensor | None = None
    unseen: Tensor | None = None  # the token, while only the device knows it and `token` is -1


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
        self.on_device = output.on_device and not drawn

    def wants_more(self) -> bool:
        """Whether another draw is worth a draft step. False at the round's limit, after EOS, and when unsure."""
        drawn = self._drawn
        if len(drawn) >= self._limit or (drawn and drawn[-1].token in self._output.eos_tokens):
            return False
        return self._pays(len(drawn))

    def draw(self, logits: Tensor) -> int:
        """The draft's next token, from raw `logits` [vocab] under the call's sampling settings."""
        output = self._output
        draft = [each.token if each.unseen is None else int(each.unseen) for each in self._drawn]
        probs = output.preview(self._row, draft, self._sound(logits.reshape(-1))).softmax(-1)
        if not probs.sum() > 0:  # nothing is allowed, so any fixed token will do
            candidate = Candidate(0, 0.0)
        else:
            with graphs.CAPTURING:
                token = int(torch.multinomial(probs, 1) if output.sampling else probs.argmax())
            candidate = Candidate(token, float(probs[token]), probs if output.sampling else None)
        self._drawn.append(candidate)
        self.on_device = False
        return candidate.token

    def _sound(self, logits: Tensor) -> Tensor:
        """Finite, of the target's size, and on its device."""
        output = self._output
        logits = logits.detach().to(output.device, torch.float32)
        logits = F.pad(logits, (0, output.vocab_size - logits.shape[-1]), value=_NEVER)  # cuts a longer one
        logits = logits.nan_to_num(nan=_NEVER).clamp_(_NEVER, -_NEVER)
        for token in self._barred:
            logits[..., token] = -torch.inf
        return logits


def draw_unseen(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    """A draw for each sampler, from `logits` [samplers, vocab]. The tokens stay on the device."""
    output = samplers[0]._output
    earlier = [each.unseen for sampler in samplers for each in sampler._drawn if each.unseen is not None]
    drafts = torch.stack(earlier) if earlier else torch.empty(0, dtype=torch.long, device=output.device)
    drafts = drafts.view(len(samplers), len(samplers[0]._drawn))
    rows = [sampler._row for sampler in samplers]
    scores = output.preview_block(rows, drafts, samplers[0]._sound(logits)[:, None])[:, 0]
    if output.sampling:
        probs = scores.softmax(-1).nan_to_num(nan=1 / output.vocab_size)  # where nothing is allowed, anything will do
        with graphs.CAPTURING:
            tokens = torch.multinomial(probs, 1)[:, 0]
    else:
        tokens = scores.argmax(-1)
    for index, sampler in enumerate(samplers):
        sampler._drawn.append(Candidate(-1, drawn_from=probs[index] if output.sampling else None, unseen=tokens[index]))
        sampler.on_device = False
    return tokens
