"""Models that break what speculation relies on get plain decoding's output all the same, and a cause."""

from itertools import count

import pytest
import torch
from families import decoder, seq2seq
from helpers import PROMPT, assert_same, batch, batch_oracle, branching, fixed, generate, tiny, tokens
from torch.nn.modules.module import register_module_forward_hook
from transformers import AttentionInterface, AttentionMaskInterface, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from spec_plugins import UnsupportedError, enable, stateless
from spec_plugins.hf.compat import CACHE_KEY
from spec_plugins.probe import checks

pytestmark = pytest.mark.filterwarnings("error:Speculative decoding does not serve")


@pytest.fixture
def shared_verdicts():
    """Here each model keeps its own, as it does outside the tests."""


def custom(change, dtype=torch.float32, **settings):
    """A Llama with code of its own, which gives `change(model, logits, keywords)` for the logits of all positions."""

    class Custom(LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, position_ids=None, **keywords):
            inputs = keywords | {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
            output = super().forward(**inputs)
            output.logits = change(self, output.logits, inputs)
            return output

    model = tiny(**settings)
    model.__class__ = Custom
    return enable(model.to(dtype))


def cached(inputs):
    return inputs[CACHE_KEY].get_seq_length()


def counts_its_tokens(model, logits, inputs):
    """Right in any block, but the count lies outside the cache."""
    width = logits.shape[1]
    start = 0 if cached(inputs) == width else model.seen
    model.seen = start + width
    return logits * (1 + torch.arange(start, model.seen)[:, None] % 4)


def wrong_past_200(model, logits, inputs):
    return logits * 2 if cached(inputs) > 200 and logits.shape[1] > 1 else logits


BROKEN = {
    "last only": (lambda _, logits, inputs: logits[:, -1:], "shape"),
    "looks ahead": (lambda _, logits, inputs: logits + 0.05 * logits.mean(1, keepdim=True), "other logits"),
    "wide blocks": (lambda _, logits, inputs: logits.flip(1) if logits.shape[1] > 12 else logits, "other logits"),
    "own state": (counts_its_tokens, "rejected ones"),
    "asserts": (lambda _, logits, inputs: logits if logits.shape[1] in (1, cached(inputs)) else 1 / 0, "ZeroDivision"),
}


def run(model, shape=lambda chains: chains, lengths=(9,), engine=None, **settings):
    """Return the figures of a call whose drafter is mostly right, once its output has proved to be the plain one."""
    inputs = batch(*lengths) | {"output_logits": True, "max_new_tokens": 12} | settings
    plain = generate(model, False, **inputs)
    ours = generate(model, fixed(shape(batch_oracle(plain, max(lengths))), engine=engine), **inputs)
    assert_same(ours, plain)
    return ours.speculation


@pytest.fixture
def trials(monkeypatch):
    """The number of layers in each model that is tried."""
    depths, start = [], checks.Trial.__init__

    def counted(self, model, *arguments):
        depths.append(len(model.get_decoder().layers))
        start(self, model, *arguments)

    monkeypatch.setattr(checks.Trial, "__init__", counted)
    return depths


@pytest.mark.parametrize("name", BROKEN)
def test_a_model_that_fails_decodes_plainly_with_one_warning(name):
    change, cause = BROKEN[name]
    model = custom(change)
    with pytest.warns(UserWarning, match=cause) as caught:
        runs = [run(model), run(model)]
    assert len(caught) == 1
    assert [(stats.paths["target"], stats.drafted) for stats in runs] == [("plain", 0)] * 2
    assert cause in runs[1].reasons["target"]


AS_PLAIN = {"kernels": "off"}  # in 16 bits, other kernels would round the prompt's pass differently


def test_a_leak_that_16_bit_rounding_would_hide_is_found():
    with pytest.warns(UserWarning, match="later tokens"):
        run(
            custom(lambda _, logits, inputs: logits + 0.03 * logits.mean(1, keepdim=True), torch.bfloat16),
            engine=AS_PLAIN,
        )


def test_a_fault_past_some_length_holds_back_only_the_calls_that_get_there():
    model = custom(wrong_past_200)
    assert run(model, max_new_tokens=60).accepted
    with pytest.warns(UserWarning, match="other logits"):
        run(model, lengths=(195,))


def test_a_model_that_misreads_our_masks_keeps_to_chains_and_dynamic_shapes():
    model = custom(lambda _, logits, inputs: -logits if getattr(inputs["attention_mask"], "ndim", 2) == 4 else logits)
    stats = run(model, branching)
    assert (stats.paths["shape"], stats.drafted > 0) == ("chain", True)
    assert "a tree" in stats.reasons["shape"]
    stats = run(model, engine={"static": True})
    assert (stats.paths["target"], stats.accepted > 0) == ("eager", True)
    assert "static shape" in stats.reasons["target"]


def test_a_model_that_counts_the_caches_columns_keeps_its_rows_in_step():
    def by_column(model, logits, inputs):
        return logits * (1 + torch.arange(cached(inputs) - logits.shape[1], cached(inputs))[:, None] % 4)

    stats = run(custom(by_column), lengths=(9, 4))
    assert (stats.paths["rows"], stats.accepted > 0) == ("in step", True)


def test_a_wrong_shape_in_the_call_itself_is_an_error_and_is_remembered():
    model = custom(lambda _, logits, inputs: logits[:, -1:] if cached(inputs) == 14 else logits)
    with pytest.raises(UnsupportedError, match=r"logits of shape \[1, 1, 48\]"):
        run(model)
    with pytest.warns(UserWarning, match="shape"):
        run(model)


@pytest.mark.parametrize("name", ["last only", "asserts"])
def test_a_draft_that_cannot_read_a_block_stops_drafting(model, name):
    draft = custom(BROKEN[name][0])
    with pytest.warns(UserWarning, match="stopped drafting"):
        ours = generate(model, fixed("model", model=draft), **batch(9, 4))
    assert_same(ours, generate(model, False, **batch(9, 4)))
    assert BROKEN[name][1] in ours.speculation.reasons["model"]


@pytest.mark.parametrize(
    "settings",
    [{"family": "xlm", "causal": True, "pad_index": 0}, {"family": "doge", "keep_window_size": 16}],
    ids=["xlm", "doge"],
)
def test_families_that_fail(settings):
    model = enable(tiny(**settings))
    with pytest.warns(UserWarning, match="Decoding plainly"):
        assert tokens(model, fixed("recycle")) == tokens(model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchao_is_served_unless_it_rounds_activations():
    from torchao import quantization

    models = enable(tiny()), enable(tiny())
    assert run(models[1]).accepted  # and that verdict does not outlast the change
    quantization.quantize_(models[0], quantization.Int8WeightOnlyConfig())
    quantization.quantize_(models[1], quantization.Int8DynamicActivationInt8WeightConfig())
    assert run(models[0]).accepted
    assert tokens(models[0], "auto") == tokens(models[0], fixed("model", model=models[0])) == tokens(models[0])
    with pytest.raises(UnsupportedError, match="another quantizer"):
        generate(models[0], "self")
    with pytest.warns(UserWarning, match="rounds its activations"):
        run(models[1])


def steering_hooks(model):
    """Each does what no made-up sample would show."""
    steps = count()

    def at_the_last_position(module, args, hidden):
        if module is model.model.norm:
            hidden[:, -1] += 1

    def from_the_fifth_step(module, args, hidden):
        return -hidden if next(steps) % 12 >= 5 else None

    def after_a_token(module, args, embeddings):
        return -embeddings if args[0][0, -1] % 5 == 0 else None

    return {
        "last position": lambda: model.model.norm.register_forward_hook(at_the_last_position),
        "global": lambda: register_module_forward_hook(at_the_last_position),
        "counting": lambda: model.model.norm.register_forward_hook(from_the_fifth_step),
        "waiting": lambda: model.model.embed_tokens.register_forward_hook(after_a_token),
    }


@pytest.mark.parametrize("kind", ["last position", "global", "counting", "waiting"])
def test_a_hook_gets_plain_decodings_passes(model, kind):
    assert run(model).accepted
    with steering_hooks(model)[kind](), pytest.warns(UserWarning, match=r"forward hook.*stateless\(hook\)"):
        assert not run(model).drafted
    assert run(model).accepted


def test_a_hook_that_is_vouched_for_keeps_the_drafts(model):
    model.model.norm.register_forward_hook(stateless(lambda module, args, hidden: hidden + 1))
    assert run(model).accepted


def test_the_probe_leaves_no_trace():
    model, passes = custom(lambda model, logits, inputs: model.widths.append(logits.shape[1]) or logits), []
    model.widths = []
    model.register_forward_hook(stateless(lambda *_: passes.append(1)))
    outputs = []
    for _ in range(2):
        torch.manual_seed(0)
        outputs.append(generate(model, fixed("recycle"), do_sample=True, max_new_tokens=40))
    assert outputs[0].sequences.tolist() == outputs[1].sequences.tolist()
    assert len(passes) == len(model.widths) == 2 * outputs[0].speculation.target_passes


def test_it_runs_once_and_on_no_more_layers_than_hold_every_kind(trials):
    kinds = ["sliding_attention"] * 2 + ["full_attention"] + ["sliding_attention"] * 5
    model = enable(tiny(family="gemma3_text", num_hidden_layers=8, layer_types=kinds, sliding_window=7, head_dim=16))
    for length in (5, 9, 60, 70):
        generate(model, fixed("ngram", engine={"fused": False}), max_new_tokens=length, eos_token_id=list(range(48)))
    assert trials == [3, 3]  # at a short length and at a long one


def test_unknown_code_in_a_deep_layer_is_run():
    class Leaky(torch.nn.Module):
        def forward(self, hidden):
            return hidden.mean(1, keepdim=True).expand_as(hidden)

    model = enable(tiny(num_hidden_layers=5))
    model.model.layers[4].mlp = Leaky()
    with pytest.warns(UserWarning, match="other logits"):
        run(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("build", [lambda: decoder("mixtral"), lambda: decoder("gemma2"), lambda: seq2seq("bart")])
def test_rounding_alone_fails_no_model(build, dtype):
    assert generate(enable(build().to(dtype)), fixed("recycle"), **batch(9, 4), max_new_tokens=40).speculation.drafted


def test_rounding_alone_fails_no_unknown_code():
    model = custom(lambda _, logits, inputs: logits, torch.bfloat16)
    assert generate(model, fixed("recycle"), **batch(9, 4)).speculation.drafted


def test_a_model_that_needs_another_input_is_tried_on_the_calls_own():
    model = custom(lambda _, logits, inputs: logits + inputs["bias"])
    model._validate_model_kwargs = lambda keywords: None
    assert run(model, bias=torch.arange(48.0) / 9).accepted


def test_a_verdict_does_not_outlast_a_setting(trials):
    def leak(model, logits, inputs):
        model.passes += 1
        return logits + model.leak * logits.mean(1, keepdim=True)

    leaky = custom(leak)
    leaky.leak = leaky.passes = 0
    assert run(leaky).accepted
    trials.clear()
    assert run(leaky).accepted
    assert not trials  # a count of passes is no setting
    leaky.leak = 0.5
    with pytest.warns(UserWarning, match="other logits"):
        run(leaky)


def test_a_registered_attention_function_is_run_in_every_layer(monkeypatch):
    def attend(module, *arguments, **keywords):
        output, weights = AttentionInterface()["sdpa"](module, *arguments, **keywords)
        return output.flip(1) if module.layer_idx == 3 else output, weights

    monkeypatch.setitem(AttentionInterface._global_mapping, "flipping", attend)
    masks = AttentionMaskInterface._global_mapping
    monkeypatch.setitem(masks, "flipping", masks["sdpa"])
    model = enable(tiny(num_hidden_layers=4))
    model.set_attn_implementation("flipping")
    with pytest.warns(UserWarning, match="other logits"):
        run(model)


def test_unknown_code_is_tried_at_the_size_of_the_batch():
    def with_a_capacity(model, logits, inputs):
        return logits * (torch.arange(logits.shape[:2].numel()) < 64).view(*logits.shape[:2], 1)

    with pytest.warns(UserWarning, match="other logits"):
        run(custom(with_a_capacity), lengths=[2] * 16)


def test_a_fault_of_single_steps_that_16_bit_logits_would_hide_is_found():
    class SparseInSteps(LlamaMLP):
        def forward(self, hidden):
            return super().forward(hidden * (hidden.abs() > 0.2) if hidden.shape[1] == 1 else hidden)

    model = enable(tiny(initializer_range=0.1).bfloat16())
    model.model.layers[0].mlp.__class__ = SparseInSteps
    with pytest.warns(UserWarning, match="caches other values"):
        run(model, engine=AS_PLAIN)


def test_a_given_cache_that_was_filled_with_gradients_on(model):
    def turn(assistant):
        return generate(model, assistant, **{CACHE_KEY: model(PROMPT[:, :5])[CACHE_KEY]})

    assert_same(turn(fixed("ngram")), turn(False))
