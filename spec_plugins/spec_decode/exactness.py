"""The two rules that keep a sample's distribution the target's, whatever the drafters and the policy do.

1. Below any node, at most one drafter draws at random. The verifier's rule needs one `draft_probs` for the child that
   it tests. Every other child is a fixed guess, which has no distribution to bias, so it may be dropped at will.
2. Every random draw is verified. To drop one after seeing it would change the distribution that it came from.
"""

from collections.abc import Mapping, Sequence

from spec_plugins.request import Request
from spec_plugins.spec_decode.policy import DraftPolicy, Paths
from spec_plugins.spec_decode.tree import Ranking, Tree


def may_lead(paths: Paths) -> bool:
    """Apply rule 1: return whether a drafter that continues `paths` may make the draws that must be verified."""
    return all(path[-1].must_verify is None for path in paths.values())


def draws_at_random(request: Request) -> bool:
    """Return whether a leading drafter samples. With shared noise, a draw is an argmax and has no `draft_probs`."""
    return request.params.do_sample and request.sampling.noise is None


def schedule(trees: Mapping[Request, Tree], rankings: Sequence[Ranking], policy: DraftPolicy, grouped: bool) -> None:
    """Apply rule 2: schedule each tree's draws, and as many of its other nodes as the policy wants."""
    num_draws = max(ranking.num_must_verify for ranking in rankings)
    probabilities = {request: ranking.probabilities for request, ranking in zip(trees, rankings, strict=True)}
    draft_len = max(num_draws, policy.draft_len(probabilities, at_least=num_draws))
    if grouped:
        # The round ends with the shortest draft. But another request's draw at the next depth may be why that draft is
        # so short, so those draws are verified too.
        shortest = min(len(ranking.nodes) for ranking in rankings)
        samples = any(request.params.do_sample for request in trees)
        draft_len = shortest + 1 if num_draws > shortest and samples else min(draft_len, shortest)
    for tree, ranking in zip(trees.values(), rankings, strict=True):
        tree.schedule(ranking.nodes[:draft_len])
        if grouped and len(ranking.nodes) < draft_len:
            tree.pad()
