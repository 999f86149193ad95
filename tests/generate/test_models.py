"""Each family of models, as target and as draft."""

import copy
from contextlib import nullcontext

import pytest
import torch
from families import COMPRESSED, DECODERS, RECURRENT, decoder, seq2seq, served, vision_language
from helpers import PROMPT, VOCAB, Scripted, assert_same, batch, batch_oracle, branching, fixed, generate, tiny, tokens
from spec_drafters.model import ModelDrafter
from transformers import (
    DynamicCache,
    GPTNeoConfig,
    GPTNeoForCausalLM,
    PreTrainedConfig,
    Qwen2VLConfig,
    Qwen2VLForConditionalGeneration,
    WhisperForCausalLM,
)

from spec_plugins import UnsupportedError, enable, record, stateless
from spec_plugins.hf.compat import CACHE_KEY

pytestmark = pytest.mark.slow

SCORED = {"output_logits": True}


@pytest.mark.filterwarnings("ignore:Phi3ForCausalLM does not cache")
@pytest.mark.parametrize("lengths", [(2,), (11, 4, 8)])
@pytest.mark.parametrize("family", DECODERS)
def test_as_target(family, lengths):
    model, inputs = enable(served(family)), batch(*lengths) | SCORED
    plain = generate(model, False, **inputs)
    for drafter in (batch_oracle(plain, max(lengths)), "self"):
        ours = generate(model, fixed(drafter), **inputs)
        assert_same(ours, plain, inputs["attention_mask"] if family == "gemma2" else None)
        assert ours.speculation.accepted > 0


@pytest.mark.parametrize("lengths", [(2,), (9, 4)])
@pytest.mark.parametrize("family", DECODERS)
def test_as_draft_it_gets_its_own_logits_through_every_rollback(family, lengths, model):
    untied = {"indexer_n_heads" if "qwen" in family else "index_n_heads": 32} if family in COMPRESSED else {}
    draft, errors = served(family, seed=1, **untied), []

    class Watched(ModelDrafter):
        def start(self, call):
            state = super().start(call)
            runner = state.runner()
            next_logits = runner.next_logits

            def checked(sequences, guess):
                found = next_logits(sequences, guess)
                for row, ids in sequences.items():
                    errors.append(float((found[row] - draft(torch.tensor([ids])).logits[0, -1]).abs().max()))
                return found

            runner.next_logits = checked
            return state

    inputs = batch(*lengths) | {"max_new_tokens": 10}
    assert_same(generate(model, fixed(Watched(draft), 3), **inputs), generate(model, False, **inputs))
    assert len(errors) > 5
    assert max(errors) < 2e-3


@pytest.mark.parametrize("family", RECURRENT)
def test_a_recurrent_twin_is_always_right_or_is_refused(family):
    model, draft = enable(decoder(family)), decoder(family)
    if getattr(model, "_is_stateful", False):
        for target in (model, enable(tiny())):
            with pytest.raises(UnsupportedError, match=r"whose state transformers 5\.\d+\.\d+ cannot roll back"):
                generate(target, draft)
    else:
        assert generate(model, fixed("model", model=draft)).speculation.acceptance_rate == 1


@pytest.mark.parametrize("family", ["lfm2", "qwen3_next", "mistral"])
def test_an_interrupted_pass_leaves_the_callers_cache_fit_for_use(family):
    model, passes, streamed = enable(served(family)), [], []
    first = generate(model, False, max_new_tokens=2)
    plain = generate(model, False, prompt=first.sequences)

    def interrupt(*_):
        passes.append(1)
        if len(passes) == 4:
            raise KeyboardInterrupt

    def note(ids, scores):
        streamed[:] = [ids]
        return torch.tensor([False])

    cache = {CACHE_KEY: first[CACHE_KEY]}
    with model.model.layers[1].register_forward_pre_hook(stateless(interrupt)), pytest.raises(KeyboardInterrupt):
        generate(model, fixed(batch_oracle(plain, 11)), prompt=first.sequences, stopping_criteria=[note], **cache)
    rest = plain.sequences.shape[1] - streamed[0].shape[1]
    assert_same(generate(model, False, prompt=streamed[0], max_new_tokens=rest, **cache), plain)


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize("lengths", [(9,), (9, 4, 6)])
@pytest.mark.parametrize("static", [None, "static"])
def test_an_encoder_decoder(family, lengths, static):
    model = enable(seq2seq(family))
    inputs = batch(*lengths) | SCORED | {"repetition_penalty": 3.0, "cache_implementation": static}
    plain = generate(model, False, **inputs)
    for drafter in (batch_oracle(plain, 1), "ngram", "self", ModelDrafter(seq2seq(family, 1)), ModelDrafter(tiny())):
        assert_same(generate(model, fixed(drafter), **inputs), plain)
    assert generate(model, fixed("model", model=seq2seq(family)), **inputs).speculation.acceptance_rate == 1


