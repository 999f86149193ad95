"""flan-t5-base drafted by flan-t5-small, and whisper-small by whisper-tiny."""

import pytest
import torch
from transformers import AutoProcessor, AutoTokenizer, pipeline

import spec_plugins

TEXTS = [
    "Translate to German: The ferry leaves the harbour at nine, and it comes back in the evening.",
    "Translate to French: My sister has two cats and a small garden.",
]


@pytest.fixture(scope="module")
def t5():
    return spec_plugins.enable(spec_plugins.load_model("google/flan-t5-base"))


@pytest.fixture(scope="module")
def whisper():
    return spec_plugins.enable(spec_plugins.load_model("openai/whisper-small"))


def features(*seconds):
    """A rising and falling tone for each length. The tests make the model write something about it."""
    times = [torch.arange(16000 * length) / 16000 for length in seconds]
    sounds = [(time * 1500 + 300 * (time * (3 + row)).sin()).sin().numpy() for row, time in enumerate(times)]
    long = {"truncation": False, "padding": "longest"} if max(seconds) > 30 else {}
    processor = AutoProcessor.from_pretrained("openai/whisper-small")
    return processor(sounds, sampling_rate=16000, return_tensors="pt", return_attention_mask=True, **long)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("assistant", ["google/flan-t5-small", "self"])
def test_flan_t5(t5, assistant, rows):
    inputs = AutoTokenizer.from_pretrained("google/flan-t5-base")(TEXTS[:rows], padding=True, return_tensors="pt")
    out = t5.generate(**inputs, assistant=assistant, max_new_tokens=30, return_dict_in_generate=True)
    assert torch.equal(out.sequences, t5.generate(**inputs, max_new_tokens=30))
    assert out.speculation.accepted > 4 * rows


def test_whisper_in_a_batch(whisper):
    inputs = {**features(2, 3), "language": "en", "min_new_tokens": 12, "max_new_tokens": 12}
    assistant = {"model": "openai/whisper-tiny", "draft_tokens": 2}
    out = whisper.generate(**inputs, assistant=assistant, return_dict_in_generate=True)
    assert torch.equal(out.sequences, whisper.generate(**inputs, return_dict_in_generate=True).sequences)
    assert out.speculation.new_tokens == 24
    assert out.speculation.accepted > 0


@pytest.mark.long
def test_long_audio_with_fallbacks_sums_its_inner_calls():
    model = spec_plugins.enable(spec_plugins.load_model("openai/whisper-tiny"))
    inputs = {**features(35), "language": "en", "return_timestamps": True, "max_new_tokens": 8}
    inputs |= {"temperature": (0.0, 0.0), "logprob_threshold": -0.01, "no_speech_threshold": 0.999}
    with spec_plugins.record() as runs:
        assert torch.equal(model.generate(**inputs, assistant="self"), model.generate(**inputs))
    assert len(runs) == 1
    assert runs[0].new_tokens > 8
    inputs |= {"return_token_timestamps": True, "condition_on_prev_tokens": True, **features(35, 40)}
    ours, plain = model.generate(**inputs, assistant="self"), model.generate(**inputs)
    assert plain["token_timestamps"].any()
    assert all(torch.equal(ours[name], plain[name]) for name in ("sequences", "token_timestamps"))


def test_the_speech_pipeline_speculates():
    pipe = pipeline("automatic-speech-recognition", "openai/whisper-tiny", dtype=torch.float32)
    spec_plugins.enable(pipe.model)
    sound, settings = torch.arange(32000).div(9).sin().numpy(), {"max_new_tokens": 8, "num_beams": 1}
    with spec_plugins.record() as runs:
        assert pipe(sound, generate_kwargs=settings | {"assistant": "self"}) == pipe(sound, generate_kwargs=settings)
    assert len(runs) == 1
