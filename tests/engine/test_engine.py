"""The engine, with requests that come and go."""

import pytest
import torch
from arrivals import assistants, plain, run_at_random
from families import decoder, served
from helpers import VOCAB, fixed, priced, tiny
from spec_drafters.model import ModelDrafter

from spec_plugins import ConfigError, Drafter, DraftState, UnsupportedError, stateless
from spec_plugins.engine.standalone import standalone_engine
from spec_plugins.plan import Feature

pytestmark = pytest.mark.filterwarnings("ignore")

FUSED = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.1}


@pytest.mark.parametrize("assistant", ["model", "self", "team", "fixed team", "static"])
@pytest.mark.parametrize(
    "family",
    [
        "llama",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ["gemma3", "mistral", "gpt2", "bloom", "mixtral"]),
    ],
)
def test_requests_join_and_leave(family, assistant, large, monkeypatch):
    monkeypatch.setattr("spec_plugins.kv_cache.layer.HEADROOM", 3)
    chosen = assistants(lambda seed: decoder(family, seed))[assistant]
    engine, running = run_at_random(decoder(family), chosen, seed=len(family + assistant))
    assert engine.plan.allows(Feature.JOIN)
    assert max(running) > 1
    assert engine.stats.accepted


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2"])
@pytest.mark.parametrize("assistant", ["model", "static"])
def test_prompts_are_read_in_chunks_from_their_cached_prefixes(family, assistant, monkeypatch):
    monkeypatch.setattr("spec_plugins.kv_cache.layer.HEADROOM", 3)
    chosen = assistants(lambda seed: decoder(family, seed))[assistant]
    chosen["engine"] = chosen.get("engine", {}) | {"prefix_cache": True}
    engine, running = run_at_random(decoder(family), chosen, 2, 14, start=[3, 1, 4, 1, 5] * 4, prefill_chunk=3)
    assert max(running) > 1
    assert engine.stats.cached_tokens > 8 * 16
    assert engine.stats.acceptance_rate > 0.9  # the twin's cached prefixes are right too


@pytest.mark.parametrize("fused", [True, False])
def test_a_prompt_resumes_where_a_window_has_long_passed(fused):
    model, long = decoder("mistral"), [1 + index % 47 for index in range(80)]
    assistant = fixed("ngram", engine={"prefix_cache": True, "fused": fused})
    with standalone_engine(model, assistant, 2) as (engine, make_request):
        for prompts in ([long, [40]], [long[:28], [*long, 4]]):
            requests = [make_request(prompt, max_new_tokens=20) for prompt in prompts]
            for request in requests:
                engine.add(request)
                engine.step()
            while engine.has_unfinished_requests:
                engine.step()
    assert [request.output_ids for request in requests] == [plain(model, prompt, 0) for prompt in prompts]
    assert [request.usage.num_cached for request in requests] == [27, 80]


@pytest.mark.parametrize(("requests", "drafts"), [(1, True), (2, True), (12, False)])
def test_under_load_a_draft_model_reads_nothing(requests, drafts, large, monkeypatch):
    """A pass costs the same up to 8 tokens, and from there on in proportion."""
    monkeypatch.setattr(
        "spec_plugins.runner.costs.ModelCost.__call__", lambda _, rows, width, *rest: max(8, rows * width)
    )
    with standalone_engine(tiny(), priced(ModelDrafter(tiny()), 0.05), 12, prefill_chunk=8, expected_rows=1) as (
        engine,
        make,
    ):
        for _ in range(requests):
            engine.add(make([1, 2, 3, 4] * 3, max_new_tokens=40))
        for _ in range(30):
            engine.step()
    assert bool(engine.stats.drafted) == drafts


@pytest.mark.parametrize("fused", [True, False])
def test_a_long_prompt_stalls_neither_a_running_request_nor_a_short_prompt(fused):
    head_start = 0 if fused else 1  # an eager prompt has a pass of its own, before the round of the same step
    with standalone_engine(tiny(), fixed("ngram", 0, engine={"fused": fused}), 3, prefill_chunk=10) as (
        engine,
        make_request,
    ):
        running, long, short = (make_request([1] * length, max_new_tokens=40) for length in (2, 100, 4))
        for request in (running, long, short):
            engine.add(request)
            engine.step()
        assert (len(running.output_ids), len(long.output_ids), len(short.output_ids)) == (
            3 + head_start,
            0,
            1 + head_start,
        )
        for _ in range(8):
            engine.step()
        assert not long.output_ids
        engine.step()
        assert (len(running.output_ids), len(long.output_ids)) == (12 + head_start, 1 + head_start)


@pytest.mark.parametrize("fails_at", ["prompt", 0, 3])
def test_one_requests_failure_harms_no_other(fails_at):
    model = tiny()
    assistant = fixed("model", model=tiny(), engine={"fused": fails_at != "prompt"})
    with standalone_engine(model, assistant, 3) as (engine, make_request):
        failing = [lambda ids, scores: 1 / 0 if ids.shape[1] - 2 == fails_at else scores]
        first, bad, last = (make_request([5, row], logits_processor=failing * (row == 2)) for row in (1, 2, 3))
        if fails_at == "prompt":
            bad.prompt.token_ids[0] = VOCAB
        finished = [engine.add(request) for request in (first, bad, last)][:0]
        while engine.has_unfinished_requests:
            finished += engine.step()
    assert finished == [bad, first, last] and bad.finish_reason == "error"
    assert isinstance(bad.error, IndexError if fails_at == "prompt" else ZeroDivisionError)
    assert [first.output_ids, last.output_ids] == [plain(model, [5, row], 0) for row in (1, 3)]


