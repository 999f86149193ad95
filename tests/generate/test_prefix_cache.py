"""`engine.prefix_cache`: what is reused gives the very logits of a cold call, and nothing stale is."""

import random
from unittest.mock import patch

import heads
import pytest
import torch
from families import decoder, served
from helpers import PROMPT, VOCAB, assert_same, batch, fixed, generate, tiny
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

from spec_plugins import ConfigError, disable, enable, stateless
from spec_plugins.hf.compat import CACHE_KEY
from spec_plugins.kernels import native
from spec_plugins.spec_decode.draft_batch import DraftBatch

ON = {"prefix_cache": True}
SCORED = {"output_logits": True, "max_new_tokens": 8}


def warm(model, size=True, **settings):
    return generate(model, fixed("ngram", engine={"prefix_cache": size}), **SCORED | settings)


def cached(model, size=True, **settings):
    """Return how many tokens were reused, in a call whose output is checked."""
    ours, cold = warm(model, size, **settings), generate(model, fixed("ngram"), **SCORED | settings)
    assert_same(ours, cold, settings.get("attention_mask"))
    assert not native.cpu() or torch.equal(torch.stack(ours.logits), torch.stack(cold.logits))
    return ours.speculation.cached_tokens


@pytest.mark.parametrize("family", ["llama", "gemma3", "mistral", "gpt2"])
def test_random_conversations_that_grow_branch_and_are_batched(family):
    model, rng, texts, total = enable(decoder(family)), random.Random(0), [[1]], 0
    for _ in range(12):
        rows = [rng.choice(texts) for _ in range(rng.choice([1, 1, 2]))]
        rows = [
            row[: len(row) - rng.choice([0, 0, 3])] + rng.choices(range(1, VOCAB), k=rng.randint(1, 4)) for row in rows
        ]
        width = max(map(len, rows))
        prompt = torch.tensor([[0] * (width - len(row)) + row for row in rows])
        inputs = {"prompt": prompt, "attention_mask": prompt.sign(), "pad_token_id": 0, "suppress_tokens": [0]}
        total += cached(model, **inputs)
        texts += [row[row > 0].tolist() for row in generate(model, False, **inputs, max_new_tokens=8).sequences]
    assert total > 30


def test_the_next_turn_reads_only_what_is_new(model):
    first = warm(model)
    assert first.speculation.cached_tokens == 0
    assert cached(model, prompt=torch.cat([first.sequences, PROMPT], 1)) == first.sequences.shape[1] - 1
    assert cached(model) == PROMPT.shape[1] - 1
    assert cached(enable(disable(model))) == 0


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("family", ["llama", "gemma3", "mistral"])
def test_each_row_resumes_from_a_system_prompt_that_its_window_has_passed(family, fused):
    model, system = enable(decoder(family)), batch(70)["prompt"]
    assistant = fixed("ngram", engine={"prefix_cache": True, "fused": fused})
    generate(model, assistant, torch.cat([system, batch(50, seed=1)["prompt"]], 1), max_new_tokens=40)
    rows = batch(72, 9)
    rows["prompt"][0, :70] = system
    ours = generate(model, assistant, **rows, **SCORED)
    assert ours.speculation.cached_tokens >= 70
    assert_same(ours, generate(model, False, **rows, **SCORED), rows["attention_mask"])


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3", "lfm2"])
def test_the_samples_of_one_prompt_share_its_prefill(family):
    model, assistant = enable(served(family)), {"draft_tokens": 0, "verifier": "coupled", "engine": {"kernels": "off"}}

    def sample(chosen, count):
        torch.manual_seed(0)
        return generate(model, chosen, **batch(200), do_sample=True, num_return_sequences=count, max_new_tokens=2)

    def flops(count):
        sample(assistant, count)  # the probe runs here
        with FlopCounterMode(display=False) as counter:
            sample(assistant, count)
        return counter.get_total_flops()

    assert family == "lfm2" or flops(8) < 1.2 * flops(1)  # PyTorch's counter fails on LFM2
    assert_same(sample(assistant, 8), sample(False, 8))
    assert_same(sample(assistant | {"engine": {}}, 8), sample(False, 8))


