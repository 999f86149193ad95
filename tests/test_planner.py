"""`draft_tokens="auto"`."""

import torch
from helpers import VOCAB, Scripted, generate, oracle, tokens


def test_a_good_drafter_gets_long_drafts(model):
    drafter = oracle(tokens(model, max_new_tokens=100))
    assert generate(model, drafter, max_new_tokens=100).speculation.tokens_per_pass > 7


def test_a_costly_useless_drafter_is_only_probed(model):
    reference, steps = tokens(model, max_new_tokens=100), []

    def propose(request):
        draft = []
        while request.sampler.wants_more():
            steps.append(len(request.tokens))
            draft.append(request.sampler.draw(20 * torch.eye(VOCAB)[reference[steps[-1] + len(draft)] - 1]))
        return draft

    drafter = Scripted(propose)
    drafter.cost = 0.3
    generate(model, drafter, max_new_tokens=100)
    assert 2 <= len([length for length in steps if length > 50]) <= 5  # in the last 59 rounds


def test_a_draft_ends_after_an_unsure_token(model):
    reference = tokens(model)

    def propose(request):
        draft = []
        while request.sampler.wants_more():
            sureness = 0.01 if len(draft) == 1 else 20
            draft.append(request.sampler.draw(sureness * torch.eye(VOCAB)[reference[len(request.tokens) + len(draft)]]))
        return draft

    drafter = Scripted(propose)
    drafter.cost = 0.2
    generate(model, drafter)
    assert drafter.heard[0][1:] == (2, 2)
