"""Models that mix attention with recurrent layers: rows of their own lengths, and prefixes from saved states."""

import pytest
import torch
from arrivals import assistants, plain, run_at_random
from families import served
from helpers import batch, batch_oracle, fixed, generate

from spec_plugins import enable, record
from spec_plugins.engine.standalone import standalone_engine

pytestmark = pytest.mark.filterwarnings("ignore")

FAMILIES = ["qwen3_5", "lfm2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3_next", "bamba"))]
CACHED = fixed("ngram", engine={"prefix_cache": True})


@pytest.mark.parametrize("assistant", ["model", pytest.param("self", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_requests_join_and_leave(family, assistant):
    chosen = assistants(lambda seed: served(family, seed))[assistant] | {"engine": {"prefix_cache": True}}
    engine, running = run_at_random(served(family), chosen, 5, 8, start=[3, 1, 4, 1, 5] * 7, prefill_chunk=7)
    assert max(running) > 1
    assert engine.stats.accepted and engine.stats.cached_tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_eight_clients_share_passes_and_their_second_turns_reuse_the_first(family):
    model = served(family)
    prompts = [batch(40 + 3 * seed, seed=seed)["prompt"][0].tolist() for seed in range(8)]
    with standalone_engine(model, CACHED, 8) as (engine, make_request):
        for turn in range(2):
            before = engine.stats.target_passes
            requests = [make_request(prompt, max_new_tokens=12) for prompt in prompts]
            for request in requests:
                engine.add(request)
            while engine.has_unfinished_requests:
                engine.step()
            assert engine.stats.target_passes - before <= 8 + 11
            for request, prompt in zip(requests, prompts, strict=True):
                assert request.output_ids == plain(model, prompt, 0, max_new_tokens=12)
                assert request.usage.num_cached >= 32 if turn else not request.usage.num_cached
            # A chat template may drop the last tokens of the first prompt.
            prompts = [[*request.prompt_ids[:-3], *request.output_ids, 5, 6] for request in requests]


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_saves_a_state_where_two_prompts_part(family):
    model, system = enable(served(family)), batch(50)["prompt"]
    num_cached = []
    for seed in range(1, 4):
        prompt = torch.cat([system, batch(40, seed=seed)["prompt"]], 1)
        ours = generate(model, CACHED, prompt)
        assert ours.sequences.tolist() == generate(model, False, prompt).sequences.tolist()
        num_cached.append(ours.speculation.cached_tokens)
    assert num_cached == [0, 0, 48]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_rows_of_generate_advance_apart(family):
    model, inputs = enable(served(family)), batch(9, 4, 6)
    expected = generate(model, False, **inputs)
    with record() as runs:
        ours = model.generate(
            inputs.pop("prompt"), assistant=fixed(batch_oracle(expected, 9)), max_new_tokens=24, **inputs
        )
    assert ours.tolist() == expected.sequences.tolist()
    assert runs[0].paths["rows"] == "apart" and len(set(runs[0].row_passes)) > 1
