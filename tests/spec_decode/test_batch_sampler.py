"""Draws that stay on the device, from drafters that keep the rules and from some that do not."""

import pytest
import torch
from helpers import VOCAB, Scripted, batch, fixed, generate, tiny, tokens

from spec_plugins import Drafter, PluginError, enable
from spec_plugins.conformance import distribution

STATIC = {"static": True}


class Drawing(Drafter):
    """Has `function(sampler, requests, logits)` draw, from logits that favour low tokens."""

    def __init__(self, function):
        self.function = function

    def start(self, call):
        def propose_batch(requests):
            logits = -torch.arange(call.target.config.vocab_size).expand(len(requests), -1) / 2
            self.function(call.batch_sampler(requests), requests, logits)
            return [[] for _ in requests]

        return Scripted(None, supports_batches=True, propose_batch=propose_batch)


def overwrites(sampler, requests, logits):
    for _ in range(2):
        sampler.draw(logits).zero_()
    sampler.finish()


def draws_again_in_front(sampler, requests, logits):
    for request, token, row in zip(requests, sampler.draw(logits), logits, strict=True):
        if token:
            request.sampler.draw(row)


@pytest.mark.slow
@pytest.mark.parametrize("function", [overwrites, draws_again_in_front])
def test_a_draw_is_binding(function):
    model = enable(tiny(vocab_size=distribution.VOCAB_SIZE, num_hidden_layers=1, initializer_range=0.1))
    torch.manual_seed(0)
    assert distribution.p_value(model, fixed(Drawing(function), 2, engine=STATIC), 30, 50) > 1e-3


@pytest.mark.parametrize("engine", [{}, STATIC], ids=["host", "device"])
def test_a_draft_ends_where_it_is_not_allowed_and_at_a_stop_token(model, engine):
    def draw(sampler, requests, logits):
        for depth, token in enumerate([5, 6, 7, 8]):
            if not drafts and sampler.wants_more():
                sampler.draw(torch.eye(VOCAB)[[token, token, token + 10]], torch.tensor([True, depth < 1, True]))
        drafts.append(sampler.finish(logits[0, :2]))

    drafts = []
    generate(model, fixed(Drawing(draw), engine=engine), **batch(4, 4, 4), eos_token_id=17, max_new_tokens=6)
    assert drafts[0][0] == [[5, 6, 7, 8], [5], [15, 16, 17]]
    assert drafts[0][1][0].tolist() == [0, -0.5]


def test_draws_are_verified_though_the_drafter_never_asks_for_them(model):
    stats = generate(model, fixed(Drawing(lambda sampler, _, logits: sampler.draw(logits)), engine=STATIC)).speculation
    assert stats.drafted >= stats.target_passes - 2 > 0


def test_a_finished_sampler_draws_no_more(model):
    def late(sampler, requests, logits):
        sampler.finish()
        sampler.draw(logits)

    with pytest.raises(PluginError, match="after `finish`"):
        tokens(model, fixed(Drawing(late), engine=STATIC))
