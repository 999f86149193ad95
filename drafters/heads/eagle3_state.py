"""Draft a tree with an EAGLE-3 head, one pass for each level.

The trunk is drawn through the sampler. Other branches are fixed guesses. A level has room for a fixed number of
nodes: the trunk's, and the others whose whole paths are likeliest (EAGLE-2, arXiv 2406.16858).
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins import Call, Draft, DraftRequest

from .attention import Pass, kv_shapes
from .cache import HeadCache
from .eagle3 import Eagle3Model
from .state import HeadState, Unread, last_of

LEVEL_WIDTH = 4  # the nodes of a level that get children, in one row
HOST_LEVEL_NODES = 4  # the same in all rows together: a CPU runs this many tokens for the price of one
DEVICE_LEVEL_NODES = 64
CHILDREN = 4  # of each such node
MIN_EXPANDED = 0.1  # on the host, the least path probability at which a node gets children
MIN_PROPOSED = 0.02  # the least path probability at which a node is proposed


class Eagle3State(HeadState):
    supports_trees = True
    num_kept = 1  # the root's position, which the first level reads
    head: Eagle3Model

    def __init__(self, call: Call, head: Eagle3Model) -> None:
        super().__init__(call, head, head.config.target_layers, kv_shapes(head))
        self.cost = call.cost(head)

    def read(self, cache: HeadCache, unread: Unread) -> tuple[Tensor]:
        """Return the feature [rows, width] of each row's last position."""
        features = self.head.features(unread.taps.flatten(0, 1))
        batch = Pass.after(self.head, cache, unread.starts, unread.taps.shape[1])
        self.head.cache_context(unread.following.flatten(), features, batch)
        return (last_of(features.unflatten(0, unread.following.shape), unread.counts),)

    def draft(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        spare = LEVEL_WIDTH * max(request.max_tokens for request in requests)
        cache, unread, by_row, rows = self.catch_up(requests, spare)
        level_nodes = DEVICE_LEVEL_NODES if self.call.on_device else HOST_LEVEL_NODES
        width = max(1, min(LEVEL_WIDTH, level_nodes // len(by_row)))
        roots, drawn, *frontier = self.workspace.run("root", partial(self._root, cache, width), *unread)
        self.commit(requests)
        sampler = self.call.batch_sampler(by_row)
        levels: list[tuple[Tensor, ...]] = []  # each level's picks, confidences and children
        while sampler.wants_more():
            depth = torch.tensor(len(levels), device="cpu")
            logits, picks, *frontier = self.workspace.run(
                "level", partial(self._level, cache), roots, depth, drawn, *frontier
            )
            levels.append((picks, *frontier[-2:]))
            drawn = sampler.draw(logits)
        trunks, tables = sampler.finish(*(torch.stack(column, dim=1) for column in zip(*levels, strict=True)))
        return [_draft(trunks[row], zip(*(table[row].tolist() for table in tables), strict=True)) for row in rows]

    def _root(self, cache: HeadCache, width: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Read the context. Return the roots' positions, their tokens, and a frontier whose only child is the root."""
        unread = Unread(*inputs)
        (features,) = self.read(cache, unread)
        roots = unread.starts + (unread.counts - 1).clamp_min(0)
        drawn = last_of(unread.following, unread.counts)
        shape = len(roots), width, min(CHILDREN, self._vocab_size)
        visible = torch.arange(cache.capacity, device=roots.device) < roots[:, None]
        paths = (torch.arange(width, device=roots.device) == 0).float().expand(shape[:2])
        confidences = (torch.arange(shape[2], device=roots.device) == 0).float().expand(shape)
        frontier = features[:, None].expand(-1, width, -1), visible[:, None].expand(-1, width, -1), paths, confidences
        return roots, drawn, *frontier, drawn[:, None, None].expand(shape)

    def _level(
        self,
        cache: HeadCache,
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
        # The host can afford to look, and runs only the nodes that are worth children. They come first.
        live = width if self.call.on_device else 1 + int((branch_paths >= MIN_EXPANDED).any(0).sum())
        batch = Pass(self.head, cache, slots[:, :live], positions, visible[:, :live])
        logits, features = self.head(tokens[:, :live].flatten(), features[parents][:, :live].flatten(0, 1), batch)

        logits = logits.unflatten(0, (rows, live))
        confidences, children = logits.float().softmax(-1).nan_to_num().topk(count)
        if self.head.target_ids is not None:
            children = self.head.target_ids[children]
        outputs = [features.unflatten(0, (rows, live)), confidences, children]
        if live < width:
            outputs = [F.pad(output, (0, 0, 0, width - live)) for output in outputs]
        features, confidences, children = outputs
        return self.head.in_target_vocab(logits[:, 0]), picks, features, visible, paths, confidences, children

    @property
    def _vocab_size(self) -> int:
        return self.head.config.draft_vocab_size


def _draft(drawn: Sequence[int], levels: Iterator[tuple[list[int], list[list[float]], list[list[int]]]]) -> Draft:
    """Build one row's tree from its trunk, and from each level's `picks`, `confidences` and `children`."""
    trunk = [_Node(-1)]
    branches: list[_Node] = []
    level_branches: dict[int, _Node] = {}  # the latest level's branches, by their index in its `children`
    for token, (picks, confidences, children) in zip(drawn, levels, strict=False):
        frontier = [trunk[-1], *map(level_branches.get, picks)]
        level_branches = {}
        trunk.append(trunk[-1].child(token, dict(zip(children[0], confidences[0], strict=True)).get(token, 0.0)))
        for index, parent in enumerate(frontier):
            for rank, (candidate, confidence) in enumerate(zip(children[index], confidences[index], strict=True)):
                if parent and (index, candidate) != (0, token) and parent.probability * confidence >= MIN_PROPOSED:
                    level_branches[index * len(children[0]) + rank] = parent.child(candidate, confidence)
        branches += level_branches.values()
    return _flattened(trunk[1:], branches)


@dataclass(eq=False)
class _Node:
    token: int
    parent: "_Node | None" = None
    confidence: float = 1.0  # given its parent
    probability: float = 1.0  # of the path to it

    def child(self, token: int, confidence: float) -> "_Node":
        return _Node(token, self, confidence, self.probability * confidence)


def _flattened(trunk: Sequence[_Node], branches: Sequence[_Node]) -> Draft:
    """Flatten a tree into a `Draft`. The likeliest branches come first, since the end of the draft may be cut.

    The trunk's confidence is NaN, since the sampler has its own estimate for the tokens that it drew.
    """
    nodes = [*trunk, *sorted(branches, key=attrgetter("probability"), reverse=True)]
    indices: dict[_Node | None, int] = {node: index for index, node in enumerate(nodes)}
    return Draft(
        tokens=[node.token for node in nodes],
        confidence=[math.nan] * len(trunk) + [node.confidence for node in nodes[len(trunk) :]],
        parents=[indices.get(node.parent, -1) for node in nodes],
    )
