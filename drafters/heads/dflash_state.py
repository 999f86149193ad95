"""Draft a block with a DFlash or DSpark head: one pass for all rows, and then a draw at each position."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spec_plugins import BatchSampler, Call, DraftRequest

from .attention import PackedPass, RowCache, Segment
from .dflash import DFlashModel
from .state import HeadState

MIN_SURVIVAL = 0.05  # a draft ends where DSpark's confidence head gives it a lower probability of full acceptance


class DFlashState(HeadState):
    expected_acceptance = 0.8
    head: DFlashModel

    def __init__(self, call: Call, head: DFlashModel) -> None:
        super().__init__(call, head, head.config.target_layers)
        self.round_cost = call.cost(head, head.config.block_size)

    def new_cache(self) -> RowCache:
        return RowCache()

    def propose_batch(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        head = self.head
        length = max(request.max_tokens for request in requests)
        anchors = torch.tensor([request.tokens[-1] for request in requests], device=head.norm.weight.device)
        logits, hidden = head(anchors, PackedPass(self._blocks(requests), head), length)
        return draw_block(head, self.call.batch_sampler(requests), anchors, logits, hidden)

    def _blocks(self, requests: Sequence[DraftRequest]) -> list[Segment]:
        """Drop the last round's block, cache the new context, and return where each row's next block lies."""
        contexts = [self.contexts[request.row] for request in requests]
        taps = torch.cat([context.unread() for context in contexts])
        segments = [context.next_segment(len(context.tokens)) for context in contexts]
        if len(taps):
            self.head.cache_context(taps, PackedPass(segments, self.head))
        size = self.head.config.block_size
        return [Segment(context.cache, range(context.num_cached, context.num_cached + size)) for context in contexts]


def draw_block(
    head: DFlashModel, sampler: BatchSampler, anchors: Tensor, logits: Tensor, hidden: Tensor
) -> list[list[int]]:
    """Return each row's draft, given its newest token and the outputs of `head`. A draw depends on the one before."""
    previous = anchors
    markov_state = None
    allowed = None
    survival = torch.ones_like(anchors, dtype=torch.float32)
    for position in range(logits.shape[1]):
        if not sampler.wants_more():
            break
        ids = previous.clamp(0, head.config.vocab_size - 1)
        scores = logits[:, position]
        output = hidden[:, position]
        if head.confidence_head is not None:  # it needs only the previous token, so a draft can end before this draw
            survival = survival * head.confidence_head(ids, output, head.markov_head)
            allowed = survival >= MIN_SURVIVAL if position else None
        if head.markov_head is not None:
            bias, markov_state = head.markov_head(ids, output, markov_state)
            scores = scores + bias
        scores = head.in_target_vocab(scores)
        if head.candidate_selector is not None:
            scores = head.candidate_selector(scores, ids, output)
        previous = sampler.draw(scores, allowed)
    return sampler.finish()[0]
