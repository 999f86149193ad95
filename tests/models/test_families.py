"""Each family of the native runner against its own `generate`, and invariants 8 and 9 on it."""

import copy
import os
import random

import pytest
import torch
from helpers import VOCAB, assert_same, batch, batch_oracle, branching, fixed, generate, priced
from native_families import IMAGE, MULTIMODAL, NAMES, TEXT, build, with_images, with_lora
from spec_drafters.model import ModelDrafter
from spec_drafters.self_draft import SelfDrafter

from spec_plugins import enable, quantize, record
from spec_plugins.engine.standalone import standalone_engine
from spec_plugins.hf.compat import CACHE_KEY
from spec_plugins.kernels import native

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(native.cpu() is None, reason="the kernels do not run on this machine"),
]

SEEDS = int(os.environ.get("SPEC_PLUGINS_CASES", "60")) // 15  # for each family
QUICK = {"Granite MoE", "Qwen3.5", "Gemma 4 E2B with vision"}
NO_DRAFTS = fixed("ngram", 0)
OUTPUTS = {"output_logits": True, "output_hidden_states": True}
INTEGERS = {"hidden_size": 512, "num_attention_heads": 32, "initializer_range": 0.04}  # quantized, it rounds its inputs


def families(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in names]


def cases(names):
    return [
        pytest.param(name, seed, marks=[pytest.mark.long] if seed else [pytest.mark.slow] * (name not in QUICK))
        for name in names
        for seed in range(SEEDS)
    ]


@pytest.mark.parametrize("name", families(NAMES))
def test_text_gets_plain_decodings_outputs(name):
    model = enable(build(name))
    inputs = batch(37, 3, 11)
    inputs["attention_mask"][0, 4] = 0
    plain = generate(model, False, **inputs, **OUTPUTS)
    assistant = fixed(branching(batch_oracle(plain, 37, lambda row, index: index % 5 == 4)), 9)
    ours = generate(model, assistant, **inputs, **OUTPUTS)
    assert ours.speculation.paths["target"] == "native"
    assert_same(ours, plain, inputs["attention_mask"])

    with record() as runs:  # with no cache to return, the rows advance apart
        ids = model.generate(inputs.pop("prompt"), assistant=assistant, max_new_tokens=24, **inputs)
    assert ids.tolist() == plain.sequences.tolist()
    assert (runs[0].paths["shape"], runs[0].paths["rows"], runs[0].accepted > 20) == ("tree", "apart", True)


@pytest.mark.parametrize("max_tokens", [5, 288])
@pytest.mark.parametrize("name", families(MULTIMODAL))
def test_images_get_plain_decodings_outputs(name, max_tokens, monkeypatch):
    """With chunks of 5 tokens, an even split would cut an image."""
    monkeypatch.setattr("spec_plugins.models.decoder.MAX_TOKENS", max_tokens)
    model = enable(build(name))
    inputs = with_images(model, 19, 9) | OUTPUTS
    plain = generate(model, False, **inputs)
    ours = generate(model, fixed(branching(batch_oracle(plain, 19)), 9), **inputs)
    assert ours.speculation.paths["target"] == "native"
    assert_same(ours, plain, inputs["attention_mask"])


@pytest.mark.slow
def test_a_sound_gets_plain_decodings_outputs():
    audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
    model = enable(build("Gemma 4 E2B with vision", audio=audio))
    inputs = batch(12) | OUTPUTS
    inputs["prompt"] %= IMAGE - 2
    inputs["prompt"][:, 3:7] = model.config.audio_token_id
    inputs |= {"input_features": torch.randn(1, 16, 128), "input_features_mask": torch.ones((1, 16), dtype=torch.bool)}
    ours, plain = (generate(model, assistant, **inputs) for assistant in (fixed("recycle"), False))
    assert ours.speculation.paths["target"] == "native"
    assert_same(ours, plain)


def test_the_cache_has_the_text_models_dtype_and_not_the_encoders():
    model = enable(build("LLaVA"))
    model.model.vision_tower.bfloat16()
    assert_same(*(generate(model, assistant, **OUTPUTS) for assistant in (fixed("ngram"), False)))


