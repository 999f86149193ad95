"""Draft a block with a DFlash or DSpark head: one pass for all rows, and then a draw at each position."""

from collections.abc import Sequence
from operator import mul

import torch
from torch import Tensor

from spec_plugins import Call, DraftRequest

from .attention import RowCache, Segment
from .dflash import DFlashModel
from .state import HeadState

MIN_SURVIVAL = 0.05  # the probability, by DSpark's confidence head, that a draft is accepted up to its last token


class DFlashState(HeadState):
    expected_acceptance = 0.8
    head: DFlashModel

    def __init__(self, call: Call, head: DFlashModel) -> None:
        super().__init__(head, head.config.target_layers)
        self.round_cost = call.cost(head, head.config.block_size)

    def new_cache(self) -> RowCache:
        return RowCache()

    def propose_batch(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        head, previous = self.head, [request.tokens[-1] for request in requests]
        logits, hidden = head(previous, self._blocks(requests), max(request.max_tokens for request in requests))
        tokens: list[list[int]] = [[] for _ in requests]
        survival, state, drawing = [1.0] * len(requests), None, list(range(len(requests)))
        for position in range(logits.shape[1]):
            ids = torch.tensor(previous, device=hidden.device).clamp_(0, head.config.vocab_size - 1)
            if head.confidence_head is not None:  # it needs only the token before, so a draft can end before a draw
                confidences = head.confidence_head(ids, hidden[:, position], head.markov_head).tolist()
                survival = list(map(mul, survival, confidences))
                drawing = [index for index in drawing if not position or survival[index] >= MIN_SURVIVAL]
            if not (drawing := [index for index in drawing if requests[index].sampler.wants_more()]):
                break
            scores, state = self._scores(logits[:, position], ids, hidden[:, position], state)
            for index in drawing:
                previous[index] = requests[index].sampler.draw(scores[index])
                tokens[index].append(previous[index])
        return tokens

    def _blocks(self, requests: Sequence[DraftRequest]) -> list[Segment]:
        """Drop the last round's block, cache the new context, and return where each row's next block lies."""
        contexts = [self.contexts[request.row] for request in requests]
        taps = torch.cat([context.unread() for context in contexts])
        segments = [context.next_segment(len(context.tokens)) for context in contexts]
        if len(taps):
            self.head.cache_context(taps, segments)
        size = self.head.config.block_size
        return [Segment(each.cache, range(each.num_cached, each.num_cached + size)) for each in contexts]

    def _scores(
        self, logits: Tensor, previous: Tensor, hidden: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return one position's logits [rows, vocab], given the token before it, and the Markov head's state."""
        if self.head.markov_head is not None:
            bias, state = self.head.markov_head(previous, hidden, state)
            logits = logits + bias
        logits, selector = self.head.in_target_vocab(logits), self.head.candidate_selector
        return logits if selector is None else selector(logits, previous, hidden), state
