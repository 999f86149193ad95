"""Grow an EAGLE-3 tree on the device. Each level has a fixed number of nodes: the trunk's, and the likeliest others."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins import Call, Draft, DraftRequest

from ..eagle3 import Eagle3Model
from ..eagle3_state import CHILDREN, MIN_PROPOSED, TreeNode, as_draft
from .attention import PaddedPass, kv_shapes
from .state import StaticHeadState, Unread, last_of

LEVEL_WIDTH = 4  # the nodes of a level that get children, in one row
MAX_LEVEL_NODES = 64  # the nodes of a level that get children, in all rows together


class StaticEagle3State(StaticHeadState):
    supports_trees = True
    num_kept = 1  # the root's position, which the first level reads
    head: Eagle3Model

    def __init__(self, call: Call, head: Eagle3Model) -> None:
        super().__init__(call, head, head.config.target_layers, kv_shapes(head))
        self.cost = call.cost(head)

    def read(self, buffers: Sequence[Tensor], unread: Unread) -> tuple[Tensor]:
        """Return the feature [rows, width] of each row's last position."""
        features = self.head.features(unread.taps.flatten(0, 1))
        batch = PaddedPass.after(self.head, buffers, unread.starts, unread.taps.shape[1])
        self.head.cache_context(unread.following.flatten(), features, batch)
        return (last_of(features.unflatten(0, unread.following.shape), unread.counts),)

    def propose_batch(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        spare = LEVEL_WIDTH * max(request.max_tokens for request in requests)
        buffers, unread, by_row = self.catch_up(requests, spare)
        width = max(1, min(LEVEL_WIDTH, MAX_LEVEL_NODES // len(by_row)))
        roots, drawn, *frontier = self.workspace.run("root", partial(self._root, buffers, width), *unread)
        self.commit(requests)
        sampler = self.call.batch_sampler(by_row)
        levels: list[tuple[Tensor, ...]] = []  # each level's picks, confidences and children
        while sampler.wants_more():
            depth = torch.tensor(len(levels), device="cpu")
            logits, picks, *frontier = self.workspace.run(
                "level", partial(self._level, buffers), roots, depth, drawn, *frontier
            )
            levels.append((picks, *frontier[-2:]))
            drawn = sampler.draw(logits)
        trunks, tables = sampler.finish(*(torch.stack(column, dim=1) for column in zip(*levels, strict=True)))
        return [
            _draft(trunks[request.row], zip(*(table[request.row].tolist() for table in tables), strict=True))
            for request in requests
        ]

    def _root(self, buffers: Sequence[Tensor], width: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Read the context. Return the roots' positions, their tokens, and a frontier whose only child is the root."""
        unread = Unread(*inputs)
        (features,) = self.read(buffers, unread)
        roots = unread.starts + (unread.counts - 1).clamp_min(0)
        drawn = last_of(unread.following, unread.counts)
        shape = len(roots), width, min(CHILDREN, self._vocab_size)
        visible = torch.arange(buffers[0].shape[2], device=roots.device) < roots[:, None]
        paths = (torch.arange(width, device=roots.device) == 0).float().expand(shape[:2])
        confidences = (torch.arange(shape[2], device=roots.device) == 0).float().expand(shape)
        frontier = features[:, None].expand(-1, width, -1), visible[:, None].expand(-1, width, -1), paths, confidences
        return roots, drawn, *frontier, drawn[:, None, None].expand(shape)

    def _level(
        self,
        buffers: Sequence[Tensor],
        roots: Tensor,
        depth: Tensor,
        drawn: Tensor,
        features: Tensor,
        visible: Tensor,
        paths: Tensor,
        confidences: Tensor,
        children: Tensor,
    ) -> tuple[Tensor, ...]:
        """Run the trunk's `drawn` token [rows], and the likeliest other `children` [rows, width, count] of a frontier.

        Each node of the frontier has its output in `features`, the slots that it sees in `visible`, the probability of
        its path in `paths`, and that of each child in `confidences`. The trunk's node comes first.
        Return the trunk's logits, the index in `children` of each other node, and those five for the new frontier.
        """
        rows, width, count = children.shape
        device = children.device
        is_drawn = (children == drawn[:, None, None]) & (torch.arange(width, device=device) == 0)[:, None]
        probabilities = paths[..., None] * confidences
        branch_paths, picks = probabilities.masked_fill(is_drawn, 0).flatten(1).topk(width - 1)
        paths = torch.cat([(probabilities * is_drawn).sum((1, 2))[:, None], branch_paths], dim=1)
        tokens = torch.cat([drawn[:, None], children.flatten(1).gather(1, picks)], dim=1)
        parents = torch.arange(rows, device=device)[:, None], F.pad(picks // count, (1, 0))

        keys = torch.arange(visible.shape[2], device=device)
        roots = roots[:, None]
        slots = (roots + depth * width + torch.arange(width, device=device)).clamp_max(len(keys) - 1)
        visible = visible[parents] | (keys == slots[..., None])
        positions = torch.where(keys < roots, keys, roots + (keys - roots) // width)
        batch = PaddedPass(self.head, buffers, slots, positions, visible)
        logits, features = self.head(tokens.flatten(), features[parents].flatten(0, 1), batch)

        logits = logits.unflatten(0, (rows, width))
        confidences, children = logits.float().softmax(-1).nan_to_num().topk(count)
        if self.head.target_ids is not None:
            children = self.head.target_ids[children]
        frontier = features.unflatten(0, (rows, width)), visible, paths, confidences, children
        return self.head.in_target_vocab(logits[:, 0]), picks, *frontier

    @property
    def _vocab_size(self) -> int:
        return self.head.config.draft_vocab_size


def _draft(drawn: Sequence[int], levels: Iterator[tuple[list[int], list[list[float]], list[list[int]]]]) -> Draft:
    """Build one row's tree from its trunk, and from each level's `picks`, `confidences` and `children`."""
    trunk = [TreeNode(-1)]
    branches: list[TreeNode] = []
    level_branches: dict[int, TreeNode] = {}  # the latest level's branches, by their index in its `children`
    for token, (picks, confidences, children) in zip(drawn, levels, strict=False):
        frontier = [trunk[-1], *map(level_branches.get, picks)]
        level_branches = {}
        trunk.append(trunk[-1].child(token, dict(zip(children[0], confidences[0], strict=True)).get(token, 0.0)))
        for index, parent in enumerate(frontier):
            for rank, (candidate, confidence) in enumerate(zip(children[index], confidences[index], strict=True)):
                if parent and (index, candidate) != (0, token) and parent.probability * confidence >= MIN_PROPOSED:
                    level_branches[index * len(children[0]) + rank] = parent.child(candidate, confidence)
        branches += level_branches.values()
    return as_draft(trunk[1:], branches)
