"""The native runner follows a model's adapters and weights as they change between calls."""

import pytest
import torch
from helpers import PROMPT, assert_same, fixed, generate, tiny
from native_families import build, with_lora
from peft import LoraConfig

from spec_plugins import enable
from spec_plugins.kernels import native

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(native.cpu() is None, reason="the kernels do not run on this machine"),
]


def checked_logits(model):
    assistant = fixed("ngram", engine={"prefix_cache": True})
    ours, plain = (generate(model, setting, output_logits=True, max_new_tokens=6) for setting in (assistant, False))
    assert ours.speculation.paths["target"] == "native"
    assert_same(ours, plain)
    return ours.logits[0]


def test_switching_adding_merging_and_training_adapters():
    model = enable(with_lora(tiny(), 4, use_rslora=True))
    seen = [checked_logits(model)]
    with model.disable_adapter():
        seen.append(checked_logits(model))
    model.add_adapter("other", LoraConfig(r=3, target_modules=["v_proj", "lm_head"], init_lora_weights=False))
    model.set_adapter("other")
    seen.append(checked_logits(model))
    model.base_model.set_adapter(["default", "other"])
    seen.append(checked_logits(model))

    model.set_adapter("default")
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)
    model.train()(PROMPT, labels=PROMPT).loss.backward()
    optimizer.step()
    seen.append(checked_logits(model))
    assert len({tuple(logits.flatten().tolist()) for logits in seen}) == len(seen)
    model.merge_adapter()
    torch.testing.assert_close(checked_logits(model), seen[-1], atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Phi-3", "GPT-2", "GPT-NeoX", "Qwen3.5", "Gemma 4 E2B and E4B"])
def test_an_adapter_on_fused_transposed_or_narrow_layers(name):
    checked_logits(enable(with_lora(build(name), 8)))
