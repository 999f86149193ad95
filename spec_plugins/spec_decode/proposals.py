"""Read what a drafter returned, whatever it is, and add what is valid in it to a tree."""

import operator
from collections import defaultdict
from itertools import islice
from typing import Any

from spec_plugins.api.drafter import Draft
from spec_plugins.errors import PluginError
from spec_plugins.spec_decode.acceptance import AcceptanceEstimator, log_odds
from spec_plugins.spec_decode.sampler import DraftSampler


def add_proposal(proposal: Any, estimator: AcceptanceEstimator, sampler: DraftSampler, max_tokens: int) -> None:
    """Add up to `max_tokens` of `proposal`. Its first tokens must be the `sampler`'s draws, which are in the tree."""
    tokens, confidence, parents = _read(proposal, estimator.drafter, max_tokens)
    drawn = sampler.drawn
    if tokens[: len(drawn)] != [node.token for node in drawn]:
        return
    claimed: dict[int, float] = defaultdict(float)  # the sum of the children's confidences, by parent
    for parent, stated in zip(parents, confidence, strict=True):
        claimed[parent] += stated or 0
    nodes = dict(enumerate(sampler.path[-len(drawn) - 1 :], -1))  # by index in the proposal
    max_depth = nodes[-1].depth + sampler.max_tokens
    for index in range(len(drawn), len(tokens)):
        if parents[index] not in nodes or not sampler.vocabulary.allows(tokens[index]):
            continue
        above = nodes[parents[index]]
        stated = confidence[index]
        if above.depth < max_depth and not (above.depth and above.token in sampler.request.params.stop_tokens):
            evidence = estimator.default_evidence if stated is None else log_odds(stated, 1 - claimed[parents[index]])
            nodes[index] = above.add_candidate(tokens[index], estimator, evidence)


def _read(proposal: Any, name: str, limit: int) -> tuple[list[int], list[float | None], list[int]]:
    draft = proposal if isinstance(proposal, Draft) else Draft(proposal)
    try:
        tokens = [operator.index(token) for token in islice(draft.tokens, limit)]
        stated = [] if draft.confidence is None else [float(value) for value in islice(draft.confidence, limit)]
        given = range(-1, len(tokens) - 1) if draft.parents is None else draft.parents
        parents = [operator.index(parent) for parent in islice(given, len(tokens))]
    except (TypeError, ValueError) as error:
        raise PluginError(f"The drafter {name!r} must propose a list of token ids or a Draft: {error}") from error
    if len(parents) != len(tokens) or not all(-1 <= parent < index for index, parent in enumerate(parents)):
        raise PluginError(f"The drafter {name!r} must give each token an earlier one as its parent, or -1: {parents}")
    confidence = [value if 0 <= value <= 1 else None for value in stated] + [None] * len(tokens)
    return tokens, confidence[: len(tokens)], parents
