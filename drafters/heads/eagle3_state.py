"""Draft a tree with an EAGLE-3 head, one pass for each level.

The trunk is drawn through the sampler. Other branches are fixed guesses, and grow where the head is sure of the whole
path to them (EAGLE-2, arXiv 2406.16858).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import Tensor

from spec_plugins import Call, Draft, DraftRequest

from .attention import PackedPass, RowCache, Segment
from .eagle3 import Eagle3Model
from .state import Context, HeadState

WIDTH = 4  # nodes of a level that get children, over all rows: a CPU runs this many tokens for the price of one
CHILDREN = 4  # of each such node
MIN_EXPANDED = 0.1  # the least path probability at which a node gets children
MIN_PROPOSED = 0.02  # the least path probability at which a node is proposed


@dataclass(eq=False)
class TreeNode:
    token: int
    parent: "TreeNode | None" = None
    confidence: float = 1.0  # given its parent
    probability: float = 1.0  # of the path to it

    def child(self, token: int, confidence: float) -> "TreeNode":
        return TreeNode(token, self, confidence, self.probability * confidence)


def as_draft(trunk: Sequence[TreeNode], branches: Sequence[TreeNode]) -> Draft:
    """Flatten a tree into a `Draft`. The likeliest branches come first, since the end of the draft may be cut.

    The trunk's confidence is NaN, since the sampler has its own estimate for the tokens that it drew.
    """
    nodes = [*trunk, *sorted(branches, key=attrgetter("probability"), reverse=True)]
    indices: dict[TreeNode | None, int] = {node: index for index, node in enumerate(nodes)}
    return Draft(
        tokens=[node.token for node in nodes],
        confidence=[math.nan] * len(trunk) + [node.confidence for node in nodes[len(trunk) :]],
        parents=[indices.get(node.parent, -1) for node in nodes],
    )


class _Tree:
    def __init__(self, request: DraftRequest, context: Context, feature: Tensor) -> None:
        self.request = request
        self._context = context
        root = TreeNode(request.tokens[-1])
        self.frontier = [root]  # the trunk's node comes first
        self.features = {root: feature}  # [width] for each node: its parent's output
        self._slots: dict[TreeNode | None, tuple[int, ...]] = {None: ()}  # of a node's path, counted from the root's
        self._trunk: list[TreeNode] = []
        self._branches: list[TreeNode] = []
        self._num_slots = 0

    def segment(self) -> Segment:
        """Assign KV cache slots to the frontier's nodes, and return their segment of the next pass."""
        first = self._num_slots
        self._num_slots += len(self.frontier)
        for slot, node in enumerate(self.frontier, first):
            self._slots[node] = (*self._slots[node.parent], slot)
        paths = [self._slots[node] for node in self.frontier]
        ancestors = torch.tensor([[slot in path for slot in range(self._num_slots)] for path in paths])
        positions = [self._context.num_cached + len(self._trunk)] * len(self.frontier)
        return Segment(self._context.cache, positions, ancestors)

    def grow(self, logits: Tensor, features: Tensor, width: int) -> None:
        """Add the children of the frontier, given its `logits` [nodes, vocab] and its outputs."""
        token = self.request.sampler.draw(logits[0])
        probs = logits.float().softmax(-1)

        def child(index: int, token: int, confidence: float) -> TreeNode:
            node = self.frontier[index].child(token, confidence)
            self.features[node] = features[index]
            return node

        self._trunk.append(child(0, token, float(probs[0, token]) if token < probs.shape[1] else 0.0))
        confidences, candidates = (tensor.tolist() for tensor in probs.topk(min(CHILDREN, probs.shape[1])))
        children = [
            child(index, candidate, confidence)
            for index in range(len(self.frontier))
            for candidate, confidence in zip(candidates[index], confidences[index], strict=True)
            if (index, candidate) != (0, token) and self.frontier[index].probability * confidence >= MIN_PROPOSED
        ]
        self._branches += children
        likeliest = sorted(children, key=attrgetter("probability"), reverse=True)[: width - 1]
        self.frontier = [self._trunk[-1], *(node for node in likeliest if node.probability >= MIN_EXPANDED)]

    def draft(self) -> Draft:
        return as_draft(self._trunk, self._branches)


class Eagle3State(HeadState):
    supports_trees = True
    head: Eagle3Model

    def __init__(self, call: Call, head: Eagle3Model) -> None:
        super().__init__(call, head, head.config.target_layers)
        self.cost = call.cost(head)

    def new_cache(self) -> RowCache:
        return RowCache()

    def propose_batch(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        trees = growing = self._roots(requests)
        while growing := [tree for tree in growing if tree.request.sampler.wants_more()]:
            tokens = [node.token for tree in growing for node in tree.frontier]
            sizes = [len(tree.frontier) for tree in growing]
            features = torch.stack([tree.features[node] for tree in growing for node in tree.frontier])
            logits, features = self.head(tokens, features, PackedPass([tree.segment() for tree in growing], self.head))
            outputs = zip(self.head.in_target_vocab(logits).split(sizes), features.split(sizes), strict=True)
            for tree, output in zip(growing, outputs, strict=True):
                tree.grow(*output, width=max(1, WIDTH // len(growing)))
        return [tree.draft() for tree in trees]

    def _roots(self, requests: Sequence[DraftRequest]) -> list[_Tree]:
        """Drop the last draft from the KV cache, and return a new tree for each request.

        The accepted positions are cached from the target's true features, except the last, which becomes the root.
        """
        contexts = [self.contexts[request.row] for request in requests]
        sizes = [len(context.tokens) for context in contexts]
        features = self.head.features(torch.cat([context.unread() for context in contexts])).split(sizes)
        tokens = [token for context in contexts for token in context.tokens[1:]]
        segments = [context.next_segment(len(context.tokens) - 1) for context in contexts]
        if tokens:
            context_features = torch.cat([row_features[:-1] for row_features in features])
            self.head.cache_context(tokens, context_features, PackedPass(segments, self.head))
        return list(map(_Tree, requests, contexts, (row_features[-1] for row_features in features)))
