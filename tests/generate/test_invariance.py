"""On the CPU kernels, logits equal those of `draft_tokens=0` bit for bit, whatever shares a position's pass."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, batch, batch_oracle, branching, fixed, generate, priced, tiny
from peft import LoraConfig, get_peft_model
from spec_drafters.self_draft import SelfDrafter
from transformers.integrations import sdpa_attention
from transformers.models.llama import modeling_llama

from spec_plugins import enable, quantize
from spec_plugins.hf.compat import CACHE_KEY
from spec_plugins.kernels import attention, native

pytestmark = pytest.mark.skipif(native.cpu() is None, reason="the kernels do not run on this machine")

CASES = int(os.environ.get("SPEC_PLUGINS_CASES", "60"))
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
NATIVE = {
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": 6},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "smollm3": {"no_rope_layers": [1, 0]},
    "gemma2": {"head_dim": 32, **WINDOWS},
    "gemma3_text": {"head_dim": 32, **WINDOWS},
    "phi3": {"partial_rotary_factor": 0.5},
}
EAGER = {"gptj": {"rotary_dim": 8}, "opt": {"ffn_dim": 100, "word_embed_proj_dim": 32}, "olmo2": {}, "starcoder2": {}}
NO_DRAFTS = fixed("ngram", 0)


def build(rng, seed):
    """Return a model, and the engine settings for it. A wide one has work for several threads, and integer layers."""
    runner = rng.choice(["native", "native", "switched off", "adapters", "another family"])
    families = EAGER if runner == "another family" else NATIVE
    family = rng.choice([name for name in families if runner == "native" or name != "gemma2"])  # it has no sdpa
    sizes = {"intermediate_size": 1056, "initializer_range": 0.1} if rng.random() < 0.5 else {}
    model = tiny(seed, family, **families[family] | sizes).to(rng.choice([torch.float32, torch.bfloat16, torch.half]))
    if runner == "adapters":
        model = get_peft_model(model, LoraConfig(r=4, target_modules=["o_proj"], init_lora_weights=False)).eval()
    elif bits := rng.choice([None, None, 8, 4]):
        quantize(model, bits)
    return enable(model), {"fused": runner != "switched off"}, runner


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(n, marks=[pytest.mark.slow] * (10 <= n < 30) + [pytest.mark.long] * (30 <= n < 60))
        for n in range(CASES)
    ],
)
def test_nothing_moves_a_bit(seed, large, threads):
    rng = random.Random(seed)
    model, engine, runner = build(rng, seed)
    lengths = [rng.randint(2, 40) for _ in range(rng.choice([1, 1, 2, 4]))]
    inputs, settings = batch(*lengths, seed=seed), {"max_new_tokens": rng.randint(4, 20), "output_logits": True}
    threads(1)
    prompts = [ids[None, -length:] for ids, length in zip(inputs["prompt"], lengths, strict=True)]
    alone = [generate(model, NO_DRAFTS | {"engine": engine}, prompt, **settings) for prompt in prompts]

    together = generate(model, NO_DRAFTS | {"engine": engine}, **inputs, **settings)
    oracle = batch_oracle(together, max(lengths), lambda *_: rng.random() < 0.2)
    drafters = [[oracle], [branching(oracle)], ["ngram", "recycle", branching(oracle)]]
    if getattr(model, "quantized_bits", 8) == 8:
        drafters.append(["ngram", priced(SelfDrafter(), 0.2)])
    assistant = {"drafters": rng.choice(drafters), "draft_tokens": rng.choice([1, 5, 20, "auto"]), "engine": engine}
    split = rng.choice([None, "chunks", "an earlier call"])
    if split == "chunks":
        settings["prefill_chunk_size"] = rng.randint(1, 9)
    elif split:
        stop = max(lengths) - rng.randint(1, min(lengths) - 1)
        start = {name: each[:, :stop] if torch.is_tensor(each) else each for name, each in inputs.items()}
        settings[CACHE_KEY] = generate(model, assistant, **start, max_new_tokens=1)[CACHE_KEY]
    threads(rng.choice([1, 2, 3]))
    ours = generate(model, assistant, **inputs, **settings)

    assert ours.speculation.paths["target"] == ("native" if runner in ("native", "adapters") else "eager")
    wanted = torch.cat([torch.stack(each.logits, dim=1) for each in alone])
    assert torch.equal(torch.stack(together.logits, dim=1), wanted)
    assert torch.equal(torch.stack(ours.logits, dim=1), wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_16_bit_logits_are_no_further_from_float32s_than_pytorchs_are(family, dtype):
    model = enable(tiny(family=family, initializer_range=0.1, **NATIVE[family]).to(dtype))
    inputs = batch(*[40] * 32) | {"max_new_tokens": 1, "output_logits": True}
    ours, stock = (generate(model, assistant, **inputs).logits[0] for assistant in (NO_DRAFTS, False))
    exact = generate(model.float(), False, **inputs).logits[0]
    assert (ours - exact).norm() <= (stock - exact).norm()


def test_a_prompt_that_takes_several_chunks_and_a_window_that_drops_keys(monkeypatch):
    model, inputs = enable(tiny(family="gemma3_text", **NATIVE["gemma3_text"])), batch(30, 17)
    inputs |= {"output_logits": True, "max_new_tokens": 40}
    wanted = generate(model, NO_DRAFTS, **inputs)
    monkeypatch.setattr("spec_plugins.models.decoder.MAX_TOKENS", 7)
    monkeypatch.setattr("spec_plugins.models.bound_graph._MIN_CAPACITY", 16)
    ours = generate(model, fixed(branching(batch_oracle(wanted, 30)), 12), **inputs)
    assert torch.equal(torch.stack(ours.logits), torch.stack(wanted.logits))
    assert ours.speculation.accepted


@pytest.fixture
def key_heads(monkeypatch):
    """Gains the number of key heads that each call of the attention kernel gets."""
    found, attend = set(), attention.EagerAttention.__call__

    def noting(self, query, key, *others):
        found.add(key.shape[1])
        return attend(self, query, key, *others)

    monkeypatch.setattr(attention.EagerAttention, "__call__", noting)
    return found


@pytest.mark.parametrize("head_dim", [16, 6], ids=["the kernel", "a size that it does not take"])
def test_an_eager_block_does_not_copy_keys_for_each_query_head(head_dim, key_heads):
    model, inputs = enable(tiny(head_dim=head_dim)), batch(9, 4) | {"output_logits": True}
    plain = generate(model, False, **inputs)
    assistant = fixed(branching(batch_oracle(plain, 9)), 5, engine={"fused": False})
    assert_same(generate(model, assistant, **inputs), plain)
    assert key_heads == {model.config.num_key_value_heads}


@pytest.mark.parametrize("reader", ["a replaced sdpa", "the model's own attention"])
def test_keys_are_copied_for_any_other_reader(reader, monkeypatch):
    model, inputs, attend = tiny(), batch(9, 4) | {"output_logits": True}, F.scaled_dot_product_attention
    if reader == "a replaced sdpa":
        monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *args, **kwargs: attend(*args, **kwargs))
    else:
        model.set_attn_implementation("eager")
        monkeypatch.setattr(modeling_llama, "repeat_kv", sdpa_attention.repeat_kv)
    plain = generate(enable(model), False, **inputs)
    assert_same(generate(model, fixed(batch_oracle(plain, 9), 3, engine={"fused": False}), **inputs), plain)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_drafts_move_no_bit_of_an_eager_mixture_of_experts(dtype):
    model = enable(tiny(family="mixtral", num_local_experts=4).to(dtype))
    inputs = batch(9, 4) | {"output_logits": True}
    steps = generate(model, {"draft_tokens": 0, "engine": {"fused": False}}, **inputs)
    ours = generate(model, fixed(branching(batch_oracle(steps, 9)), 9, engine={"fused": False}), **inputs)
    assert ours.speculation.accepted and torch.equal(torch.stack(ours.logits), torch.stack(steps.logits))
