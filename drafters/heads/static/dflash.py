"""Draft a block with a DFlash or DSpark head. The new context and the block are one pass of fixed shape."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from spec_plugins import Call, DraftRequest

from ..dflash import DFlashModel
from ..dflash_state import DFlashState, draw_block
from .attention import PaddedPass, kv_shapes
from .state import StaticHeadState, Unread, last_of


class StaticDFlashState(StaticHeadState):
    expected_acceptance = DFlashState.expected_acceptance
    head: DFlashModel

    def __init__(self, call: Call, head: DFlashModel) -> None:
        super().__init__(call, head, head.config.target_layers, kv_shapes(head))
        self.round_cost = call.cost(head, head.config.block_size)

    def read(self, buffers: Sequence[Tensor], unread: Unread) -> tuple[()]:
        batch = PaddedPass.after(self.head, buffers, unread.starts, unread.taps.shape[1])
        self.head.cache_context(unread.taps.flatten(0, 1), batch)
        return ()

    def propose_batch(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        buffers, unread, by_row = self.catch_up(requests, self.head.config.block_size)
        anchors, logits, hidden = self.workspace.run("block", partial(self._block, buffers), *unread)
        self.commit(requests)
        drafts = draw_block(self.head, self.call.batch_sampler(by_row), anchors, logits, hidden)
        return [drafts[request.row] for request in requests]

    def _block(self, buffers: Sequence[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        unread = Unread(*inputs)
        size = self.head.config.block_size
        self.read(buffers, unread)
        anchors = last_of(unread.following, unread.counts)
        batch = PaddedPass.after(self.head, buffers, unread.starts + unread.counts, size)
        return anchors, *self.head(anchors, batch, size)
