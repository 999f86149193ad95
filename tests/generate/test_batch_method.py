"""`generate_batch` on an enabled model, against transformers' own."""

import pickle
import warnings

import pytest
import torch
from helpers import fixed, tiny
from transformers import ContinuousBatchingConfig, GenerationConfig

from spec_plugins import UnsupportedError, disable, enable, record

pytestmark = pytest.mark.slow

PROMPTS = [[5, 9, 14, 5, 9], [7], [3, 3, 3, 8, 21, 30, 4, 4], [5, 9]]


def run(model, settings=None, batching=None, prompts=PROMPTS, **keywords):
    config = GenerationConfig(**{"max_new_tokens": 12, "do_sample": False, "eos_token_id": [6, 30]} | (settings or {}))
    memory = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32, **batching or {})
    return model.generate_batch(prompts, config, memory, progress_bar=False, **keywords)


def test_it_speculates_and_returns_what_transformers_does():
    model, options = pickle.loads(pickle.dumps(enable(tiny(), fixed("model", model=tiny())))), {"return_logprobs": True}
    with record() as runs:
        ours, theirs = (run(each, None, options, record_timestamps=True) for each in (model, tiny()))
    assert list(ours) == list(theirs) and len({len(each.generated_tokens) for each in theirs.values()}) > 1
    for got, wanted in zip(ours.values(), theirs.values(), strict=True):
        assert type(got) is type(wanted) and len(got.timestamps) == len(wanted.timestamps)
        for name in ("request_id", "prompt_ids", "generated_tokens", "error", "status"):
            assert getattr(got, name) == getattr(wanted, name)
        assert got.logprobs == pytest.approx(wanted.logprobs, abs=1e-3)
    (stats,) = runs
    assert stats.new_tokens == sum(len(each.generated_tokens) for each in ours.values())
    assert max(stats.tokens_per_pass_by_row) > 2 and model.generate_batch([]) == {}


def test_samples_have_transformers_names_and_follow_the_seed(model):
    settings = {"do_sample": True, "num_return_sequences": 2}
    first, again, other = (run(model, settings, {"seed": seed}) for seed in (1, 1, 99))
    assert list(first)[:3] == ["req_0__child#0", "req_0", "req_1__child#0"]
    assert run(tiny(), settings).keys() <= first.keys()  # transformers 5.17 returns no children
    first, again, other = ([each.generated_tokens for each in result.values()] for result in (first, again, other))
    assert first == again != other and first[0] != first[1]
    torch.manual_seed(0)
    with record() as runs:
        results = run(model, prompts=[[1, 2], [], [999]], max_new_tokens=2)
    assert [each.status.name for each in results.values()] == ["FINISHED", "FAILED", "FAILED"]
    assert "ngram" in runs[0].by_drafter  # with no setting it takes auto


def test_what_it_cannot_serve_is_refused_or_decoded_plainly_with_one_warning(model):
    expected = [each.generated_tokens for each in run(tiny()).values()]
    with pytest.raises(UnsupportedError, match="the argument other"):
        run(model, assistant="ngram", other=1)
    with pytest.warns(UserWarning, match="generate_batch with the argument other") as caught:
        for _ in range(2):
            assert [each.generated_tokens for each in run(model, other=1).values()] == expected
    assert sum("Speculative" in str(each.message) for each in caught) == 1
    with pytest.warns(UserWarning, match="continuous batching manager"):
        model.init_continuous_batching(GenerationConfig(eos_token_id=-1))
    with warnings.catch_warnings(), record() as runs:
        warnings.filterwarnings("error", "Speculative")
        run(enable(tiny(), False)), run(disable(enable(tiny())))
    assert not runs


@pytest.mark.parametrize(
    "given",
    [
        {"output_attentions": False},
        {"repetition_penalty": 2.0},
        {"no_repeat_ngram_size": 2},
        {"do_sample": True, "top_k": 1},
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_it_takes_from_the_models_own_config_no_more_than_transformers_does(given):
    def tokens_of(model):
        model.config.eos_token_id = 30
        model.generation_config.update(
            do_sample=True, top_p=0.5, repetition_penalty=3.0, suppress_tokens=[40], eos_token_id=30
        )
        memory = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32)
        results = model.generate_batch(PROMPTS, GenerationConfig(max_new_tokens=12, **given), memory)
        return [each.generated_tokens for each in results.values()]

    with record() as runs:
        assert tokens_of(enable(tiny())) == tokens_of(tiny())
    assert len(runs) == ("no_repeat_ngram_size" not in given)
