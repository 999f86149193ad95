"""`draft_tokens="auto"`."""

import torch
from helpers import PROMPT, VOCAB, Scripted, batch, batch_oracle, generate, oracle, tokens

from spec_plugins import stateless


def test_a_good_drafter_gets_long_drafts(model):
    drafter = oracle(tokens(model, max_new_tokens=100))
    assert generate(model, drafter, max_new_tokens=100).speculation.tokens_per_pass > 7


def test_a_costly_useless_drafter_is_only_probed(model, large):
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
    reference, steps = tokens(model), []

    def propose(request):
        draft = []
        while request.sampler.wants_more():
            steps.append(len(draft))
            sureness = 0.01 if len(draft) == 1 else 20
            draft.append(request.sampler.draw(sureness * torch.eye(VOCAB)[reference[len(request.tokens) + len(draft)]]))
        return draft

    drafter = Scripted(propose)
    drafter.cost = 0.2
    generate(model, {"drafter": drafter, "engine": {"trees": False}})
    assert steps[:3] == [0, 1, 0]


def test_a_drafter_that_turns_good_is_taken_up_again(model, large):
    drafter = oracle(tokens(model, max_new_tokens=200), wrong=lambda index: index < 70)
    drafter.cost = 0.1
    assert generate(model, drafter, max_new_tokens=200).speculation.accepted > 70


def test_where_looking_costs_more_than_it_gains_most_steps_are_plain(model):
    asked = []
    generate(model, Scripted(lambda request: asked.append(1) or []), max_new_tokens=200)
    assert 5 < len(asked) < 30


def test_a_batch_that_fills_the_pass_gets_shorter_drafts(model, large):
    def usual_length(rows):
        prompt = PROMPT.repeat(rows, 1)
        plain = generate(model, False, prompt=prompt)
        drafter = batch_oracle(plain, PROMPT.shape[1], wrong=lambda row, index: (row + index) % 4 == 0)
        stats = generate(model, drafter, prompt=prompt).speculation
        return stats.drafted / stats.target_passes / rows

    assert usual_length(1) > 3 > usual_length(256)


def test_a_large_batch_soon_stops_paying_for_drafts_that_its_slowest_row_does_not_share(model, large, monkeypatch):
    """Each draft is one token, and right in all rows but the first. A pass that scores it costs half as much again."""
    monkeypatch.setattr("spec_plugins.runner.costs.RoundCosts.__call__", lambda self, width: 0.5 + 0.5 * width)
    reference = tokens(model, max_new_tokens=40)
    drafter = Scripted(lambda request: reference[len(request.tokens) :][:1] if request.row else [])
    stats = generate(model, drafter, prompt=PROMPT.repeat(16, 1), max_new_tokens=40).speculation
    assert stats.target_passes == 40
    assert 0 < stats.accepted / 15 <= 6


def test_the_logits_of_a_pass_keep_to_their_budget(model, large, monkeypatch):
    widths, inputs = [], batch(*[5] * 4) | {"max_new_tokens": 40}
    drafter = batch_oracle(generate(model, False, **inputs), 5, lambda row, index: False)
    model.register_forward_hook(stateless(lambda _, args, output: widths.append(output.logits.shape[1])))
    generate(model, drafter, **inputs)
    assert max(widths) > 6
    widths.clear()
    monkeypatch.setattr("spec_plugins.runner.costs._LOGITS_BYTES", 4 * 6 * VOCAB * 4)
    generate(model, drafter, **inputs)
    assert max(widths) == 6
