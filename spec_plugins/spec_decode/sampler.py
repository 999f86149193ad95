"""The sampler that a drafter draws through. It adds each draw to the tree, with its distribution."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins.request import Request
from spec_plugins.spec_decode import exactness, tuning
from spec_plugins.spec_decode.acceptance import log_odds
from spec_plugins.spec_decode.tree import Node
from spec_plugins.utils.generators import CAPTURING
from spec_plugins.utils.transfers import download, to_device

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
        logits = to_device(logits.detach(), device).float()
        logits = F.pad(logits, (0, self.size - logits.shape[-1]), value=_NEVER)  # a negative pad cuts
        logits = logits.nan_to_num(nan=_NEVER).clamp_(_NEVER, -_NEVER)
        for token in self.barred:
            if 0 <= token < self.size:
                logits[..., token].fill_(-torch.inf)
        return logits


class DraftSampler:
    """Implements `Sampler`. Its other public members are for the core alone."""

    def __init__(self, step: "DraftStep", request: Request, path: Sequence[Node], max_tokens: int) -> None:
        self.request = request
        self.max_tokens = max_tokens
        self.vocabulary = step.vocabulary
        self.path = list(path)  # from the tree's root to the last draw
        self.drawn: list[Node] = []
        self.pending_guess: list[int] | None = None  # the rest of a guess, while the draws have matched it
        self.num_steps = 0  # the drafter's forward passes: one for each guess, and for each draw that had none
        self.step = step
        self._drafter = step.drafter
        self.is_random = step.leads and exactness.draws_at_random(request)
        self.must_verify = self.is_random or (step.leads and step.keeps_greedy_draws)

    @property
    def new_tokens(self) -> list[int]:
        """The request's output so far, then the draft up to the last draw."""
        return [*self.request.output_ids, *self.path[-1].draft]

    @property
    def is_full(self) -> bool:
        """Whether the draft has reached its limit, or a stop token."""
        has_stopped = bool(self.drawn) and self.drawn[-1].token in self.request.params.stop_tokens
        return has_stopped or len(self.drawn) >= self.max_tokens

    def wants_more(self) -> bool:
        return not self.is_full and self.step.wants_more(self)

    def guess(self) -> list[int]:
        if self.pending_guess is not None:
            return []
        self.pending_guess = self.step.guess(self)
        self.num_steps += 1
        return list(self.pending_guess)

    def draw(self, logits: Tensor) -> int:
        self.step.finish_device_draws()  # or a drafter could choose where they go in the draft after seeing them
        logits = self.vocabulary.sanitize(logits.reshape(-1), self.request.sampling.pipeline.device)
        probs = self.request.sampling.pipeline.process_draft(self.new_tokens, logits).softmax(-1)
        if self.request.sampling.noise:
            probs = shifted_by_noise(probs, self.noise())
        top = probs.topk(min(1 + self.step.num_alternatives, len(probs)))
        drawn = draw_from(probs, self.request) if self.is_random else top.indices[:1]
        on_host = download(drawn, probs[drawn], top.indices, top.values)
        (token,), (prob,), top_tokens, top_probs = (tensor.tolist() for tensor in on_host)
        token = self.add_draw(probs, token, prob, top_tokens, top_probs)
        self.step.after_draw(self)
        return token

    def draw_block(self, logits: Tensor) -> list[int]:
        tokens = []
        for at_position in logits.reshape(-1, logits.shape[-1]):
            if not self.wants_more():
                break
            tokens.append(self.draw(at_position))
        return tokens

    def noise(self, ahead: int = 0) -> Tensor:
        """Return the verifier's noise [vocab] for the next draw, or for the draw `ahead` positions after it."""
        request = self.request
        assert request.sampling.noise is not None
        index = len(request.output_ids) + self.path[-1].depth + ahead
        return request.sampling.noise.expected(index, self.vocabulary.size)[request.row]

    def add_draw(self, probs: Tensor, token: int, prob: float, top_tokens: list[int], top_probs: list[float]) -> int:
        """Add a `token` that came from `probs` [vocab], with its runners-up. Return the token that was added."""
        if not top_probs[0] > 0:  # nothing is allowed, so any fixed token will do
            node = self.path[-1].add_candidate(0, self._drafter.draw_estimator, log_odds(0, 1))
        else:
            node = self._add_with_alternatives(token, prob, top_tokens, top_probs)
            node.draft_probs = probs if self.is_random else None
        self._advance(node)
        return node.token

    def _add_with_alternatives(self, token: int, prob: float, top_tokens: list[int], top_probs: list[float]) -> Node:
        tip = self.path[-1]
        top = zip(top_tokens, top_probs, strict=True)
        alternatives = [(candidate, p) for candidate, p in top if candidate != token and p > 0]
        del alternatives[self.step.num_alternatives :]
        rest = (1 + tuning.TAIL_SHARE) * (1 - prob) - sum(p for _, p in alternatives)
        node = tip.add_candidate(token, self._drafter.draw_estimator, log_odds(prob, rest))
        for alternative, p in alternatives:
            tip.add_candidate(alternative, self._drafter.alternative_estimator, log_odds(p, rest))
        return node

    def _advance(self, node: Node) -> None:
        if self.must_verify:
            self.path[-1].must_verify = node
        self.path.append(node)
        self.drawn.append(node)
        guess = self.pending_guess
        if guess is None:
            self.num_steps += 1
        self.pending_guess = guess[1:] if guess and guess[0] == node.token else None


def shifted_by_noise(probs: Tensor, noise: Tensor) -> Tensor:
    """Return a distribution whose likeliest token is the one that a draw with the verifier's `noise` would give."""
    probs = probs / noise
    return probs / probs.sum(-1, keepdim=True)


def draw_from(probs: Tensor, request: Request) -> Tensor:
    """Draw a token [..., 1] from each row of `probs`. A row that allows nothing is NaN; its draw goes unused."""
    with CAPTURING, request.sampling.generator:
        return torch.multinomial(probs.nan_to_num(nan=1), 1)
