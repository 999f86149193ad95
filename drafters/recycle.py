"""Draft a tree from the target's own earlier top candidates (Luo et al. 2024, arXiv 2408.08696).

Every target pass gives the top candidates after each token that it read, rejected ones included. They are stored by the
last token, as in the paper, and also by the last two. The tree takes the likeliest paths through those tables.
"""

import heapq
from dataclasses import dataclass

from spec_plugins import Call, ConfigError, Draft, Drafter, DraftRequest, DraftState, Scored

_MAX_CANDIDATES = 32
_SHARPNESS = 1.5  # scales the logits, since the likeliest token comes more often than its probability says
_NEWEST = 0.25  # the least weight of a new observation against the earlier ones
_TRUST = {2: 0.6, 1: 0.4}  # by the length of a context: the share of the remaining probability that it assigns
_MIN_PROB = 0.01

Context = tuple[int, ...]


@dataclass(frozen=True)
class RecycleDrafter(Drafter):
    """A tree of the target's own earlier top candidates. It needs no model."""

    candidates: int = 8  # stored after each token

    def __post_init__(self) -> None:
        if not 1 <= self.candidates <= _MAX_CANDIDATES:
            raise ConfigError(f"The option 'candidates' must be from 1 to {_MAX_CANDIDATES}, not {self.candidates}.")

    def start(self, call: Call) -> DraftState:
        return RecycleState(self.candidates)


class RecycleState(DraftState):
    """Each row has its own tables, so its drafts never depend on what another row has sampled."""

    supports_trees = True
    looks_ahead = True
    reads_logits = True

    def __init__(self, candidates: int) -> None:
        self._candidates = self.num_top_logits = candidates
        self._tables: dict[Context, tuple[int, dict[int, float]]] = {}  # a count, and each token's mean probability

    def learn(self, scored: Scored) -> None:
        top_logits = scored.top_logits
        top_tokens = scored.top_tokens
        if top_logits is None or top_tokens is None:  # a plugin that wraps this state has not asked for them
            top_logits, top_tokens = scored.logits.topk(min(self._candidates, scored.logits.shape[-1]))
        probs = (top_logits.float() * _SHARPNESS).softmax(-1).nan_to_num()
        rows = zip(scored.tokens, scored.parents, top_tokens.tolist(), probs.tolist(), strict=True)
        for token, parent, candidates, candidate_probs in rows:
            before = (scored.tokens[parent],) if parent >= 0 else tuple(scored.before[-1:])
            for context in {(*before, token), (token,)}:
                self._update(context, candidates, candidate_probs)

    def propose(self, request: DraftRequest) -> Draft:
        tokens: list[int] = []
        confidence: list[float] = []
        parents: list[int] = []
        heap: list[tuple[float, int, int, float, Context]] = []
        context = tuple(request.tokens[-2:])
        path_prob = 1.0
        while len(tokens) < request.max_tokens:
            for token, prob in self._after(context).items():
                if path_prob * prob > _MIN_PROB:
                    heapq.heappush(heap, (-path_prob * prob, len(tokens) - 1, token, prob, (context[-1], token)))
            if not heap:
                break
            negated, parent, token, prob, context = heapq.heappop(heap)
            path_prob = -negated
            tokens.append(token)
            confidence.append(prob)
            parents.append(parent)
        return Draft(tokens, confidence, parents)

    def _after(self, context: Context) -> dict[int, float]:
        probs: dict[int, float] = {}
        remaining = 1.0
        for start in range(len(context)):
            if (entry := self._tables.get(context[start:])) is not None:
                share = remaining * _TRUST[len(context) - start]
                remaining -= share
                for token, prob in entry[1].items():
                    probs[token] = probs.get(token, 0.0) + share * prob
        return probs

    def _update(self, context: Context, tokens: list[int], probs: list[float]) -> None:
        count, old_means = self._tables.get(context, (0, {}))
        weight = max(1 / (count + 1), _NEWEST)
        means = {token: (1 - weight) * prob for token, prob in old_means.items()}
        for token, prob in zip(tokens, probs, strict=True):
            means[token] = means.get(token, 0.0) + weight * prob
        if len(means) > 3 * self._candidates:
            means = dict(heapq.nlargest(2 * self._candidates, means.items(), key=lambda item: item[1]))
        self._tables[context] = count + 1, means