@pytest.mark.parametrize("drafter", ["self", "model"])
def test_a_fused_draft_follows_the_batch(drafter):
    options = {"model": tiny(**FUSED), "bits": 8} if drafter == "model" else {}
    engine, running = run_at_random(tiny(**FUSED), fixed(drafter, **options), seed=1)
    assert max(running) > 1
    assert engine.stats.acceptance_rate > 0.5


@pytest.mark.slow
@pytest.mark.parametrize(("family", "reason"), [("falcon_h1", "recurrent"), ("longrope", "RoPE frequencies")])
def test_where_no_request_can_join_they_take_turns(family, reason):
    engine, running = run_at_random(served(family), fixed("model", model=served(family)), 3, 5, max_model_len=96)
    assert reason in engine.plan.reasons[Feature.JOIN]
    assert max(running) == 1
    assert engine.stats.accepted


def test_a_finished_request_costs_no_row():
    model, rows = tiny(), []
    with standalone_engine(model, fixed("ngram", 0, engine={"fused": False}), 4) as (engine, make_request):
        for length in (2, 4, 6):
            engine.add(make_request([1, 2, length], max_new_tokens=length))
        model.register_forward_hook(stateless(lambda _, args, output: rows.append(len(output.logits))))
        while engine.has_unfinished_requests:
            engine.step()
    assert rows == [1, 1, 1, 3, 2, 2, 1, 1]  # three prefills, then the rounds


@pytest.mark.parametrize("verifier", ["rejection", "block"])
def test_a_seeded_request_does_not_depend_on_its_neighbours(verifier):
    def sample(others):
        with standalone_engine(tiny(), fixed("model", model=tiny(1), verifier=verifier), 4) as (engine, make_request):
            seeds = [7, *range(others)]
            requests = [make_request([5, 9, 14], seed, do_sample=True, max_new_tokens=20) for seed in seeds]
            for request in requests:
                engine.add(request)
            while engine.has_unfinished_requests:
                engine.step()
        return [request.output_ids for request in requests]

    alone = sample(0)
    before = torch.get_rng_state()
    together = sample(3)
    assert together[0] == alone[0] != together[1]
    assert torch.equal(torch.get_rng_state(), before)  # the same as after building the same models


class Recording(Drafter):
    """Its states note each hook that they hear."""

    def __init__(self, supports_batches, hears_prefills):
        self.states, self._batches, self._hears_prefills = [], supports_batches, hears_prefills

    def start(self, call):
        class State(DraftState):
            supports_batches = self._batches

            def __init__(self):
                self.prompts, self.finishes, self.left = {}, 0, []

            def propose(self, request):
                assert not self.finishes
                assert 0 <= request.row < call.rows
                assert self.prompts.setdefault(request.row, request.tokens[0]) == request.tokens[0]
                return [1]

            def on_leave(self, row):
                assert not self.finishes
                self.left.append(self.prompts[row])

            def on_finish(self):
                self.finishes += 1

        if self._hears_prefills:
            State.on_prefill = lambda state, features: state.prompts.update({features.row: features.tokens[0]})
        self.states.append(State())
        return self.states[-1]


@pytest.mark.parametrize(
    ("batches", "hears_prefills", "states"), [(False, False, 5), (True, False, 4), (True, True, 1)]
)
def test_a_state_gets_a_second_request_in_a_slot_only_if_it_can_tell(batches, hears_prefills, states):
    drafter = Recording(batches, hears_prefills)
    with standalone_engine(tiny(), fixed(drafter, 1), 2) as (engine, make_request):
        for first, length in enumerate((60, 4, 4, 4, 60), 1):
            engine.add(make_request([first], max_new_tokens=length))
        for _ in range(20):  # and then the long ones are aborted
            engine.step()
    assert [state.finishes for state in drafter.states] == [1] * states
    assert sum(len(state.left) for state in drafter.states) == 5 - states  # a state's last request finishes it


def test_a_request_returns_its_scores():
    model = tiny()
    wanted = {"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": 9}
    with standalone_engine(model, fixed("self"), 2) as (engine, make_request):
        requests = [make_request([4, 4, 9]), make_request([5, 9], **wanted)]
        for request in requests:
            engine.add(request)
        while engine.has_unfinished_requests:
            engine.step()
    expected = model.generate(torch.tensor([[5, 9]]), **wanted)
    assert not requests[0].outputs
    for ours, scores in zip(requests[1].outputs, expected.scores, strict=True):
        torch.testing.assert_close(ours.scores, scores[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("prompt", "settings", "error", "cause"),
    [
        ([], {}, ConfigError, "at least one prompt token"),
        ([1, VOCAB], {}, ConfigError, "each from 0 to 47"),
        ([1], {"max_new_tokens": 64}, ConfigError, "65 tokens, past 64"),
        ([1], {"num_beams": 2}, UnsupportedError, "beam search"),
        ([1], {"do_sample": True, "num_return_sequences": 2}, UnsupportedError, "one output"),
        ([1], {"position_ids": torch.tensor([[3]])}, UnsupportedError, "no position_ids"),
    ],
)
def test_a_request_that_is_refused(prompt, settings, error, cause):
    with standalone_engine(tiny(), "ngram", 2, 64) as (_, make_request), pytest.raises(error, match=cause):
        make_request(prompt, **settings)


def test_a_request_runs_once():
    with standalone_engine(decoder("mistral"), "ngram", 2) as (engine, make_request):
        finished, aborted = make_request([1, 2], max_new_tokens=1), make_request([1])
        engine.add(finished)
        engine.abort(aborted)
        assert engine.step() == [finished]
        for request in (finished, aborted):
            with pytest.raises(ValueError, match="only once"):
                engine.add(request)