def test_an_image_that_is_too_large_for_a_chunk_runs_eagerly(monkeypatch):
    monkeypatch.setattr("spec_plugins.engine.tower_inputs.MAX_TOKENS", 3)
    model = enable(build("Gemma 3 with vision"))
    ours, plain = (
        generate(model, assistant, **with_images(model, 12), **OUTPUTS) for assistant in (fixed("ngram"), False)
    )
    assert "more than 3 tokens of an image" in ours.speculation.reasons["target"]
    assert_same(ours, plain)


def test_a_prompt_that_ends_within_an_image_runs_eagerly():
    model = enable(build("Qwen2-VL"))
    inputs = with_images(model, 12)
    inputs |= {key: inputs[key][:, :-4].clone() for key in ("prompt", "attention_mask", "mm_token_type_ids")}
    inputs["prompt"][:, -5:] = torch.tensor([IMAGE - 2, *[IMAGE] * 4])
    inputs["mm_token_type_ids"] = (inputs["prompt"] == IMAGE).long()
    inputs |= {"image_grid_thw": torch.tensor([[1, 2, 8]]), "output_logits": True}
    ours, plain = (generate(model, assistant, **inputs) for assistant in (fixed("ngram"), False))
    assert "ends within an image" in ours.speculation.reasons["target"]
    assert_same(ours, plain)


@pytest.mark.parametrize("name", families(["Gemma 4 E2B and E4B", "Qwen3.5", "GPT-2", "Granite", "Qwen3-VL"]))
def test_a_prompt_of_embeddings(name):
    model = enable(build(name))
    inputs = batch(9, 4)
    embeddings = model.get_input_embeddings()(inputs.pop("prompt") % (IMAGE - 2)).detach()
    inputs |= {"inputs_embeds": embeddings, "prompt": None, "output_logits": True}
    ours, plain = (generate(model, assistant, **inputs) for assistant in (fixed("recycle"), False))
    assert ours.speculation.paths["target"] == "native"
    assert_same(ours, plain)


def in_some_form(name, rng):
    """Return a family's model in a dtype, and perhaps quantized or with a LoRA."""
    form = rng.choice(["floats", "floats", "LoRA", 8, 4, "integers"])
    dtype = torch.bfloat16 if form == "integers" else rng.choice([torch.float32, torch.bfloat16, torch.half])
    model = build(name, rng.randrange(100), **INTEGERS if form == "integers" else {}).to(dtype)
    if form == "LoRA":
        return with_lora(model, rng.choice([1, 4, 16]))
    return model if form == "floats" else quantize(model, rng.choice([8, 4]) if form == "integers" else form)


@pytest.mark.parametrize(("name", "seed"), cases(NAMES))
def test_nothing_that_shares_a_pass_moves_a_bit(name, seed, large, threads, monkeypatch):
    rng = random.Random(f"{name} {seed}")
    model = enable(in_some_form(name, rng))
    lengths = [rng.randint(9, 50) for _ in range(rng.choice([1, 2, 4]))]
    has_images = name in MULTIMODAL and rng.random() < 0.5
    inputs = with_images(model, *lengths, seed=seed) if has_images else batch(*lengths, seed=seed)
    settings = {"max_new_tokens": rng.randint(4, 40), "output_logits": True}
    threads(1)
    together = generate(model, NO_DRAFTS, **inputs, **settings)
    wanted = torch.stack(together.logits, dim=1)
    if not has_images:
        alone = generate(model, NO_DRAFTS, inputs["prompt"][-1:, -lengths[-1] :], **settings)
        assert torch.equal(torch.cat(alone.logits), wanted[-1])

    oracle = batch_oracle(together, max(lengths), lambda *_: rng.random() < 0.2)
    drafters = [[oracle], [branching(oracle)], ["ngram", "recycle", branching(oracle)]]
    if getattr(model, "quantized_bits", 8) == 8:
        drafters.append(["ngram", priced(SelfDrafter(), 0.2)])
    assistant = {"drafters": rng.choice(drafters), "draft_tokens": rng.choice([1, 5, 20, "auto"])}
    if not has_images and rng.random() < 0.5:  # an earlier call reads the start of the prompts
        stop = max(lengths) - rng.randint(1, min(lengths) - 1)
        start = {key: value[:, :stop] if torch.is_tensor(value) else value for key, value in inputs.items()}
        settings[CACHE_KEY] = generate(model, assistant, **start, max_new_tokens=1)[CACHE_KEY]
    monkeypatch.setattr("spec_plugins.models.decoder.MAX_TOKENS", rng.choice([7, 288]))
    threads(rng.choice([1, 2, 3]))
    ours = generate(model, assistant, **inputs, **settings)
    assert ours.speculation.paths["target"] == "native", ours.speculation.reasons
    assert torch.equal(torch.stack(ours.logits, dim=1), wanted)


