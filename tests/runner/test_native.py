"""A pass as one native program, for drafts and for targets."""

from functools import wraps

import pytest
import torch
from families import decoder
from helpers import PROMPT, Scripted, assert_same, batch, batch_oracle, branching, fixed, generate, tiny
from peft import LoraConfig, get_peft_model
from transformers import AttentionMaskInterface, masking_utils
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.llama import modeling_llama

from spec_plugins import enable, models, quantize, quantized_copy, record, stateless
from spec_plugins.hf.compat import CACHE_KEY
from spec_plugins.kernels import native
from spec_plugins.kernels.graph import Norm
from spec_plugins.kernels.operands import Operand
from spec_plugins.models.decoder import Decoder
from spec_plugins.models.gemma import Gemma3
from spec_plugins.models.llama import Llama

pytestmark = pytest.mark.skipif(native.cpu() is None, reason="the native kernel does not run on this machine")

WIDE = {"hidden_size": 128, "intermediate_size": 96, "initializer_range": 0.15}
WINDOWS = {"head_dim": 32, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"mlp_bias": True, "attention_bias": True},
    "qwen2": {"family": "qwen2", "num_attention_heads": 2, "num_key_value_heads": 2},
    "qwen3": {"family": "qwen3", "head_dim": 64},
    "mistral": {"family": "mistral", "sliding_window": 5},
    "smollm3": {"family": "smollm3", "no_rope_layers": [0, 1]},
    "gemma2": {"family": "gemma2", "attn_logit_softcapping": 0.5, "attn_implementation": "eager", **WINDOWS},
    "gemma3": {"family": "gemma3_text", **WINDOWS},
    "phi3": {"family": "phi3", "partial_rotary_factor": 0.75},
    "yarn": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}},
}


def wide(attn_implementation=None, **settings):
    model = tiny(**WIDE | settings)
    if attn_implementation:
        model.set_attn_implementation(attn_implementation)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += (parameter.dim() == 1) * 0.2 * torch.randn_like(parameter)  # norms and biases
    return model


def compare(model, copy, **inputs):
    """The copy's logits through a runner, against its own forward, as a sequence grows and is cut back."""
    errors = []

    class Checking(Scripted):
        supports_batches = True

        def start(self, call):
            self.call, self.runner = call, call.runner(copy)
            return self

        def propose_batch(self, requests):
            for runner in (self.runner, self.call.fork(copy)):
                for extra, guess in (([], ()), ([7, 8], [9, 3]), ([7, 8, 9], ()), ([2], ())):
                    sequences = {each.row: [*each.tokens, *extra[each.row :]] for each in requests}
                    for row, found in runner.next_logits(sequences, guess).items():
                        if runner is self.runner or model is copy:
                            errors.append((found - copy(torch.tensor([sequences[row]])).logits[0, -1]).abs().max())
            return [[] for _ in requests]

    stats = generate(enable(model), fixed(Checking(None)), **{"max_new_tokens": 5} | inputs).speculation
    assert len(errors) > 5
    assert max(errors) < 2e-3
    return stats.paths["draft"]


@pytest.mark.parametrize("name", FAMILIES)
def test_it_gives_the_models_own_logits(name):
    copy = quantized_copy(wide(**FAMILIES[name]), 4 if name == "mistral" else 8)
    assert compare(copy, copy, **batch(37)) == compare(copy, copy, **batch(3, 18, 1)) == "fused"


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("returns_cache", [True, False])
def test_a_target_gives_plain_decodings_outputs(name, returns_cache):
    model, inputs = enable(wide(**FAMILIES[name])), batch(19, 3, 11)
    inputs["attention_mask"][0, 4] = 0
    plain = generate(model, False, output_logits=True, output_hidden_states=True, **inputs)
    assistant = fixed(branching(batch_oracle(plain, 19)), 9)
    with record() as runs:
        if returns_cache:
            ours = generate(model, assistant, output_logits=True, output_hidden_states=True, **inputs)
            assert_same(ours, plain, inputs["attention_mask"] if name == "gemma2" else None)
        else:
            ids = model.generate(inputs.pop("prompt"), assistant=assistant, max_new_tokens=24, **inputs)
            assert ids.tolist() == plain.sequences.tolist()
    assert (runs[0].paths["target"], runs[0].paths["shape"], runs[0].accepted > 9) == ("native", "tree", True)


def changed(change, **settings):
    change(model := wide(**settings))
    return model