def test_it_never_crosses_changed_weights_or_adapters(model):
    assert (cached(model), cached(model)) == (0, 8)
    model.model.layers[0].self_attn.k_proj.weight.data[3, 7] += 1  # no version counts this, and no sample sees it
    assert (cached(model), cached(model)) == (0, 8)
    for weight in (model.model.embed_tokens.weight.data, model.model.layers[0].mlp.up_proj.weight.data.T):
        weight[[5, 9]] = weight[[9, 5]]
        assert cached(model) == 0
    with patch("transformers.models.llama.modeling_llama.apply_rotary_pos_emb", lambda q, k, *_: (q, k)):
        assert warm(model).speculation.cached_tokens == 0
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert warm(model).speculation.cached_tokens == 0
    tuned = get_peft_model(model, LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
    assert (cached(tuned), cached(tuned)) == (0, 8)
    with tuned.disable_adapter():
        assert cached(tuned) == 0
    assert cached(tuned) == 8


def test_it_keeps_to_its_bytes_and_drops_what_was_used_longest_ago(model):
    size = 2 * 16 * (2 * 2 * 2 * 16 * 4 + (0 if native.cpu() else 8))  # two sequences of 16 positions
    one, two, three = ({"prompt": PROMPT + shift} for shift in range(3))
    assert [cached(model, size, **each) for each in (one, two, one, three, one, two)] == [0, 0, 8, 0, 8, 0]
    assert model.generate._resources.pool.idle_bytes == size
    assert cached(model, 100, **three) == cached(model, 100, **three) == 0
    with pytest.raises(ConfigError, match="number of bytes"):
        warm(model, -1)


@pytest.mark.parametrize("passes_cache", [False, True])
def test_a_draft_model_reads_only_what_is_new(model, passes_cache):
    assistant, read, forward = fixed("model", model=tiny(), engine=ON), [], DraftBatch._forward
    first = generate(model, assistant, **batch(60), max_new_tokens=8)
    later = {"prompt": torch.cat([first.sequences, PROMPT], 1)} | (
        {CACHE_KEY: first[CACHE_KEY]} if passes_cache else {}
    )

    def noting(self, blocks, num_logits):
        read.append(len(blocks[0]))
        return forward(self, blocks, num_logits)

    with patch.object(DraftBatch, "_forward", noting):
        assert generate(model, assistant, **later).speculation.acceptance_rate == 1
    assert max(read) < PROMPT.shape[1] + 6


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_head_drafts_as_it_does_cold(kind, tmp_path):
    model, head = enable(heads.target()), heads.save(tmp_path, *heads.KINDS[kind]())
    prompt, found = generate(model, fixed("model", model=head, engine=ON), **heads.HOT).sequences, []
    for engine in (ON, {}):
        with heads.recorded_draws() as draws:
            stats = generate(model, fixed("model", model=head, engine=engine), prompt=prompt, **SCORED).speculation
        found.append(torch.stack([draw.logits for draw in draws]))
        assert stats.cached_tokens == (prompt.shape[1] - 1 if engine else 0)
    torch.testing.assert_close(*found, atol=1e-3, rtol=0)


def test_an_interrupted_call_keeps_only_whole_blocks_that_it_had_committed(model):
    prompt = batch(20)["prompt"]
    with pytest.raises(ZeroDivisionError):
        warm(model, prompt=prompt, logits_processor=[lambda ids, scores: scores if ids.shape[1] < 23 else 1 / 0])
    assert model.generate._resources.pool.used_bytes == 0
    assert cached(model, prompt=prompt) == 16


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("forward hooks", {}),
        ("recurrent", {}),
        ("more than left padding", {"attention_mask": torch.tensor([[1, 0, 1, 1, 1, 1, 1, 1, 1]])}),
        ("own tokens", {"position_ids": torch.arange(5, 14)[None]}),
        ("output_hidden_states", {"output_hidden_states": True}),
        ("prefill_chunk_size", {"prefill_chunk_size": 2}),
        ("static cache", {"cache_implementation": "static"}),
    ],
)
def test_where_it_cannot_serve_it_says_so(cause, settings):
    model = enable(served("falcon_h1") if cause == "recurrent" else tiny())
    if cause == "forward hooks":
        model.model.layers[0].register_forward_hook(stateless(lambda *_: None))
    with pytest.warns(UserWarning, match=f"does not use the prefix cache: .*{cause}"):
        assert not any(warm(model, **settings).speculation.cached_tokens for _ in range(2))
    assert model.generate._resources.pool.idle_bytes == 0
