"""Drafters that work together: `cascade`, and `auto`."""

import pytest
import torch
from helpers import PROMPT, VOCAB, Scripted, fixed, generate, oracle, priced, tiny, tokens
from spec_drafters import auto
from spec_drafters.model import ModelDrafter

from spec_plugins import ConfigError, Draft, Drafter, PluginError, Team, enable, stateless
from spec_plugins.kernels import native

LONG = {"max_new_tokens": 60}


def counted(model):
    """The width of each of the model's passes."""
    widths = []
    model.register_forward_pre_hook(
        stateless(lambda _, args, keys: widths.append(keys["input_ids"].shape[1])), with_kwargs=True
    )
    return widths


def lookup(reference, sure):
    """Right and certain at the lengths that `sure` picks. Elsewhere it has nothing."""

    def propose(request):
        after = reference[len(request.tokens) :][: request.max_tokens] if sure(len(request.tokens)) else []
        return Draft(after, [0.995] * len(after))

    return Scripted(propose, looks_ahead=True, expected_acceptance=0.95)


def test_the_model_drafts_only_where_the_lookup_is_weak(model, large):
    reference, asked = tokens(model, **LONG), []

    def propose(request):
        asked.append(len(request.tokens))
        return [request.sampler.draw(20 * torch.eye(VOCAB)[reference[len(request.tokens)]])]

    out = generate(model, [lookup(reference, lambda length: length > 25), Scripted(propose, cost=0.3)], **LONG)
    assert out.sequences[0].tolist() == reference
    assert len(asked) > 3
    assert max(asked) <= 26  # at 26 the lookup has yet to prove itself
    stats = out.speculation
    assert all(tally.accepted > 3 for tally in stats.by_drafter.values())
    assert list(stats.by_drafter) == ["Scripted", "Scripted #2"]
    assert sum(tally.drafted for tally in stats.by_drafter.values()) == stats.drafted


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "temperature": 0.1}], ids=["greedy", "sampled"])
def test_each_stage_saves_the_next_its_steps_and_changes_nothing(model, sampling):
    def run(*stages):
        twins = [tiny() for _ in stages]
        widths = list(map(counted, twins))
        drafters = [priced(ModelDrafter(twin), cost) for twin, cost in zip(twins, stages, strict=True)]
        torch.manual_seed(0)
        out = generate(model, {"drafters": drafters, "draft_tokens": 12}, **LONG, **sampling)
        return out.sequences.tolist(), out.speculation.target_passes, list(map(len, widths))

    alone, helped = run(0.3), run(0.01, 0.3)
    assert helped[:2] == alone[:2]
    assert helped[2][1] < alone[2][0] / 3


def test_a_lookup_saves_a_model_its_steps(model):
    widths, reference = counted(twin := tiny()), tokens(model, **LONG)
    assistant = {"drafters": [lookup(reference, bool), priced(ModelDrafter(twin), 0.1)], "draft_tokens": 9}
    stats = generate(model, assistant, **LONG).speculation
    assert stats.acceptance_rate == 1
    assert len(widths) == stats.target_passes - 1


def test_a_drafter_that_does_not_look_ahead_sees_only_final_tokens(model):
    reference, seen = tokens(model), []
    plain = Scripted(lambda request: seen.append((list(request.tokens), request.ahead)) or [1])
    generate(model, {"drafters": [plain, priced(ModelDrafter(tiny(1)), 0.1)], "draft_tokens": 4})
    assert len(seen) > 5
    assert all(text == reference[: len(text)] and not ahead for text, ahead in seen)


def test_the_policy_takes_the_drafter_that_pays(model, large):
    good, bad = ModelDrafter(tiny()), ModelDrafter(tiny(1))
    for drafters, winner in (([good, bad], "Priced"), ([bad, good], "Priced #2")):
        stats = generate(model, [priced(each, 0.1) for each in drafters], max_new_tokens=100).speculation
        assert stats.by_drafter[winner].accepted > 60


def test_a_drafter_that_cannot_repay_its_start_is_not_started(model):
    asked = []
    costly = Scripted(lambda request: asked.append(1) or [1], cost=0.05, start_cost=30)
    generate(model, ["ngram", costly], max_new_tokens=20)
    assert not asked
    generate(model, ["ngram", costly], max_new_tokens=100)
    assert asked


def test_a_plugin_can_return_a_team_that_holds_a_team(model):
    class Mine(Drafter):
        def start(self, call):
            return Team([True, {"drafter": "ngram", "min_match": 3}, oracle(tokens(model))])

    stats = generate(model, fixed(Mine())).speculation
    assert list(stats.by_drafter) == ["ngram", "recycle", "ngram #2", "Scripted"]
    assert stats.by_drafter["Scripted"].accepted > 10


class Endless(Drafter):
    def start(self, call):
        return Team([self])


class Forgetful(Drafter):
    def start(self, call):
        pass


@pytest.mark.parametrize(
    ("assistant", "error", "cause"),
    [
        ([], ConfigError, "must be a list such as"),
        ({"drafters": "ngram"}, ConfigError, "must be a list such as"),
        (["ngram", "ngrma"], ConfigError, "Did you mean 'ngram'"),
        (["ngram", False], ConfigError, "assistant must be"),
        (["ngram"] * 9, ConfigError, "1 to 8 drafters"),
        (Endless(), ConfigError, "1 to 8 drafters"),
        ([{"drafter": "ngram", "draft_tokens": 2}], ConfigError, "for the whole call"),
        ({"drafter": "auto", "model": 7}, ConfigError, "'model' must be"),
        (Forgetful(), PluginError, "a DraftState or a Team"),
    ],
)
def test_a_wrong_team(model, assistant, error, cause):
    with pytest.raises(error, match=cause):
        generate(model, assistant)


@pytest.mark.skipif(native.cpu() is None, reason="the native kernel does not run on this machine")
def test_auto_builds_a_copy_only_where_it_pays_and_fits(model, monkeypatch):
    def has_a_copy(target=model, assistant=True, **settings):
        return "self" in generate(target, assistant, **{"max_new_tokens": 3} | settings).speculation.by_drafter

    assert not has_a_copy()
    monkeypatch.setattr(auto, "_MIN_PARAMETERS_FOR_A_COPY", 0)
    assert has_a_copy()
    assert not has_a_copy(assistant={"copy": False})
    assert not has_a_copy(prompt=PROMPT.repeat(8, 1))
    half = enable(tiny().bfloat16())
    assert [has_a_copy(half, max_new_tokens=length) for length in (3, 64, 3)] == [False, True, False]
    assert not has_a_copy(half, {"drafter": "auto", "model": tiny(1)}, max_new_tokens=64)
    monkeypatch.setattr(auto, "_MIN_PARAMETERS_FOR_A_COPY", model.num_parameters() / 4)
    eager = enable(tiny(family="olmo2"))
    assert has_a_copy(eager)
    assert has_a_copy(prompt=PROMPT.repeat(2, 1))
    assert not has_a_copy(eager, prompt=PROMPT.repeat(2, 1))
    monkeypatch.setattr("spec_plugins.spec_decode.call.total_memory", lambda: 8 * model.num_parameters())
    assert not has_a_copy()


def test_a_list_that_is_changed_after_a_call(model):
    team = ["ngram"]
    generate(model, team)
    team.append("recycle")
    assert list(generate(model, ["ngram"]).speculation.by_drafter) == ["ngram"]
    assert list(generate(model, team).speculation.by_drafter) == team
