"""Requests that arrive and are aborted at random, each against its own plain `generate`."""

import random
from collections import Counter

import torch
from helpers import VOCAB, Counting, fixed, priced, tokenizer
from spec_drafters.model import ModelDrafter
from spec_drafters.self_draft import SelfDrafter

from spec_plugins.engine.standalone import standalone_engine


def settings_for(seed):
    """Made anew for each use, since a processor has state."""
    rng = random.Random(seed)
    choices = [
        {"eos_token_id": rng.sample(range(1, VOCAB), 3), "pad_token_id": 0},
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 2},
        {"logits_processor": [Counting()]},
        {"stopping_criteria": [lambda ids, _: ids[:, -1] % 13 == seed % 13]},
        {"stop_strings": ["a"], "tokenizer": tokenizer()},
        {"do_sample": True, "temperature": 0.8, "top_k": 20},
        {"do_sample": True, "top_p": 0.9},
    ]
    chosen = {key: value for choice in rng.sample(choices, rng.randint(0, 3)) for key, value in choice.items()}
    return {"max_new_tokens": rng.choice([1, 20, 40, 60]), **chosen}


def plain(model, prompt, seed, **settings):
    torch.manual_seed(seed)
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    return output[0, len(prompt) :].tolist()


def run_at_random(model, assistant, seed, count=10, start=(), **options):
    """Return the engine, and how many requests took part in each round."""
    rng, cases, running = random.Random(seed), {}, []
    with standalone_engine(model, {"verifier": "coupled", **assistant}, 4, **options) as (engine, make_request):
        finished = []
        while len(cases) < count or engine.has_unfinished_requests:
            for _ in range(min(rng.choice([0, 1, 1, 3]) if cases else 3, count - len(cases))):
                prompt, own = [rng.randrange(1, VOCAB) for _ in range(rng.randint(1, 20))], rng.randrange(10**6)
                prompt = [*start, *prompt]
                request = make_request(prompt, own, **settings_for(own))
                cases[request] = prompt, own
                engine.add(request)
            if cases and rng.random() < 0.15:
                engine.abort(rng.choice(list(cases)))
            passes = [request.usage.num_passes for request in cases]
            finished += engine.step()
            running.append(
                sum(request.usage.num_passes > max(1, before) for request, before in zip(cases, passes, strict=True))
            )
    assert Counter(finished) == Counter(each for each in cases if each.finish_reason != "abort")
    for request, (prompt, own) in cases.items():
        expected = plain(model, prompt, own, **settings_for(own))
        assert request.output_ids == (
            expected[: len(request.output_ids)] if request.finish_reason == "abort" else expected
        )
        assert not request.drafting.states
    return engine, running


def assistants(build):
    team = ["ngram", "recycle", priced(ModelDrafter(build(1)), 0.02), priced(SelfDrafter(), 0.2)]
    return {
        "model": fixed("model", model=build(0)),
        "self": fixed("self", 3),
        "team": {"drafters": team},
        "fixed team": {"drafters": team, "draft_tokens": 6},
        "static": fixed("model", model=build(0), engine={"static": True}),
    }