def with_own_forward(model):
    forward = model.model.norm.forward
    model.model.norm.forward = lambda x: -forward(x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("reason", "build"),
    [
        ("not one of the families", lambda: tiny(family="olmo2")),
        ("of type ReLU", lambda: wide(hidden_act="relu")),
        ("a multiple of 32 inputs", lambda: wide(intermediate_size=100)),
        ("a multiple of 4", lambda: wide(head_dim=2, num_attention_heads=16, num_key_value_heads=16)),
        ("hooks", lambda: changed(lambda model: model.model.norm.register_forward_hook(stateless(lambda *_: None)))),
        ("from peft", lambda: get_peft_model(wide(), LoraConfig(target_modules=["embed_tokens"])).eval()),
        ("such as DoRA", lambda: get_peft_model(wide(), LoraConfig(init_lora_weights=False, use_dora=True)).eval()),
        ("replaced", lambda: changed(with_own_forward)),
        ("type Identity", lambda: changed(lambda model: setattr(model.model, "norm", torch.nn.Identity()))),
        ("numbered in order", lambda: changed(lambda model: model.model.layers.__delitem__(1), num_hidden_layers=3)),
        ("float32 or 16 bits", lambda: wide().double()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_model_runs_eagerly_and_the_plan_says_why(reason, build):
    ours, plain = (generate(enable(build()), each, output_logits=True) for each in (fixed("ngram"), False))
    assert_same(ours, plain)
    assert ours.speculation.paths["target"] == "eager"
    assert reason in ours.speculation.reasons["target"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("wrong", ["heads", "layer", "norm_weights"])
def test_a_wrong_builder_fails_the_probe(monkeypatch, wrong, dtype):
    methods = {
        "heads": Llama.heads,
        "layer": Llama.layer,
        "norm_weights": lambda _, norm: Norm(Operand(norm.weight.float()), norm.eps),
    }
    monkeypatch.setitem(models.BUILDERS, "Gemma3TextModel", type("Wrong", (Gemma3,), {wrong: methods[wrong]}))
    model = enable(wide(**FAMILIES["gemma3"], salt=str(wrong)).to(dtype))  # no other test shares its verdict
    stats = generate(model, fixed("ngram")).speculation
    assert stats.paths["target"] == "eager"
    assert "the native runner" in stats.reasons["target"]


def test_code_that_is_patched_under_its_own_name_runs_eagerly(monkeypatch):
    model, forward = enable(wide(num_hidden_layers=4)), modeling_llama.LlamaDecoderLayer.forward
    assert generate(model, fixed("ngram")).speculation.paths["target"] == "native"

    @wraps(forward)
    def steered(layer, *arguments, **keywords):
        return forward(layer, *arguments, **keywords) + (layer.self_attn.layer_idx == 3)

    for patch in ((modeling_llama.LlamaDecoderLayer, "forward", steered), (modeling_llama, "rotate_half", lambda x: x)):
        with monkeypatch.context() as patches:
            patches.setattr(*patch)
            assert_same(generate(model, fixed("ngram")), generate(model, False))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("returns_cache", [True, False])
def test_a_short_row_keeps_the_longrope_frequencies_of_a_long_row_that_has_ended(fused, returns_cache):
    model, inputs = enable(decoder("phi3")), batch(30, 4) | {"max_new_tokens": 10}
    plain = generate(model, False, **inputs)
    assistant = fixed(batch_oracle(plain, 30, lambda row, index: row == 1), engine={"fused": fused})
    ours = model.generate(inputs.pop("prompt"), assistant=assistant, return_dict_in_generate=returns_cache, **inputs)
    assert getattr(ours, "sequences", ours).tolist() == plain.sequences.tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "inputs",
    [
        {name: each.flip(1) if torch.is_tensor(each) else each for name, each in batch(19, 3).items()},
        {"position_ids": torch.arange(9)[None] / 2},
    ],
    ids=["right padding past the window", "fractional positions"],
)
def test_unusual_inputs(inputs):
    model = enable(wide(**FAMILIES["gemma2"]))
    assert_same(*(generate(model, each, output_logits=True, **inputs) for each in (fixed("ngram"), False)))


@pytest.mark.parametrize("fused", [True, False])
def test_another_default_device_changes_nothing(fused):
    model, assistant = enable(wide()), fixed("ngram", engine={"fused": fused})
    wanted = generate(model, assistant, output_logits=True)
    with torch.device("meta"):
        ours = generate(model, assistant, output_logits=True)
    assert torch.equal(torch.stack(ours.logits), torch.stack(wanted.logits))


def test_a_given_cache_that_the_model_did_not_fill():
    def cache_of(other, rows=1):
        return {CACHE_KEY: other(PROMPT[:, :5].repeat(rows, 1))[CACHE_KEY]}

    model, half = enable(wide()), wide().bfloat16()
    assert_same(*(generate(model, each, output_logits=True, **cache_of(half)) for each in (fixed("ngram"), False)))
    with pytest.raises(RuntimeError):
        generate(model, fixed("ngram"), **cache_of(model, rows=2))


def test_an_error_in_the_prompts_pass_leaves_a_given_cache_as_it_was(monkeypatch):
    model = enable(wide())
    cache = generate(model, fixed("ngram"), PROMPT[:, :5], max_new_tokens=1)[CACHE_KEY]
    keys = cache.layers[1].keys.clone()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Decoder, "_final", lambda *_, **__: 1 / 0)
        generate(model, fixed("ngram"), **{CACHE_KEY: cache})
    assert torch.equal(cache.layers[1].keys, keys)
    assert_same(generate(model, fixed("ngram"), **{CACHE_KEY: cache}), generate(model, False))


@pytest.mark.parametrize(("engine", "path"), [({}, "fused"), ({"fused": False}, None)])
def test_self_leaves_the_targets_cache_as_it_was(engine, path):
    model, inputs = enable(wide()), batch(9, 2)
    inputs["attention_mask"][0, 4] = 0  # a hole
    for given in (batch(9, 2), inputs):
        ours = generate(model, fixed("self", engine=engine), **given)
        assert_same(ours, generate(model, False, **given))
        assert ours.speculation.acceptance_rate > 0.7
        assert ours.speculation.paths.get("draft") == path


def test_under_autocast_it_leaves_the_16_bit_cache_alone():
    model = enable(wide())
    with torch.autocast("cpu"):
        ours, plain = (generate(model, each, max_new_tokens=6) for each in (fixed("self"), False))
    assert ours.sequences.tolist() == plain.sequences.tolist()
    assert ours.speculation.accepted


def late_layer(model):
    return model.model.layers[5]


def with_function(module, name, function):
    delattr(module, name)
    setattr(module, name, function)


def within_10(**keywords):
    window = masking_utils.and_masks(keywords["mask_function"], masking_utils.sliding_window_overlay(10))
    return masking_utils.sdpa_mask(**keywords | {"mask_function": window, "allow_is_causal_skip": False})


def with_other_positions(model):
    @wraps(prepare := model.prepare_inputs_for_generation)
    def doubled(*arguments, **keywords):
        inputs = prepare(*arguments, **keywords)
        return inputs | {"position_ids": 2 * inputs["position_ids"]}

    model.prepare_inputs_for_generation = doubled


DEEP = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "tie_word_embeddings": False,
}
CHANGES = {
    "an activation function": lambda model, patch: with_function(late_layer(model).mlp, "act_fn", torch.relu),
    "an activation's own function": lambda model, patch: setattr(late_layer(model).mlp.act_fn, "act", torch.tanh),
    "a lambda": lambda model, patch: setattr(late_layer(model).mlp.act_fn, "act", lambda x: x.sin()),
    "a norm in another's place": lambda model, patch: setattr(
        late_layer(model).mlp, "act_fn", torch.nn.Dropout(0).eval()
    ),
    "a layer that sees ahead": lambda model, patch: setattr(late_layer(model).self_attn, "is_causal", False),
    "a scale": lambda model, patch: setattr(late_layer(model).self_attn, "scaling", 1.0),
    "a layer's kind": lambda model, patch: setattr(late_layer(model).self_attn, "layer_type", "sliding_attention"),
    "a library's function": lambda model, patch: patch.setattr(modeling_gemma3, "rotate_half", torch.neg),
    "an operator": lambda model, patch: patch.setattr(torch.nn.functional, "linear", lambda x, w, b: (x @ w.T).tanh()),
    "a registered mask": lambda model, patch: patch.setitem(AttentionMaskInterface._global_mapping, "sdpa", within_10),
    "how inputs are prepared": lambda model, patch: with_other_positions(model),
    "a mask": lambda model, patch: patch.setattr(masking_utils, "causal_mask_function", lambda b, h, q, k: k <= q + 1),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_takes_effect(change, monkeypatch):
    model = enable(wide(**FAMILIES["gemma3"] | DEEP))
    assert generate(model, fixed("ngram")).speculation.paths["target"] == "native"
    CHANGES[change](model, monkeypatch)
    assert_same(*(generate(model, assistant, output_logits=True) for assistant in (fixed("recycle"), False)))


@pytest.mark.parametrize("form", ["float32", "bfloat16", "integers"])
def test_a_late_layer_that_barely_shows_in_the_logits_is_vouched_for(form):
    model = wide(**FAMILIES["gemma3"] | DEEP | {"hidden_size": 512}).to(
        torch.float32 if form == "float32" else torch.bfloat16
    )
    model = enable(quantize(model) if form == "integers" else model)
    late_layer(model).post_feedforward_layernorm.weight.data.fill_(-0.9999)
    assert generate(model, fixed("ngram")).speculation.paths["target"] == "native"
    late_layer(model).mlp.act_fn.act = torch.nn.functional.gelu
    assert "layer 5 has another activation" in generate(model, fixed("ngram")).speculation.reasons["target"]


@pytest.mark.parametrize("family", ["mistral", "phi3", "starcoder2"])
@pytest.mark.parametrize("engine", [{}, {"fused": False}, {"static": True}], ids=str)
def test_a_window_that_the_layer_types_deny_is_the_models_own(family, engine):
    model = enable(tiny(family=family, sliding_window=10, layer_types=["full_attention"] * 2))
    plain = generate(model, False, output_logits=True, **batch(12, 5))
    ours = generate(
        model, fixed(branching(batch_oracle(plain, 12)), 9, engine=engine), output_logits=True, **batch(12, 5)
    )
    assert_same(ours, plain)
    assert ours.speculation.drafted