@pytest.mark.parametrize("start", [[[1, 4, 5, 6], [1, 9, 8, 7]], [[1, 4, 5, 6], [0, 0, 1, 7]]])
def test_whisper_counts_positions_from_its_decoders_mask(start):
    model, start = enable(seq2seq("whisper")), torch.tensor(start)
    inputs = {"decoder_input_ids": start, "decoder_attention_mask": (start != 0).long(), "min_new_tokens": 12}
    inputs |= {"prompt": torch.randn(2, 4, 16), "attention_mask": None, "max_new_tokens": 12, **SCORED}
    plain = generate(model, False, **inputs)
    for drafter in (batch_oracle(plain, 4), ModelDrafter(seq2seq("whisper", 1))):
        assert_same(generate(model, fixed(drafter), **inputs), plain)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_decoder_alone_attends_to_the_targets_encoder(rows):
    """The draft is the target's own decoder, so it is right only if each row gets its own sound."""
    model = enable(seq2seq("whisper"))
    draft = WhisperForCausalLM(copy.deepcopy(model.config)).eval()
    assert not draft.load_state_dict(model.state_dict(), strict=False).missing_keys
    inputs = {"prompt": torch.randn(rows, 4, 16), "attention_mask": None, "max_new_tokens": 12, **SCORED}
    ours = generate(model, fixed("model", model=draft), **inputs)
    assert_same(ours, generate(model, False, **inputs))
    assert ours.speculation.accepted == ours.speculation.drafted > 4 * rows
    draft.config.d_model = 16
    with pytest.raises(UnsupportedError, match="not as wide"):
        generate(model, draft, **inputs)


def test_a_drafter_gets_the_encoders_text_for_each_returned_sequence():
    model, inputs, seen = enable(seq2seq("t5")), batch(3, 5), {}
    drafter = Scripted(lambda request: seen.update({request.row: request.source}) or [])
    generate(model, drafter, **inputs, do_sample=True, num_return_sequences=2)
    short, long = inputs["prompt"][0, 2:].tolist(), inputs["prompt"][1].tolist()
    assert seen == {0: short, 1: short, 2: long, 3: long}


def test_a_draft_with_an_encoder_needs_something_to_read(model):
    with pytest.raises(UnsupportedError, match="encoder cannot read the target's input"):
        generate(model, seq2seq("t5"))
    target = enable(seq2seq("t5"))
    encoded = {"encoder_outputs": target.encoder(PROMPT), "prompt": None, "attention_mask": torch.ones_like(PROMPT)}
    with pytest.raises(UnsupportedError, match="gives its encoder no input_ids"):
        generate(target, seq2seq("t5"), **encoded)
    assert tokens(target, "self", **encoded) == tokens(target)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_vision_language_target_is_never_shown_a_drafted_placeholder(rows):
    image = 47
    model, fed = enable(vision_language(image)), []
    prompt = torch.tensor([[*range(1, image), *[image] * 4, 3]] * rows)  # a lookup leads from any token to the image
    inputs = {"prompt": prompt, "pixel_values": torch.randn(rows, 3, 8, 8), "suppress_tokens": [image], **SCORED}
    plain = generate(model, False, **inputs)
    model.register_forward_pre_hook(
        stateless(lambda _, args, kwargs: fed.append(kwargs["input_ids"])), with_kwargs=True
    )
    wants_the_image = Scripted(lambda request: [request.sampler.draw(50 * torch.eye(48)[image])])
    for drafter in ("ngram", "self", wants_the_image):
        fed.clear()
        assert_same(generate(model, fixed(drafter, 48 if drafter == "ngram" else 3), **inputs), plain)
        assert max(block.shape[1] for block in fed[1:]) > 1
        assert not any(image in block for block in fed[1:])


