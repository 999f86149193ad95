"""The verifier `block`, by enumeration of every draft and every outcome of its draws."""

import math
from collections import Counter
from itertools import product

import pytest
import torch
from helpers import batch, fixed, generate, tiny
from spec_verifiers.block import BlockVerifier, stopping_probs
from spec_verifiers.rejection import residual

from spec_plugins import Block


def outcomes(target, draft, stops):
    """The chance of each output of a round. `target` and `draft` map a prefix to probabilities."""
    found, waiting = Counter(), [((), 1.0)]
    while waiting:
        tokens, drafted = waiting.pop()
        if not stops(tokens):
            waiting += [((*tokens, x), drafted * p) for x, p in enumerate(draft(tokens).tolist()) if p]
            continue
        q = torch.stack([target(tokens[:end]) for end in range(len(tokens) + 1)])
        p = torch.stack([*(draft(tokens[:end]) for end in range(len(tokens))), 0 * q[0]])
        weights, chances = (
            each[0].tolist() for each in stopping_probs(torch.tensor([[*tokens, -1]]), q[None], p[None])
        )
        for kept in range(len(tokens) + 1):
            last = (chances[kept] if kept else 1) * math.prod(1 - later for later in chances[kept + 1 :])
            after = residual(weights[kept] * q[kept], p[kept])
            for token, chance in enumerate((after / after.sum()).tolist() if last else ()):
                found[(*tokens[:kept], token)] += drafted * last * chance
    return found


def random_model(seed, size=3):
    def probs(prefix):
        generator = torch.Generator().manual_seed(hash((seed, prefix)) % 2**32)
        weights = torch.rand(size, generator=generator, dtype=torch.float64)
        weights = weights.where(weights > min(0.25, weights.max() / 2), 0)
        return weights / weights.sum()

    return probs


@pytest.mark.parametrize("stops", [lambda x: len(x) == 3, lambda x: len(x) == 3 or x[-1:] == (0,)], ids=["3", "early"])
@pytest.mark.parametrize("seed", range(6))
def test_it_is_exact_and_keeps_no_fewer_than_rejection(seed, stops):
    target, draft = random_model(seed), random_model(seed if seed == 5 else -1 - seed)
    found = outcomes(target, draft, stops)
    for text in product(range(3), repeat=4):
        steps = [float(target(text[:end])[text[end]]) for end in range(4)]
        ours = sum(found[text[:end]] * math.prod(steps[end:]) for end in range(1, 5))  # the target goes on from there
        assert ours == pytest.approx(math.prod(steps), abs=1e-12)

    def by_rejection(prefix):
        both = [] if stops(prefix) else torch.minimum(target(prefix), draft(prefix)).tolist()
        return sum(chance * (1 + by_rejection((*prefix, token))) for token, chance in enumerate(both))

    assert sum(chance * (len(text) - 1) for text, chance in found.items()) >= by_rejection(()) - 1e-12


def test_the_papers_example_by_enumeration_and_by_the_verifier_itself():
    q, p = torch.tensor([1 / 3, 2 / 3]), torch.tensor([2 / 3, 1 / 3])
    found = outcomes(lambda _: q, lambda _: p, lambda tokens: len(tokens) == 2)
    assert sum(chance * (len(text) - 1) for text, chance in found.items()) == pytest.approx(11 / 9)

    torch.manual_seed(0)
    rows = 5000
    drafts = torch.cat([torch.multinomial(p.expand(rows, 2), 2, replacement=True), torch.full((rows, 1), -1)], dim=1)
    block = Block(
        target_scores=q.log().expand(rows, 3, 2), sampling=True, draft_tokens=drafts, drawn_from=[[p, p]] * rows
    )
    chosen = BlockVerifier().choose_block(block)
    kept = (chosen == drafts).cumprod(1).sum(1).tolist()
    seen = Counter(tuple(row[: count + 1]) for row, count in zip(chosen.tolist(), kept, strict=True))
    assert all(seen[text] / rows == pytest.approx(found[text], abs=0.02) for text in {*seen, *found})


def test_it_gives_way_to_rejection_where_a_processor_may_keep_state(model):
    def sample(verifier, **settings):
        torch.manual_seed(0)
        return generate(model, fixed("model", model=tiny(1), verifier=verifier), do_sample=True, **settings)

    assert sample("block", top_p=0.9, **batch(3, 5)).speculation.paths["rule"] == "block"
    ours, theirs = (sample(name, logits_processor=[lambda ids, scores: scores]) for name in ("block", "rejection"))
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert "may keep state" in ours.speculation.reasons["rule"]
