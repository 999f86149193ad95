import pytest
import torch
from helpers import PROMPT, VOCAB, Scripted, batch, batch_oracle, branching, fixed, generate, oracle, tiny, tokens

from spec_plugins import record, stateless

START = PROMPT.shape[1]


def test_counts(model):
    reference = tokens(model)
    drafter = oracle(reference, lambda index: index == START + 2)
    # The prompt gives a token. Then: 1 of 3 kept and a recovered one; 3 and a bonus; 2 and a bonus, at the limit.
    stats = generate(model, fixed(drafter, 3), max_new_tokens=10).speculation
    assert (stats.new_tokens, stats.target_passes, stats.drafted, stats.accepted) == (10, 4, 8, 6)
    assert (stats.tokens_per_pass, stats.acceptance_rate) == (2.5, 0.75)
    assert [(tally.accepted, tally.drafted) for tally in stats.by_position] == [(3, 3), (2, 3), (1, 2)]
    assert stats.by_drafter["Scripted"].acceptance_rate == 0.75
    kept = ["accepted"]
    assert stats.origins == [["plain", *kept, "recovered", *kept * 3, "bonus", *kept * 2, "bonus"]]
    assert set(stats.seconds) == {"setup", "prompt", "draft", "score", "verify"}
    assert drafter.heard == [(reference[: START + 3], 3, 1), (reference[: START + 7], 3, 3)]


@pytest.mark.parametrize("case", ["chains", "trees", "in step"])
def test_every_token_of_a_batch_has_an_origin(model, case):
    shape = branching if case == "trees" else lambda drafter: drafter
    settings = batch(5, 2, 4) | {"logits_processor": [lambda ids, scores: scores] * (case == "in step")}
    settings["eos_token_id"] = eos = int(generate(model, False, **settings).sequences[1, 12])
    plain = generate(model, False, **settings)
    stats = generate(model, fixed(shape(batch_oracle(plain, 5)), 6), **settings).speculation
    lengths = [row.index(eos) + 1 if eos in row else len(row) for row in plain.sequences[:, 5:].tolist()]
    assert list(map(len, stats.origins)) == lengths
    assert len(set(lengths)) > 1
    assert sum(row.count("accepted") for row in stats.origins) == stats.accepted > 0


def test_the_prompt_passes_once_and_only_needed_logits_are_made(model):
    passes = []
    model.register_forward_hook(
        stateless(lambda _, args, kwargs, out: passes.append((kwargs["input_ids"].shape[1], out.logits.shape[1]))),
        with_kwargs=True,
    )
    stats = generate(model, fixed("self", 3)).speculation
    assert len(passes) == stats.target_passes  # so the copy does not fire the target's hooks either
    assert passes[0] == (START, 1)
    assert all(rows == logits <= 4 for rows, logits in passes[1:])


def test_guidance_passes_count(model):
    passes = []
    model.register_forward_hook(stateless(lambda *_: passes.append(1)))
    assert generate(model, "self", guidance_scale=1.5).speculation.target_passes == len(passes)


def test_a_call_with_nothing_drafted(model):
    stats = generate(model, fixed("ngram", 0), max_new_tokens=5).speculation
    assert (stats.drafted, stats.acceptance_rate, stats.tokens_per_pass) == (0, 0.0, 1.0)


def test_record_nests_and_ends(model):
    with record() as outer:
        model.generate(PROMPT, assistant="ngram", max_new_tokens=2)
        model.generate(PROMPT, max_new_tokens=2)
        with record() as inner:
            out = generate(model, "ngram", max_new_tokens=3)
    generate(model, "ngram")
    assert [run.new_tokens for run in outer] == [2, 3]
    assert inner == [out.speculation]


def test_draws_past_the_limit_are_not_scored(model):
    greedy = Scripted(lambda request: [request.sampler.draw(torch.zeros(VOCAB)) for _ in range(8)])
    assert len(generate(model, fixed(greedy, 2), do_sample=True).speculation.by_position) == 2


def test_each_row_has_its_own_tokens_per_pass(model):
    inputs = batch(*[5] * 3) | {"max_new_tokens": 21}
    stats = generate(model, fixed("ngram", 0), **inputs).speculation
    assert (stats.tokens_per_pass, stats.tokens_per_pass_by_row) == (3, [1, 1, 1])
    drafter = batch_oracle(generate(model, False, **inputs), 5, lambda row, index: row == 2)
    stats = generate(model, fixed(drafter, 4), **inputs).speculation
    assert stats.tokens_per_pass_by_row == [21 / 5, 21 / 5, 1]
    alone = generate(model, "self", guidance_scale=1.5).speculation
    assert alone.tokens_per_pass_by_row == [alone.tokens_per_pass]


def test_a_draft_model_that_is_never_asked_has_a_reason(model):
    stats = generate(model, {"drafter": "auto", "model": tiny(num_hidden_layers=8)}).speculation
    assert "as much time as it costs" in stats.reasons["model"]
    assert "model" not in generate(model, fixed("auto", model=tiny())).speculation.reasons