@pytest.mark.parametrize("family", ["mamba", "bamba", "mistral"])
def test_an_error_before_a_rounds_first_token_leaves_none_of_its_block_in_the_cache(family):
    model = enable(served(family))
    first = generate(model, False, max_new_tokens=2)
    plain, cache = generate(model, False, prompt=first.sequences, max_new_tokens=6), {CACHE_KEY: first[CACHE_KEY]}

    def fail(ids, scores):
        return scores if ids.shape[1] == 11 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        generate(model, fixed(batch_oracle(plain, 11)), prompt=first.sequences, logits_processor=[fail], **cache)
    assert_same(generate(model, False, prompt=plain.sequences[:, :12], max_new_tokens=5, **cache), plain)


@pytest.mark.parametrize("window", [31, 4096])
@pytest.mark.parametrize("family", ["mistral", "gemma2", "gemma3_text"])
def test_a_static_cache_that_is_shorter_than_the_window(family, window):
    model = enable(tiny(family=family, sliding_window=window, head_dim=16, tie_word_embeddings=False))
    inputs = batch(9, 9) | {"cache_implementation": "static", "max_new_tokens": 20, "output_logits": True}
    plain = generate(model, False, **inputs)
    first_row_leads = batch_oracle(plain, 9, lambda row, index: row == 1)
    assert_same(generate(model, fixed(first_row_leads, 6), **inputs), plain)


def test_a_cache_whose_window_is_shorter_than_the_models():
    model, config = enable(tiny(family="mistral", sliding_window=64)), tiny(family="mistral", sliding_window=16).config
    with pytest.raises(UnsupportedError, match="sliding cache of 16 positions"):
        generate(model, "ngram", **{CACHE_KEY: DynamicCache(config=config)})
    inputs = batch(9, 9) | {"max_new_tokens": 8, "output_logits": True}
    plain = generate(model, False, **inputs, **{CACHE_KEY: DynamicCache(config=config)})
    drafter = fixed(batch_oracle(plain, 9, lambda row, index: row == 1), 6)
    assert_same(generate(model, drafter, **inputs, **{CACHE_KEY: DynamicCache(config=config)}), plain)


@pytest.mark.parametrize("engine", [{}, {"static": True}], ids=str)
@pytest.mark.parametrize("asked_by", ["config", "call"])
def test_a_mixture_that_is_asked_for_its_router_logits(asked_by, engine):
    asked = {asked_by: {"output_router_logits": True}}
    model, draft = (enable(tiny(family="mixtral", num_local_experts=4, **asked.get("config", {}))) for _ in range(2))
    inputs = {"max_new_tokens": 10, **asked.get("call", {})}
    plain = generate(model, False, **inputs)
    for assistant in (fixed(branching(batch_oracle(plain, 9))), fixed("model", model=draft), fixed("self")):
        ours = generate(model, assistant | {"engine": engine}, **inputs)
        assert_same(ours, plain)
        assert ours.speculation.drafted


@pytest.mark.skipif(not hasattr(PreTrainedConfig, "per_layer_config"), reason="layers cannot differ in this version")
def test_a_config_whose_layers_differ():
    kinds, heads = ["sliding_attention", "full_attention"], {1: {"num_key_value_heads": 1, "head_dim": 32}}
    sizes = {"head_dim": 16, "sliding_window": 7, "vocab_size_per_layer_input": 48, "hidden_size_per_layer_input": 8}
    model = enable(tiny(family="gemma4_text", layer_types=kinds, per_layer_config=heads, **sizes))
    plain = generate(model, False, **batch(9, 4))
    assert_same(generate(model, fixed(branching(batch_oracle(plain, 9))), **batch(9, 4)), plain)


def test_gpt_neo_is_refused_a_static_cache():
    config = GPTNeoConfig(vocab_size=48, hidden_size=32, num_heads=2, num_layers=1, attention_types=[[["local"], 1]])
    with pytest.raises(UnsupportedError, match="local window"):
        generate(enable(GPTNeoForCausalLM(config).eval()), "ngram", cache_implementation="static")


@pytest.mark.parametrize("family", COMPRESSED)
def test_an_indexers_ties_fall_as_in_single_steps_and_its_cache_goes_on(family, monkeypatch):
    one_head = {"indexer_n_heads": 1, "indexer_budget": 16} if "qwen" in family else {}  # so that ties are at the limit
    model, inputs = enable(served(family, **one_head)), batch(13) | SCORED | {"max_new_tokens": 40}
    plain = generate(model, False, **inputs)
    assistant = fixed(batch_oracle(plain, 13, wrong=lambda row, index: index % 11 == 0), 9)
    ours = generate(model, assistant, **inputs)
    assert_same(ours, plain)
    later = [
        generate(model, False, prompt=out.sequences, **SCORED, **{CACHE_KEY: out[CACHE_KEY]}) for out in (ours, plain)
    ]
    assert_same(*later)
    monkeypatch.setattr("spec_plugins.runner.eager.ties_as_in_steps", lambda *_: nullcontext())
    with pytest.raises(AssertionError):
        assert_same(generate(model, assistant, **inputs), generate(model, False, **inputs))


