"""One request's draft for one round. The drafters' proposals are merged into a tree, which may be a chain."""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import count, pairwise
from typing import NamedTuple

from torch import Tensor

from spec_plugins.spec_decode.acceptance import AcceptanceEstimator
from spec_plugins.stats import Origin


class Node:
    """A drafted token. It is accepted after its parent with the estimated probability `odds / parent.total_odds`."""

    def __init__(self, token: int, parent: "Node | None" = None) -> None:
        self.draft: tuple[int, ...] = () if parent is None else (*parent.draft, token)  # the tokens after the root
        self.token = token
        self.depth = len(self.draft)
        self.children: list[Node] = []
        self.must_verify: Node | None = None  # the child that was drawn, which no policy may drop
        self.draft_probs: Tensor | None = None  # [vocab], if this token was drawn at random
        self.index: int | None = None  # in the target's pass, if it is scheduled
        self.evidence: dict[AcceptanceEstimator, float] = {}  # from each drafter that proposed it
        self.odds = 0.0
        self.total_odds = 1.0  # of its children, and 1 for all tokens that are not drafted

    @property
    def tested_child(self) -> "Node | None":
        """The child that the verifier rules on. A sibling is followed only if it holds the emitted token."""
        if self.must_verify is not None and self.must_verify.index is not None:
            return self.must_verify
        return max((child for child in self.children if child.index), key=lambda child: child.odds, default=None)

    def add_candidate(self, token: int, estimator: AcceptanceEstimator, evidence: float) -> "Node":
        """Return the child for `token`, which is added unless another drafter has proposed it already."""
        child = next((child for child in self.children if child.token == token), None)
        if child is None:
            child = Node(token, self)
            self.children.append(child)
        child.evidence[estimator] = evidence
        # Drafters see much the same context, so their agreement adds nothing to the surest one's odds.
        odds = max(proposer.odds(value) for proposer, value in child.evidence.items())
        self.total_odds = self.total_odds + odds - child.odds
        child.odds = odds
        return child

    def likeliest_chain(self) -> Iterator[tuple["Node", float]]:
        """Yield the nodes of the best chain below this one, each with its probability given its parent."""
        node = self
        while node.children:
            parent = node
            node = max(parent.children, key=lambda child: child.odds)
            yield node, node.odds / parent.total_odds

    def update_estimators(self, token: int, batch_size: int = 1) -> None:
        """Tell the children's estimators that `token` was emitted. Each drafter is scored on its own candidates."""
        candidates = [
            (estimator, estimator.odds(evidence), child)
            for child in self.children
            for estimator, evidence in child.evidence.items()
        ]
        totals: dict[str, float] = {}
        for estimator, odds, _ in candidates:
            totals[estimator.drafter] = totals.get(estimator.drafter, 1.0) + odds
        for estimator, odds, child in candidates:
            estimator.update(odds / totals[estimator.drafter], child.token == token, batch_size)


class Ranking(NamedTuple):
    nodes: list[Node]  # in the order to schedule them, so each comes after its parent
    probabilities: list[float]  # that each node is accepted
    num_must_verify: int  # the nodes that must be verified come first


def path_probability(path: Sequence[Node]) -> float:
    """Return the probability that all of `path` is accepted, given its first node."""
    return math.prod(node.odds / parent.total_odds for parent, node in pairwise(path))


class Tree:
    """Its root is the request's last token. Drafters grow it, part of it is scheduled, and verification follows it."""

    def __init__(self, last_token: int, chain: Sequence[int] = ()) -> None:
        """A given `chain` is scheduled at once."""
        self.root = Node(last_token)
        self.root.index = 0
        self.nodes = [self.root]  # the scheduled nodes, which the target reads
        self.current: Node | None = self.root  # None once the output has left the scheduled nodes
        self.emitted: list[tuple[Node, int]] = []  # each node on the accepted path, and the token emitted after it
        for token in chain:
            node = Node(token, self.nodes[-1])
            self.nodes[-1].children.append(node)
            self.schedule([node])

    @property
    def parents(self) -> list[int]:
        """The index of each scheduled node's parent, and -1 for the root."""
        parents = list(range(-1, len(self.nodes) - 1))
        for index, node in enumerate(self.nodes):
            for child in node.children:
                if child.index is not None:
                    parents[child.index] = index
        return parents

    @property
    def is_chain(self) -> bool:
        return self.nodes[-1].depth == len(self.nodes) - 1

    @property
    def tested_chain(self) -> list[Node]:
        """The root, the child that the verifier tests there, and so on down."""
        chain = [self.root]
        while node := chain[-1].tested_child:
            chain.append(node)
        return chain

    @property
    def path(self) -> list[int]:
        """The indices of the nodes after which a token was emitted. Their keys and values stay in the KV cache."""
        return [node.index or 0 for node, _ in self.emitted]

    @property
    def accepted(self) -> list[Node]:
        nodes = [node for node, _ in self.emitted[1:]]
        if self.current and self.emitted:
            nodes.append(self.current)
        return nodes

    def rank(self, allow_branches: bool, max_nodes: int, max_depth: int) -> Ranking:
        """Rank the nodes that must be verified, then the others by probability."""
        nodes = [self.root]
        probabilities = [1.0]
        order = count()
        while (drawn := nodes[-1].must_verify) is not None and len(nodes) <= min(max_depth, max_nodes):
            probabilities.append(probabilities[-1] * drawn.odds / nodes[-1].total_odds)
            nodes.append(drawn)
        num_must_verify = len(nodes) - 1
        heap: list[tuple[float, int, Node]] = []
        expanded = 0 if allow_branches else num_must_verify  # the nodes whose children are on the heap
        while len(nodes) <= max_nodes:
            for parent, probability in zip(nodes[expanded:], probabilities[expanded:], strict=True):
                if parent.depth >= max_depth:
                    continue
                for child in parent.children:
                    if child is not parent.must_verify:
                        heapq.heappush(heap, (-probability * child.odds / parent.total_odds, next(order), child))
            if not heap:
                break
            negated, _, node = heapq.heappop(heap)
            expanded = len(nodes)
            if not allow_branches:
                heap = []
            nodes.append(node)
            probabilities.append(-negated)
        return Ranking(nodes[1:], probabilities[1:], num_must_verify)

    def schedule(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            node.index = len(self.nodes)
            self.nodes.append(node)

    def pad(self) -> None:
        """Lengthen a scheduled chain by a token that the target reads and that cannot be accepted."""
        self.schedule([Node(self.root.token, self.nodes[-1])])

    def follow(self, token: int) -> Origin:
        """Emit `token` after the current node, and move to the scheduled child that holds it."""
        node = self.current
        assert node is not None
        self.emitted.append((node, token))
        scheduled = [child for child in node.children if child.index]
        self.current = next((child for child in scheduled if child.token == token), None)
        if self.current:
            return "accepted"
        if scheduled:
            return "recovered"
        return "bonus" if node.depth else "plain"
