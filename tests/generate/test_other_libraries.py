"""What transformers, accelerate, TRL and PyTorch pass to a call or leave on a model must not cost it its fast path."""

from functools import partial

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from accelerate.state import AcceleratorState
from families import decoder
from helpers import PROMPT, VOCAB, assert_same, batch, fixed, generate, tiny, tokens
from transformers import GenerationConfig

from spec_plugins import UnsupportedError, enable, record
from spec_plugins.hf.compat import CACHE_KEY
from spec_plugins.kernels import native

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:.*(Decoding plainly|prefix cache|one at a time|native runner)"),
]
needs_kernels = pytest.mark.skipif(native.cpu() is None, reason="the native runner does not run on this machine")

TEXT = {"vocab_size": VOCAB + 8, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": 0}
TEXT |= {"bos_token_id": None, "eos_token_id": None, "tie_word_embeddings": False}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 8, "patch_size": 4}
AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
MULTIMODAL = {
    "gemma3": {"text_config": TEXT, "vision_config": TOWER, "mm_tokens_per_image": 4, "image_token_index": VOCAB + 1},
    "llava": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": TOWER | {"model_type": "clip_vision_model"},
    },
    "qwen2_5_vl": {"text_config": TEXT | AXES, "vision_config": QWEN_TOWER},
    "qwen3_vl": {"text_config": TEXT | AXES, "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": []}},
}
# What each one's processor adds to a text.
TOKEN_TYPES = {"gemma3": "token_type_ids", "qwen2_5_vl": "mm_token_type_ids", "qwen3_vl": "mm_token_type_ids"}


@pytest.fixture(params=MULTIMODAL)
def multimodal(request):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(request.param, **MULTIMODAL[request.param], tie_word_embeddings=False)
    return enable(transformers.AutoModelForImageTextToText.from_config(config).eval())


def test_a_multimodal_model_runs_texts_together(multimodal):
    prompts = [PROMPT[0, start:].tolist() for start in range(4)]
    config = GenerationConfig(max_new_tokens=12, eos_token_id=-1)
    with record() as runs:
        results = multimodal.generate_batch(prompts, config, assistant={"draft_tokens": 0})
    expected = [tokens(multimodal, prompt=torch.tensor([prompt]), max_new_tokens=12)[-12:] for prompt in prompts]
    assert [result.generated_tokens for result in results.values()] == expected
    assert runs[0].target_passes == (12 if native.cpu() else 4 + 11)


def test_a_multimodal_model_takes_what_its_processor_makes_of_text_as_text(multimodal):
    inputs = batch(20, 17) | {"output_logits": True}
    if name := TOKEN_TYPES.get(multimodal.config.model_type):
        inputs[name] = torch.zeros_like(inputs["prompt"])
    for cached in (0, 35):
        ours = generate(multimodal, fixed("recycle", engine={"prefix_cache": True}), **inputs)
        assert ours.sequences.tolist() == generate(multimodal, False, **inputs).sequences.tolist()
        assert ours.speculation.cached_tokens == cached
        assert "the call has" not in str(ours.speculation.reasons)


def test_the_settings_of_trls_rollouts_on_a_model_in_training():
    model = enable(tiny(attention_dropout=0.5))
    expected = tokens(model, max_new_tokens=8)[-8:]
    model.train().gradient_checkpointing_enable()
    config = GenerationConfig(max_new_tokens=8, eos_token_id=-1, disable_compile=True, repetition_penalty=1.0)
    (result,) = model.generate_batch(PROMPT.tolist(), config, assistant="ngram").values()
    assert result.generated_tokens == expected
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("place", ["keyword", "config", "model"])
def test_use_cache_off_is_served_and_returns_no_cache(model, place):
    settings = {"keyword": {"use_cache": False}, "model": {}}.get(place)
    if place == "config":
        settings = {
            "generation_config": GenerationConfig(use_cache=False, max_new_tokens=9, return_dict_in_generate=True)
        }
    model.generation_config.use_cache = place != "model"
    settings = settings if place == "config" else settings | {"max_new_tokens": 9, "return_dict_in_generate": True}
    ours, plain = (model.generate(PROMPT, assistant=assistant, **settings) for assistant in (fixed("ngram"), False))
    assert ours.sequences.tolist() == plain.sequences.tolist() and ours.speculation.drafted
    assert ours.keys() == plain.keys() and getattr(ours, CACHE_KEY) is None


def test_use_cache_off_is_refused_where_it_may_change_the_output(model):
    model.model.norm.register_forward_hook(lambda *_: None)
    for target in (model, enable(decoder("dynamic"))):
        with pytest.raises(UnsupportedError, match="use_cache=False"):
            generate(target, fixed("ngram"), use_cache=False)


@pytest.fixture
def accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)  # `distill` leaves one with other settings
    yield Accelerator(cpu=True, mixed_precision="bf16")
    AcceleratorState._reset_state(reset_partial_state=True)


@needs_kernels
def test_a_model_that_accelerate_has_let_go_of_stays_native(accelerator):
    unwrapped = accelerator.unwrap_model(accelerator.prepare(enable(tiny())), keep_fp32_wrapper=False)
    unhooked = enable(tiny())
    for module in unhooked.modules():
        remove_hook_from_module(add_hook_to_module(module, ModelHook()))
    for model in (unwrapped, unhooked):
        ours = generate(model, fixed("ngram"), output_logits=True)
        assert_same(ours, generate(model, False, output_logits=True))
        assert ours.speculation.paths["target"] == "native"


@needs_kernels
def test_a_model_in_mixed_precision_stays_native_and_is_read_live(accelerator):
    model = enable(tiny().train())
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.5))
    outputs = []
    for _ in range(2):
        ours = generate(model, fixed("self", engine={"prefix_cache": True}), output_logits=True)
        assert (ours.speculation.paths["target"], ours.speculation.cached_tokens) == ("native", 0)
        in_float32 = tiny()
        in_float32.load_state_dict(model.state_dict())
        assert_same(ours, generate(enable(in_float32), False, output_logits=True))
        outputs.append(ours.sequences.tolist())
        accelerator.backward(model(PROMPT, labels=PROMPT).loss)
        optimizer.step()
    assert outputs[0] != outputs[1]


@needs_kernels
def test_a_wrapper_that_costs_the_native_runner_gets_a_warning(accelerator):
    model = accelerator.prepare(enable(tiny()))
    add_hook_to_module(model, ModelHook())
    with pytest.warns(UserWarning, match="cannot take the native runner.*wrapped"):
        generate(model, fixed("ngram"))


def test_tf32_as_pytorch_now_asks_for_it(model, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    stats = generate(model, fixed("model", model=tiny(), engine={"static": True})).speculation
    assert (stats.paths["target"], stats.paths["draft"], stats.acceptance_rate) == ("static", "static", 1)
