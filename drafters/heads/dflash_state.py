"""Draft a block with a DFlash or DSpark head: one pass for all rows, and then a draw at each position."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from spec_plugins import BatchSampler, Call, DraftRequest

from .attention import Pass, kv_shapes
from .cache import HeadCache
from .dflash import DFlashModel
from .state import HeadState, Unread, last_of

MIN_SURVIVAL = 0.05  # a draft ends where DSpark's confidence head gives it a lower probability of full acceptance


class DFlashState(HeadState):
    expected_acceptance = 0.8
    head: DFlashModel

    def __init__(self, call: Call, head: DFlashModel) -> None:
        super().__init__(call, head, head.config.target_layers, kv_shapes(head))
        self.round_cost = call.cost(head, head.config.block_size)

    def read(self, cache: HeadCache, unread: Unread) -> tuple[()]:
        batch = Pass.after(self.head, cache, unread.starts, unread.taps.shape[1])
        self.head.cache_context(unread.taps.flatten(0, 1), batch)
        return ()

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        cache, unread, by_row, rows = self.catch_up(requests, self.head.config.block_size)
        # A graph's shapes are fixed, so it makes logits for the whole block.
        length = self.head.config.block_size if self.call.on_device else max(request.max_tokens for request in requests)
        anchors, logits, hidden = self.workspace.run("block", partial(self._block, cache, length), *unread)
        self.commit(requests)
        drafts = _draw_block(self.head, self.call.batch_sampler(by_row), anchors, logits, hidden)
        return [drafts[row] for row in rows]

    def _block(self, cache: HeadCache, length: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        unread = Unread(*inputs)
        size = self.head.config.block_size
        self.read(cache, unread)
        anchors = last_of(unread.following, unread.counts)
        batch = Pass.after(self.head, cache, unread.starts + unread.counts, size)
        return anchors, *self.head(anchors, batch, length)


def _draw_block(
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
