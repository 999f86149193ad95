"""The kit passes every built-in, and catches what it is for."""

import random

import pytest
import torch
from helpers import NoResidual, Scripted

from spec_plugins import ConfigError, Draft, PluginError, Verifier, check
from spec_plugins.cli import main
from spec_plugins.conformance import run

pytestmark = pytest.mark.slow

UNSEEDED = random.Random(0)  # by torch
WITH_A_MODEL = ["model", "self"]  # test_distribution.py samples with these too


@pytest.mark.parametrize("only", ["protocol", "greedy", "stops", "batches", "lifecycle"])
@pytest.mark.parametrize("name", WITH_A_MODEL)
def test_the_model_drafters_pass_the_quick_checks(name, only):
    assert list(run(name, only)) == [(only, "passed", "")]


@pytest.mark.parametrize("name", ["auto", "recycle", ["ngram", "self"]], ids=str)
def test_trees_and_teams_keep_to_the_protocol(name):
    check(name, "protocol")


@pytest.mark.parametrize(
    "name",
    [
        "ngram",
        "greedy",
        *(
            pytest.param(name, marks=pytest.mark.long)
            for name in ["rejection", "auto", "block", "coupled", "recycle", *WITH_A_MODEL]
        ),
    ],
)
def test_every_built_in_passes(name, capsys):
    assert main(["check", name]) == 0
    verdicts = [line.split()[1] for line in capsys.readouterr().out.splitlines()]
    assert verdicts == ["passed", "passed", "skipped:" if name == "greedy" else "passed", *["passed"] * 4]


def claims_to_be_flat(request):
    request.sampler.draw(torch.zeros(16))
    return [1]


def forges_the_record(request):
    token = request.sampler.draw(torch.tensor([2.0, 0, 0, 0]))
    request.sampler.drawn[-1].draft_probs = torch.full((4,), 0.25)
    return [token]


def hangs_its_second_draw_on_the_root(request):
    return Draft([request.sampler.draw(torch.zeros(16)) for _ in range(2)], parents=[-1, -1])


def block_drafter(**members):
    def propose(request):
        return request.sampler.draw_block(torch.zeros(request.max_tokens, 16))

    return Scripted(propose, **{"round_cost": 0.1, "target_layers": (1,), **members})


def test_it_passes_a_block_drafter_that_reads_hidden_states():
    heard = []
    drafter = block_drafter(on_accept=lambda features: heard.append(features.hidden_states[1].shape))
    for only in ("protocol", "trees", "lifecycle"):
        check(drafter, only)
    assert {shape[1] for shape in heard} == {32}


class TakesAnyBranch(Verifier):
    """Where it tests a fixed guess, it emits the next token up, which is often a sibling."""

    def choose(self, position):
        token, probs = position.draft_token, position.target_probs
        if token is not None and position.drawn_from is None and probs[(token + 1) % len(probs)] > 0:
            return (token + 1) % len(probs)
        return int(torch.multinomial(probs, 1))


class AcceptsAll(Verifier):
    def choose(self, position):
        return int(position.target_scores.argmax()) if position.draft_token is None else position.draft_token


@pytest.mark.parametrize(
    ("plugin", "only", "cause"),
    [
        (Scripted(claims_to_be_flat), "protocol", "misreports its probabilities"),
        (Scripted(forges_the_record), "distribution", "do not have the target's distribution"),
        (Scripted(lambda request: Draft([1, 2], [0.5, 7.0])), "protocol", "misreports its confidence"),
        (Scripted(lambda request: [99]), "protocol", "the target has 16 tokens"),
        (["ngram", Scripted(lambda request: [99])], "protocol", "the target has 16 tokens"),
        (Scripted(lambda request: request.tokens.append(1) or [1]), "protocol", "changed request.tokens"),
        (Scripted(lambda request: []), "protocol", "never proposed"),
        (Scripted(lambda request: [UNSEEDED.randrange(16)]), "protocol", "one seed gave two"),
        (Scripted(lambda request: [1 // (2 - request.row)]), "batches", r"ZeroDivisionError at .*test_conformance"),
        (Scripted(hangs_its_second_draw_on_the_root, supports_trees=True), "protocol", "must form a chain"),
        (Scripted(lambda request: Draft([1, 2], parents=[1, -1])), "trees", "an earlier one as its parent"),
        (TakesAnyBranch(), "trees", "do not have the target's distribution"),
        (Scripted(lambda request: block_drafter().propose(request)[1:]), "protocol", "misreports its probabilities"),
        (block_drafter(round_cost=-1), "protocol", "its round_cost is -1"),
        (block_drafter(target_layers=(5,)), "lifecycle", "the target has 2 hidden states"),
        (block_drafter(on_prefill=lambda features: features.hidden_states[0]), "lifecycle", "not among its target"),
        (block_drafter(on_finish=lambda: 1 / 0), "lifecycle", "ZeroDivisionError"),
        (NoResidual(), "distribution", "do not have the target's distribution"),
        (AcceptsAll(), "greedy", "plain decoding gave"),
        (AcceptsAll(), "stops", "plain decoding gave"),
    ],
)
def test_it_catches(plugin, only, cause):
    with pytest.raises(PluginError, match=f"{only}: .*{cause}"):
        check(plugin, only)


def test_it_leaves_the_random_generator_alone():
    before = torch.get_rng_state()
    check("ngram", "protocol")
    assert torch.equal(torch.get_rng_state(), before)


def test_a_config_file_and_a_failure(tmp_path, capsys):
    (tmp_path / "spec.toml").write_text('drafter = "ngram"\nmin_match = 99\nverifier = "greedy"\n')
    assert main(["check", "--config", str(tmp_path / "spec.toml")]) == 1
    assert "protocol      FAILED: it never proposed" in capsys.readouterr().out


def test_unknown_names():
    with pytest.raises(ConfigError, match="Did you mean 'rejection'"):
        check("rejectoin")
    with pytest.raises(ConfigError, match="Unknown check 'speed'"):
        check("ngram", "speed")