def two_images(family):
    """A target, and a padded batch in which it reads an image for each row."""
    ids, image = batch(12, 9), 47
    ids["prompt"] = ids["prompt"].clamp(max=40)
    ids["prompt"][:, -6:-2] = image
    inputs = ids | {"suppress_tokens": [image], "max_new_tokens": 12}
    if family == "llava":
        return vision_language(image), inputs | {"pixel_values": torch.randn(2, 3, 8, 8)}
    text = tiny().config.to_dict() | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2, "patch_size": 2, "initializer_range": 0.3}
    del text["model_type"]
    special = {"image_token_id": image, "video_token_id": 46, "vision_start_token_id": 45, "vision_end_token_id": 44}
    model = Qwen2VLForConditionalGeneration(Qwen2VLConfig(text_config=text, vision_config=vision, **special)).eval()
    media = {"pixel_values": torch.randn(32, 24), "image_grid_thw": torch.tensor([[1, 4, 4], [1, 2, 8]])}
    return model, inputs | media | {"mm_token_type_ids": (ids["prompt"] == image).int(), "suppress_tokens": [46, 47]}


@pytest.mark.parametrize("family", ["llava", "qwen2_vl"])
def test_a_vision_language_twin_sees_the_images_and_so_is_always_right(family, tmp_path):
    model, inputs = two_images(family)
    enable(model).save_pretrained(tmp_path)
    eos = {"eos_token_id": int(generate(model, False, **inputs).sequences[0, -7])}  # one row ends early
    for settings in (eos, {"do_sample": True, "num_return_sequences": 2}):
        ours = generate(model, fixed("model", model=tmp_path), **inputs, **settings)
        assert ours.speculation.accepted == ours.speculation.drafted > 8
    assert_same(generate(model, fixed("model", model=tmp_path), **inputs), generate(model, False, **inputs))
    unmasked = inputs | {"attention_mask": None, "pad_token_id": None}  # and so the token 0 is text
    assert generate(model, fixed("model", model=tmp_path), **unmasked).speculation.acceptance_rate == 1


@pytest.mark.skipif(not COMPRESSED, reason="needs a later transformers")
def test_several_residual_streams_are_refused_to_whoever_reads_hidden_states():
    model = enable(served("deepseek_v4"))
    for assistant, settings in (("ngram", {"output_hidden_states": True}), (Scripted(list, target_layers=[1]), {})):
        with pytest.raises(UnsupportedError, match="several residual streams"):
            generate(model, assistant, **settings)


def test_a_draft_that_cannot_read_the_images_says_so_and_drafts_from_the_text():
    (model, inputs), draft = two_images("llava"), vision_language(47)
    draft.config.vision_feature_select_strategy = "full"  # one more token for each image
    with pytest.warns(UserWarning, match="sees only the text"):
        ours = generate(enable(model), fixed("model", model=draft), **inputs)
    assert_same(ours, generate(model, False, **inputs))
    assert ours.speculation.accepted < ours.speculation.drafted


@pytest.mark.parametrize("rows", [1, 2])
def test_whispers_word_timestamps_and_attentions(rows):
    model = enable(seq2seq("whisper"))
    vars(model.generation_config).update(alignment_heads=[[0, 1], [1, 0]], no_timestamps_token_id=VOCAB - 1)
    model.config.median_filter_width = 3
    inputs = {"input_features": torch.randn(rows, 4, 16), "attention_mask": torch.ones(rows, 16).long()}
    inputs |= {"return_token_timestamps": True, "return_dict_in_generate": True, "max_new_tokens": 12}
    with record() as runs:
        ours, plain = (model.generate(**inputs, assistant=each) for each in (fixed("self"), False))
    assert runs[0].accepted and ours.keys() == plain.keys() and plain["token_timestamps"].any()
    for name in ours.keys() - {CACHE_KEY}:
        torch.testing.assert_close(ours[name], plain[name], atol=2e-3, rtol=0)
