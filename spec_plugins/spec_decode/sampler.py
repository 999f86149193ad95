"""The sampler that a drafter draws through. It adds each draw to the tree, with its distribution."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins.request import Request
from spec_plugins.sampling.pipeline import process_blocks
from spec_plugins.spec_decode import exactness, tuning
from spec_plugins.spec_decode.acceptance import log_odds
from spec_plugins.spec_decode.tree import Node
from spec_plugins.utils.generators import CAPTURING
from spec_plugins.utils.transfers import Token

if TYPE_CHECKING:
    from spec_plugins.spec_decode.draft_step import DraftStep

_NEVER = -1e9  # finite, because some processors fail on a row that allows nothing


@dataclass(frozen=True)
class Vocabulary:
    size: int
    barred: frozenset[int]  # placeholders for images and the like, which are never drafted

    def allows(self, token: int) -> bool:
        return 0 <= token < self.size and token not in self.barred

    def sanitize(self, logits: Tensor, device: torch.device) -> Tensor:
        """Return a drafter's `logits` [..., any size] as finite float32 of this size, with barred tokens masked."""
        logits = logits.detach().to(device, torch.float32)
        logits = F.pad(logits, (0, self.size - logits.shape[-1]), value=_NEVER)  # a negative pad cuts
        logits = logits.nan_to_num(nan=_NEVER).clamp_(_NEVER, -_NEVER)
        for token in self.barred:
            if 0 <= token < self.size:
                logits[..., token] = -torch.inf
        return logits


class DraftSampler:
    """Implements `Sampler`. Its other public members are for the core alone."""

    def __init__(self, step: "DraftStep", request: Request, path: Sequence[Node], max_tokens: int) -> None:
        self.request, self.max_tokens, self.vocabulary = request, max_tokens, step.vocabulary
        self.path = list(path)  # from the tree's root to the last draw
        self.drawn: list[Node] = []
        self.pending_guess: list[int] | None = None  # the rest of a guess, while the draws have matched it
        self.num_steps = 0  # the drafter's forward passes: one for each guess, and for each draw that had none
        self._step, self._drafter = step, step.drafter
        self._is_random = step.leads and exactness.draws_at_random(request)
        self.must_verify = self._is_random or (step.leads and step.keeps_greedy_draws)

    @property
    def on_device(self) -> bool:
        """Whether `draw_on_device` may start on this sampler."""
        return self._step.on_device and self.must_verify and not self.drawn

    @property
    def new_tokens(self) -> list[Token]:
        """The request's output so far, then the draft up to the last draw."""
        return [*self.request.output_ids, *(node.input_token for node in self.path[1:])]

    def wants_more(self) -> bool:
        if len(self.drawn) >= self.max_tokens or (
            self.drawn and self.drawn[-1].token in self.request.params.stop_tokens
        ):
            return False
        return self._step.wants_more(self)

    def guess(self) -> list[int]:
        if self.pending_guess is not None:
            return []
        self.pending_guess = self._step.guess(self)
        self.num_steps += 1
        return list(self.pending_guess)

    def draw(self, logits: Tensor) -> int:
        request, tip = self.request, self.path[-1]
        tokens = self.new_tokens
        logits = self.vocabulary.sanitize(logits.reshape(-1), request.pipeline.device)
        probs = request.pipeline.process_draft(tokens, logits).softmax(-1)
        if request.noise:  # with the verifier's noise, the likeliest token is the one that a draw would give
            probs = probs / request.noise.expected(len(tokens), len(probs))[request.row]
            probs = probs / probs.sum()
        top_probs, top_tokens = (each.tolist() for each in probs.topk(min(1 + self._step.num_alternatives, len(probs))))
        if not top_probs[0] > 0:  # nothing is allowed, so any fixed token will do
            node = tip.add_candidate(0, self._drafter.draw_estimator, log_odds(0, 1))
        elif self._is_random:
            with CAPTURING, request.generator:
                token = int(torch.multinomial(probs, 1))
            node = self._add_with_alternatives(token, float(probs[token]), top_tokens, top_probs)
            node.draft_probs = probs
        else:
            node = self._add_with_alternatives(top_tokens[0], top_probs[0], top_tokens, top_probs)
        self._advance(node)
        self._step.after_draw(self)
        return node.token

    def draw_block(self, logits: Tensor) -> list[int]:
        tokens = []
        for at_position in logits.reshape(-1, logits.shape[-1]):
            if not self.wants_more():
                break
            tokens.append(self.draw(at_position))
        return tokens

    def add_device_draw(self, token: Tensor, draft_probs: Tensor | None) -> None:
        """Add a draw whose value the host does not know, and so neither its confidence."""
        node = self.path[-1].add_candidate(
            -1, self._drafter.draw_estimator, self._drafter.draw_estimator.default_evidence
        )
        node.device_token, node.draft_probs = token, draft_probs
        self._advance(node)

    def _add_with_alternatives(self, token: int, prob: float, top_tokens: list[int], top_probs: list[float]) -> Node:
        tip, top = self.path[-1], zip(top_tokens, top_probs, strict=True)
        alternatives = [(other, p) for other, p in top if other != token and p > 0]
        del alternatives[self._step.num_alternatives :]
        rest = (1 + tuning.TAIL_SHARE) * (1 - prob) - sum(p for _, p in alternatives)
        node = tip.add_candidate(token, self._drafter.draw_estimator, log_odds(prob, rest))
        for other, p in alternatives:
            tip.add_candidate(other, self._drafter.alternative_estimator, log_odds(p, rest))
        return node

    def _advance(self, node: Node) -> None:
        if self.must_verify:
            self.path[-1].must_verify = node
        self.path.append(node)
        self.drawn.append(node)
        guess = self.pending_guess
        self.num_steps += guess is None
        self.pending_guess = guess[1:] if guess and guess[0] == node.token else None


def draw_on_device(samplers: Sequence[DraftSampler], logits: Tensor) -> Tensor:
    """Draw for each sampler from `logits` [samplers, vocab], with no host sync. Their settings are the same."""
    requests, vocabulary = [sampler.request for sampler in samplers], samplers[0].vocabulary
    tokens = [sampler.new_tokens for sampler in samplers]
    logits = vocabulary.sanitize(logits, requests[0].pipeline.device)
    scores = process_blocks([request.pipeline for request in requests], tokens, logits[:, None])[:, 0]
    probs = None
    if requests[0].params.do_sample:
        probs = scores.softmax(-1).nan_to_num(nan=1 / vocabulary.size)  # where nothing is allowed, anything will do
    with CAPTURING:
        drawn = scores.argmax(-1) if probs is None else torch.multinomial(probs, 1)[:, 0]
    for index, sampler in enumerate(samplers):
        sampler.add_device_draw(drawn[index], None if probs is None else probs[index])
    return drawn
