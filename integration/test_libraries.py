"""The real bitsandbytes and peft, on tiny models."""

import pytest
import torch
from helpers import PROMPT, fixed, generate, tiny, tokens
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from spec_plugins import UnsupportedError, enable, record


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_bitsandbytes_back_end(family, bits):
    model = enable(tiny(family=family, initializer_range=0.1))
    reference = tokens(model)
    out = generate(model, fixed("self", 2, bits=bits, backend="bitsandbytes"))
    assert out.sequences[0].tolist() == reference == tokens(model)
    assert out.speculation.acceptance_rate > 0.4


def test_llm_int8_is_served_only_without_its_outlier_columns(tmp_path):
    def load(threshold):
        config = BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=threshold)
        return enable(AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu"))

    tiny().save_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match="llm_int8_threshold"):
        generate(load(6.0), "ngram")
    model = load(0.0)
    assert tokens(model, fixed("model", model=tiny())) == tokens(model)
    with pytest.raises(UnsupportedError, match="quantized already"):
        generate(model, "self")


def test_a_4_bit_target(tmp_path):
    tiny().save_pretrained(tmp_path)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = enable(AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu"))
    assert tokens(model, fixed("model", model=tiny())) == tokens(model)


def test_lora_before_and_after_merging():
    model = enable(get_peft_model(tiny(), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval())

    def run(model, assistant):
        return model.generate(input_ids=PROMPT, max_new_tokens=24, assistant=assistant).tolist()

    with record() as runs:
        assert run(model, "self") == run(model, False) != run(enable(tiny()), False)
        with model.disable_adapter():
            assert run(model, "self") == run(enable(tiny()), False)
        merged = model.merge_and_unload()
        assert run(merged, "self") == run(merged, False)
    assert [stats.acceptance_rate > 0.3 for stats in runs] == [True] * 3


@pytest.mark.parametrize("kind", [PromptTuningConfig, PrefixTuningConfig])
def test_virtual_tokens_are_refused(kind):
    model = enable(get_peft_model(tiny(), kind(task_type="CAUSAL_LM", num_virtual_tokens=2)))
    with pytest.raises(UnsupportedError, match="prompt tuning or prefix tuning"):
        model.generate(input_ids=PROMPT, attention_mask=torch.ones_like(PROMPT), assistant="ngram")
