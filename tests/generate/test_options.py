"""`generate`'s options are served as plain decoding serves them, or refused by name."""

import warnings
from threading import Thread

import pytest
import torch
from helpers import PROMPT, assert_same, batch, batch_oracle, fixed, generate, oracle, tiny, tokenizer, tokens
from spec_drafters.model import ModelDrafter
from transformers import GenerationConfig, StaticCache, TemperatureLogitsWarper, TextIteratorStreamer, pipeline

from spec_plugins import ConfigError, UnsupportedError, enable, record
from spec_plugins.hf.compat import CACHE_KEY

START = PROMPT.shape[1]


def mostly_right(model, **settings):
    return fixed(oracle(tokens(model, **settings), lambda index: index % 7 == 0))


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 2},
        {"bad_words_ids": [[token] for token in range(1, 20)]},
        {"eos_token_id": list(range(24)), "min_new_tokens": 7},
        {"forced_eos_token_id": 3},
        {"max_new_tokens": None, "max_length": 17},
        {"prefix_allowed_tokens_fn": lambda row, ids: [len(ids) % 5, 20, 21]},
        {"guidance_scale": 1.5},
        {"attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1, 1]])},
        {"position_ids": torch.arange(START)[None] * 3},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_served(model, settings):
    reference = tokens(model, **settings)
    assert reference != tokens(model)
    for assistant in (mostly_right(model, **settings), "self", fixed("model", model=tiny())):
        assert tokens(model, assistant, **settings) == reference


def test_token_type_ids():
    model, settings = enable(tiny(family="gpt2")), {"token_type_ids": torch.arange(START)[None]}
    assert tokens(model, mostly_right(model, **settings), **settings) == tokens(model, **settings) != tokens(model)


def test_max_time(model):
    assert tokens(model, "self", max_time=0.0) == tokens(model)[: START + 1]


def test_processors_criteria_and_streamer_get_plain_decodings_calls(model):
    def calls(assistant):
        log = []

        class Spy(TemperatureLogitsWarper):  # a subclass of a stateless type may well have state
            def __call__(self, ids, scores):
                log.append(("process", ids.tolist(), int(scores.argmax()), scores.shape, scores.dtype))
                return scores

        class Streamer:
            def put(self, value):
                log.append(("put", value.tolist()))

            def end(self):
                log.append("end")

        def stop(ids, scores):
            log.append(("stop", ids.tolist()))
            return torch.tensor([ids.shape[1] == START + 9])

        generate(model, assistant, logits_processor=[Spy(1.0)], stopping_criteria=[stop], streamer=Streamer())
        return log

    assert calls(mostly_right(model)) == calls(fixed("self")) == calls(False)


def test_stop_strings_inside_a_block(model):
    reference, words = tokens(model), tokenizer()
    settings = {"stop_strings": [words.decode(reference[START + 7 : START + 9])], "tokenizer": words}
    assert tokens(model, fixed(oracle(reference)), **settings) == tokens(model, **settings) != reference
    model.generation_config.stop_strings = settings.pop("stop_strings")
    assert tokens(model, fixed(oracle(reference)), **settings) == tokens(model, **settings) != reference
    with pytest.raises(ConfigError, match="tokenizer"):
        tokens(model, "ngram")


def test_scores_and_logits(model):
    settings = {"output_scores": True, "output_logits": True, "repetition_penalty": 1.5}
    ours, plain = generate(model, "self", **settings), generate(model, False, **settings)
    assert ours.keys() == plain.keys()
    for name in ("scores", "logits"):
        assert torch.allclose(torch.stack(ours[name]), torch.stack(plain[name]), atol=1e-3)


@pytest.mark.parametrize("lengths", [(9,), (3, 9)])
@pytest.mark.parametrize("with_ids", [False, True])
def test_inputs_embeds(model, lengths, with_ids):
    inputs = batch(*lengths)
    inputs["inputs_embeds"] = 2 * model.get_input_embeddings()(inputs["prompt"]).detach()
    inputs |= {"prompt": inputs["prompt"] if with_ids else None, "repetition_penalty": 1.2}
    plain = generate(model, False, **inputs)
    for drafter in (batch_oracle(plain, 9 * with_ids), "self", "ngram", ModelDrafter(tiny(1))):
        assert_same(generate(model, fixed(drafter), **inputs), plain)


@pytest.mark.parametrize("settings", [{}, {"family": "mistral", "sliding_window": 6}])
@pytest.mark.parametrize("lengths", [(9,), (3, 9)])
def test_a_static_cache(settings, lengths):
    model, inputs = enable(tiny(**settings)), batch(*lengths) | {"max_new_tokens": 300 if settings else 24}
    plain = generate(model, False, **inputs, **{CACHE_KEY: StaticCache(model.config, max_cache_len=320)})
    assistant, cache = fixed(batch_oracle(plain, 9), 8), StaticCache(model.config, max_cache_len=320)
    ours = generate(model, assistant, **inputs, **{CACHE_KEY: cache})
    assert_same(ours, plain)
    assert ours[CACHE_KEY] is cache
    assert ours.speculation.accepted > 0
    assert torch.equal(generate(model, assistant, **inputs, cache_implementation="static").sequences, plain.sequences)


def test_a_static_window_that_is_too_short_is_refused():
    model = enable(tiny(family="mistral", sliding_window=64))
    with pytest.raises(UnsupportedError, match="static cache of 16 positions"):
        generate(model, "ngram", **{CACHE_KEY: StaticCache(model.config, max_cache_len=16)})


def test_a_prompt_that_is_read_in_chunks(model):
    settings = {"prefill_chunk_size": 4}
    assert tokens(model, mostly_right(model), **settings) == tokens(model, **settings)


def test_an_iterator_streamer(model):
    streamer = TextIteratorStreamer(tokenizer(), skip_prompt=True, timeout=30)
    thread = Thread(target=generate, args=(model, mostly_right(model)), kwargs={"streamer": streamer})
    thread.start()
    text = "".join(streamer)
    thread.join()
    assert text == tokenizer().decode(tokens(model)[START:])
    assert streamer.text_queue.empty()


@pytest.mark.parametrize("settings", [{}, {"family": "mistral", "sliding_window": 6}])
def test_the_returned_cache_serves_the_next_turn(settings):
    model = enable(tiny(**settings))
    reference = tokens(model)
    for assistant in (False, "self"):
        first = generate(
            model, fixed(oracle(reference)), stopping_criteria=[lambda ids, _: ids[:, 0] * 0 + ids.shape[1] == 12]
        )
        cache = first[CACHE_KEY]
        assert cache.get_seq_length() == 11
        assert {type(layer).__module__ for layer in cache.layers} == {"transformers.cache_utils"}
        prompt = torch.cat([first.sequences, PROMPT], dim=1)
        assert tokens(model, assistant, prompt=prompt, **{CACHE_KEY: cache}) == tokens(model, prompt=prompt)


def test_positional_arguments(model):
    config = GenerationConfig(max_new_tokens=9, repetition_penalty=2.0)
    assert torch.equal(model.generate(PROMPT, config, assistant="self"), model.generate(PROMPT, config))


def test_a_pipeline_speculates(model):
    pipe = pipeline("text-generation", model=model, tokenizer=tokenizer(), max_new_tokens=12, do_sample=False)
    with record() as runs:
        assert pipe("abc abc", assistant="self") == pipe("abc abc")
    assert [run.new_tokens for run in runs] == [12]
    assert runs[0].accepted > 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"num_beams": 2}, "num_beams=2"),
        ({"use_cache": False, "output_hidden_states": True}, "use_cache=False"),
        ({"cache_implementation": "quantized"}, "cache_implementation='quantized'"),
        ({"output_hidden_states": [1]}, "output_hidden_states"),
        ({"output_attentions": True}, "output_attentions"),
        ({"prompt_lookup_num_tokens": 3}, "prompt_lookup_num_tokens"),
        ({"penalty_alpha": 0.5, "top_k": 4}, "penalty_alpha"),
        ({"assistant_model": tiny()}, "assistant_model"),
        ({"custom_generate": print}, "custom_generate"),
        ({"synced_gpus": True}, "synced_gpus"),
    ],
)
def test_refused_by_name(model, settings, cause):
    with pytest.raises(UnsupportedError, match=cause):
        generate(model, "ngram", **settings)


def test_a_default_assistant_gives_way_with_one_warning(model):
    reference = tokens(model, num_beams=2)
    enable(model, "ngram")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert tokens(model, None, num_beams=2) == tokens(model, None, num_beams=2) == reference
    assert ["num_beams=2" in str(warning.message) for warning in caught] == [True]


def test_a_window_that_only_the_cache_knows_of():
    model = enable(tiny(sliding_window=20))  # Llama has none, but configs converted from Mistral carry the key
    assert tokens(model, "self", max_new_tokens=11) == tokens(model, max_new_tokens=11)
    with pytest.raises(UnsupportedError, match="sliding_window=20"):
        generate(model, "self")


def test_attention_that_looks_ahead_is_refused():
    with pytest.raises(UnsupportedError, match="scores a block of tokens differently"):
        generate(enable(tiny(is_causal=False)), "ngram")
