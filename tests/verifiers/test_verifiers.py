"""The rejection rule, on tensors."""

import pytest
import torch
from helpers import VOCAB, Scripted, fixed, generate, tiny
from spec_verifiers.rejection import RejectionVerifier, accepts, residual

from spec_plugins import ConfigError, Position


@pytest.mark.parametrize("seed", range(20))
def test_acceptance_and_residual_add_up_to_the_target(seed):
    torch.manual_seed(seed)
    target, draft = (torch.randn(2, 6) * 2).masked_fill(torch.rand(2, 6) < 0.2, -torch.inf).softmax(-1)
    if seed % 2:
        draft = torch.eye(6)[seed % 6]
    grid = [(step + 0.5) / 500 for step in range(500)]
    kept = draft * torch.tensor([sum(accepts(x, target, draft, u) for u in grid) / len(grid) for x in range(6)])
    rest = residual(target, draft)
    assert torch.allclose(kept + (1 - kept.sum()) * rest / rest.sum(), target, atol=2e-3)


def test_equal_distributions_always_accept_and_leave_a_usable_residual():
    probs = torch.tensor([0.1, 0.0, 0.9])
    assert all(accepts(token, probs, probs, u) for token in (0, 2) for u in (0.0, 0.5, 1 - 2**-53))
    assert torch.equal(residual(probs, probs), probs)


def test_a_twin_draft_is_always_accepted(model):
    torch.manual_seed(0)
    out = generate(model, fixed("model", model=tiny()), do_sample=True, temperature=0.8, top_p=0.9)
    assert out.speculation.acceptance_rate == 1


@pytest.mark.parametrize("drawn_from", [None, torch.tensor([0.5, 0.5, 0.0]), torch.tensor([0.0, 0.5, 0.5])])
def test_a_draw_of_zero_does_not_keep_a_forbidden_token(monkeypatch, drawn_from):
    monkeypatch.setattr(torch, "rand", torch.zeros)
    scores = torch.tensor([-torch.inf, 0.0, 0.0])
    position = Position(target_scores=scores, sampling=True, draft_token=0, drawn_from=drawn_from)
    assert {RejectionVerifier().choose(position) for _ in range(50)} <= {1, 2}


@pytest.mark.parametrize("logits", [torch.eye(VOCAB)[7] * 50, torch.full((VOCAB,), torch.nan)])
def test_a_forbidden_draft_never_reaches_the_output(model, logits):
    def forbid(ids, scores):
        return scores.index_fill(1, torch.tensor([0, 7]), -torch.inf)

    drafter = Scripted(lambda request: [request.sampler.draw(logits), 7])
    out = generate(model, fixed(drafter), do_sample=True, logits_processor=[forbid])
    assert not {0, 7} & set(out.sequences[0, -24:].tolist())
    assert out.speculation.drafted > 20
    assert out.speculation.accepted == 0 or logits.isnan().all()  # NaN gives a guess at random


def test_greedy_with_sampling_is_an_error(model):
    with pytest.raises(ConfigError, match=r"'greedy' cannot sample.*do_sample=True"):
        generate(model, {"drafter": "ngram", "verifier": "greedy"}, do_sample=True)