def serve(model, assistant, prompts, num_slots, **options):
    """Return each prompt's logits, and the engine."""
    with standalone_engine(model, assistant | {"verifier": "coupled"}, num_slots, **options) as (engine, make_request):
        settings = {"max_new_tokens": 45, "return_dict_in_generate": True, "output_logits": True}
        requests = [
            make_request(prompt, seed, do_sample=seed % 2 == 1, **settings) for seed, prompt in enumerate(prompts)
        ]
        for request in requests:
            engine.add(request)
        while engine.has_unfinished_requests:
            engine.step()
        assert engine.stats.paths["target"] == "native"
        assert engine.pool.used_bytes == 0
    return [torch.stack([output.logits for output in request.outputs]) for request in requests], engine


@pytest.mark.parametrize(("name", "seed"), cases([*TEXT, "Qwen3-VL", "Qwen3.5 with vision"]))
def test_memory_moves_no_bit(name, seed):
    """Prompts share a start, trees share their passes, and the pool holds under two whole requests."""
    rng = random.Random(f"{seed} {name}")
    model = in_some_form(name, rng)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    start = rng.choices(range(1, VOCAB), k=40)
    prompts = [start + rng.choices(range(1, VOCAB), k=rng.randint(1, 25)) for _ in range(6)]
    alone, engine = serve(model, {"draft_tokens": 0}, prompts, 1)
    capacity = sum(engine.target.runner.cache.peak_bytes(length, step=4 * 24) for length in (120, 32))

    drafters = (
        ["recycle", priced(ModelDrafter(copy.deepcopy(model)), 0.1)] if rng.random() < 0.4 else ["ngram", "recycle"]
    )
    assistant = {"drafters": drafters, "draft_tokens": 6, "engine": {"prefix_cache": True}}
    crowded, engine = serve(model, assistant, prompts, 6, prefill_chunk=24, kv_cache_bytes=capacity)
    assert all(map(torch.equal, crowded, alone))
    roomy, other_engine = serve(model, assistant, prompts, 3, prefill_chunk=24)
    assert all(map(torch.equal, roomy, alone))
    assert other_engine.stats.cached_tokens
    assert engine.scheduler.num_preemptions or name == "Mistral"  # with only windows, a request hardly grows


@pytest.mark.parametrize("name", families(["Qwen3.5", "Granite MoE", "Gemma 4 E2B and E4B", "GPT-2", "Qwen3-VL"]))
@pytest.mark.parametrize("drafter", ["model", "self", "self in PyTorch"])
def test_it_drafts_well_for_itself(name, drafter):
    """A wrong draft is only rejected, so the acceptance rate shows a fault."""
    model = enable(build(name))
    options = {"model": {"model": copy.deepcopy(model)}, "self in PyTorch": {"backend": "torch"}}.get(drafter, {})
    inputs = batch(21, 5) | {"max_new_tokens": 60, "do_sample": True, "top_k": 3}
    with record() as runs:
        model.generate(inputs.pop("prompt"), assistant=fixed(drafter.split()[0], **options), **inputs)
    assert runs[0].acceptance_rate > (0.9 if drafter == "model" else 0.7)
    assert runs[0].paths.get("draft") == (None if "backend" in options else "fused")
