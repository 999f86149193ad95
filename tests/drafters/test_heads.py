"""Trained heads, as a user meets them. integration/test_head_oracles.py holds their logits against their makers'."""

import copy
import json
import shutil
from pathlib import Path

import heads
import pytest
import torch
from heads import HOT, KINDS, recorded_draws, save
from helpers import PROMPT, assert_same, batch, fixed, generate, tiny, tokens
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from spec_drafters.heads.checkpoint import Checkpoint
from spec_drafters.heads.eagle3_state import Eagle3State
from transformers import AutoModelForCausalLM

from spec_plugins import ConfigError, UnsupportedError, enable, quantize, stateless
from spec_plugins.hf.compat import CACHE_KEY
from spec_plugins.kernels import native

pytestmark = pytest.mark.slow


@pytest.fixture
def model():
    return enable(heads.target())


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def head(kind, tmp_path):
    return save(tmp_path / "head", *KINDS[kind]())


def draft_logits(model, assistant, **settings):
    with recorded_draws() as draws:
        generate(model, assistant, **{"max_new_tokens": 8} | settings)
    return torch.stack([draw.logits.float() for draw in draws]).nan_to_num(neginf=0)


def test_a_folder_is_known_by_its_config_and_loaded_once(model, kind, head):
    plain = generate(model, False, output_scores=True)
    for assistant in (head, {"drafter": "auto", "model": head}, fixed(kind, model=head)):
        ours = generate(model, assistant, output_scores=True)
        assert_same(ours, plain)
        assert kind in ours.speculation.by_drafter
        shutil.rmtree(head, ignore_errors=True)
    assert ours.speculation.drafted > 40


@pytest.mark.parametrize(
    "keys",
    [{"verifier": "coupled"}, {"verifier": "coupled", "engine": {"fused": False, "trees": False}}],
    ids=["trees", "eager chains"],
)
def test_a_coupled_sample_is_plain_decodings(model, head, keys, large):
    for inputs in (batch(9), batch(9, 1, 6) | {"eos_token_id": [5, 6]}):
        for draft_tokens in (4, "auto"):
            torch.manual_seed(0)
            plain = generate(model, False, **inputs, **HOT)
            torch.manual_seed(0)
            ours = generate(model, fixed("model", draft_tokens, model=head, **keys), **inputs, **HOT)
            assert ours.sequences.tolist() == plain.sequences.tolist()
            assert ours.speculation.accepted or draft_tokens == "auto"


@pytest.mark.skipif(native.cpu() is None, reason="the native runner does not run on this machine")
def test_its_native_layers_draft_as_its_own_do(model, head):
    inputs = batch(300, 1, 6)
    natively, eagerly = (fixed("model", model=head, engine={"fused": fused}) for fused in (True, False))
    has_convolutions = "conv_kernel_size" in Path(head, "config.json").read_text()
    assert generate(model, natively).speculation.paths["draft"] == ("eager" if has_convolutions else "fused")
    torch.testing.assert_close(
        draft_logits(model, natively, **inputs), draft_logits(model, eagerly, **inputs), atol=2e-3, rtol=0
    )


def test_a_round_on_the_device(model, head):
    ours = generate(model, fixed("model", model=head, engine={"static": True}), **batch(9, 4))
    assert ours.sequences.tolist() == generate(model, False, **batch(9, 4)).sequences.tolist()
    assert ours.speculation.paths["verify"] == "device"


def test_a_row_drafts_as_it_would_alone(model, head):
    inputs = batch(9, 1, 6) | {"max_new_tokens": 8}
    with recorded_draws() as together:
        generate(model, fixed("model", model=head), **inputs)
    for row, length in enumerate((9, 1, 6)):
        alone = draft_logits(model, fixed("model", model=head), prompt=inputs["prompt"][row : row + 1, -length:])
        own = torch.stack([draw.logits for draw in together if draw.row == row]).nan_to_num(neginf=0)
        torch.testing.assert_close(own, alone, atol=1e-3, rtol=0)


@pytest.mark.parametrize("engine", [{}, {"static": True}], ids=["host", "device"])
def test_a_prompt_may_be_all_padding(model, head, engine):
    ours = generate(model, fixed("model", model=head, engine=engine), **batch(0, 6))
    assert ours.sequences[1].tolist() == generate(model, False, **batch(0, 6)).sequences[1].tolist()
    assert ours.speculation.drafted


def test_it_goes_on_from_a_passed_cache(model, head):
    first = generate(model, fixed("model", model=head), max_new_tokens=6)
    prompt = torch.cat([first.sequences, PROMPT[:, :3]], dim=1)
    ours = generate(model, fixed("model", model=head), prompt=prompt, **{CACHE_KEY: first[CACHE_KEY]})
    assert ours.sequences[0].tolist() == tokens(model, prompt=prompt)
    assert ours.speculation.drafted


@pytest.mark.parametrize("form", ["8 bits", "bfloat16", "float16", "peft", "offloaded"])
def test_other_forms_of_the_target_give_it_the_same_features(model, head, form, tmp_path):
    other, assistant = copy.deepcopy(model), fixed("model", 2, model=head)
    if form == "8 bits":
        quantize(other)
    elif "float16" in form:
        other.to(getattr(torch, form))
    elif form == "peft":
        other = get_peft_model(heads.target(), LoraConfig(target_modules=["q_proj", "embed_tokens", "lm_head"]))
    else:
        model.save_pretrained(tmp_path / "target")
        placed = {"model.embed_tokens": "disk", "lm_head": "disk", "model.layers": "cpu", "model.norm": "cpu"}
        placed["model.rotary_emb"] = "cpu"
        other = AutoModelForCausalLM.from_pretrained(tmp_path / "target", device_map=placed, offload_folder=tmp_path)
    ours, reference = (draft_logits(each, assistant)[0] for each in (enable(other), model))
    assert (ours - reference).norm() < 0.2 * reference.norm()
    assert tokens(other, assistant) == tokens(other, {"draft_tokens": 0})


@pytest.mark.parametrize(("bits", "error"), [(8, 0.05), (4, 0.6)])
def test_it_can_be_quantized(model, head, bits, error):
    before = copy.deepcopy(model.state_dict())
    ours, reference = (draft_logits(model, fixed("model", model=head, bits=each))[0] for each in (bits, "none"))
    assert 0 < (ours - reference).norm() < error * reference.norm()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_it_follows_the_targets_embeddings(model, head):
    before = draft_logits(model, fixed("model", model=head))[0]
    model.model.embed_tokens.weight = torch.nn.Parameter(model.model.embed_tokens.weight.roll(1, dims=0))
    after = draft_logits(model, fixed("model", model=head))
    assert not torch.equal(before, after[0])
    assert torch.equal(after, draft_logits(enable(copy.deepcopy(model)), fixed("model", model=head)))


def eagle3_logits(model, folder, tensors, settings=(), **options):
    return draft_logits(
        model, fixed("eagle3", model=save(folder, heads.eagle3()[0] | dict(settings), tensors), **options)
    )


def test_gpt_oss_heads_with_no_fc_or_with_ids_of_hidden_states(model, tmp_path):
    tensors = heads.eagle3()[1]
    no_fc = {name: tensor for name, tensor in tensors.items() if name != "fc.weight"}
    last = eagle3_logits(model, tmp_path / "a", no_fc, {"eagle_config": {"use_aux_hidden_state": False}})
    twin = eagle3_logits(model, tmp_path / "b", no_fc | {"fc.weight": torch.eye(64)}, target_layers=[6])
    torch.testing.assert_close(last, twin)
    by_state = eagle3_logits(model, tmp_path / "c", tensors, {"eagle_aux_hidden_state_layer_ids": [2, 4, 6]})
    assert torch.equal(by_state, eagle3_logits(model, tmp_path / "d", tensors, target_layers=[2, 4, 6]))


def test_norm_output_only_decides_what_is_fed_back(model, tmp_path):
    absent, off, on = (
        eagle3_logits(model, tmp_path / str(value), heads.eagle3()[1], {"norm_output": value})
        for value in (None, False, True)
    )
    assert torch.equal(absent, off) and torch.equal(absent[0], on[0]) and not torch.equal(absent[1:8], on[1:8])


def test_a_dflash_head_that_repeats_gemmas_cap_reads_scaled_embeddings(tmp_path):
    model, (config, tensors), folders = enable(heads.gemma4()[0]), heads.dflash(), map(str, range(9))

    def logits(**settings):
        return draft_logits(model, fixed("dflash", model=save(tmp_path / next(folders), config | settings, tensors)))[0]

    capped = {"final_logit_softcapping": 30.0}
    assert torch.equal(logits(**capped), logits(**capped, input_embedding_scale=8))
    assert not torch.equal(logits(**capped), logits(**capped, input_embedding_scale=1))
    assert torch.equal(logits(), logits(input_embedding_scale=1))


def test_the_taps_can_be_overridden(model, tmp_path):
    config, tensors = heads.eagle3()
    folder = save(tmp_path, config | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 4]}}, tensors)
    default, same, other = (
        draft_logits(model, fixed("eagle3", model=folder, target_layers=each))[0] for each in ([], [1, 3, 5], [0, 2, 4])
    )
    assert torch.equal(default, same)
    assert not torch.equal(default, other)


@pytest.mark.parametrize("files", ["pickled", "sharded", "with a BOM"])
def test_other_ways_to_save_it(model, tmp_path, files):
    config, tensors = heads.eagle3()
    folder = save(tmp_path / "head", config, tensors)
    expected = draft_logits(copy.deepcopy(model), fixed("model", model=folder))
    if files == "with a BOM":
        (tmp_path / "head/config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    else:
        (tmp_path / "head/model.safetensors").unlink()
    if files == "pickled":
        torch.save(tensors, tmp_path / "head/pytorch_model.bin")
    elif files == "sharded":
        places = {name: f"{index % 2}.safetensors" for index, name in enumerate(tensors)}
        (tmp_path / "head/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        for shard in set(places.values()):
            save_file({name: tensors[name] for name in places if places[name] == shard}, tmp_path / "head" / shard)
    torch.testing.assert_close(draft_logits(model, fixed("model", model=folder)), expected)  # alignment moves bits


@pytest.mark.parametrize("engine", [{}, {"static": True}], ids=["host", "device"])
def test_a_branch_has_the_probability_that_it_would_have_after_the_trunk(model, tmp_path, monkeypatch, engine):
    def noting(state, requests):
        drafts.extend(found := propose(state, requests))
        return found

    config, tensors = heads.eagle3()
    tensors["lm_head.weight"] *= 3  # so that some branches are likely enough to grow
    assistant = fixed("eagle3", 12, model=save(tmp_path, config, tensors), engine=engine)
    drafts, propose, paths = [], Eagle3State.propose_batch, []
    monkeypatch.setattr(Eagle3State, "propose_batch", noting)
    generate(model, assistant, max_new_tokens=6)
    for token, parent in zip(drafts[0].tokens, drafts[0].parents, strict=True):
        paths.append((*(paths[parent] if parent >= 0 else ()), token))
    branches = {path: value for path, value in zip(paths, drafts[0].confidence, strict=True) if value > 0}
    assert any(path[:-1] in branches for path in branches)
    for (*before, token), confidence in branches.items():

        def force(ids, scores, before=before):
            """Make the draws follow the path. The first new token is the target's own."""
            depth = ids.shape[1] - len(PROMPT[0]) - 1
            return scores.index_fill(1, torch.tensor(before[depth]), 1e4) if 0 <= depth < len(before) else scores

        with recorded_draws() as draws:
            generate(model, assistant, max_new_tokens=6, logits_processor=[stateless(force)])
        forced = draws[len(before)]
        assert forced.drafted == before
        assert float(forced.logits.softmax(-1)[token]) == pytest.approx(confidence, abs=1e-4)


@pytest.mark.parametrize(("logit", "length"), [(-30.0, 1), (-0.4, 3), (30.0, 5)])
def test_dsparks_confidence_ends_a_draft(model, tmp_path, logit, length):
    config, tensors = heads.dspark()
    tensors["confidence_head.proj.weight"].zero_()
    tensors["confidence_head.proj.bias"].fill_(logit)
    assistant = fixed("model", 8, model=save(tmp_path, config, tensors))
    assert len(generate(model, assistant, do_sample=True).speculation.by_position) == length


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_size": 128}, "width 64, and this one has 128"),
        ({"vocab_size": 60}, "48 tokens, and this one's has 60"),
        ({"num_hidden_layers": 2}, "this one has 2"),
    ],
)
def test_a_head_for_another_target_is_refused(head, settings, message):
    with pytest.raises(ConfigError, match=f"another target: .*{message}"):
        generate(enable(heads.target(**settings)), head)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda config, tensors: tensors.pop("fc.weight"), "lacks fc.weight"),
        (lambda config, tensors: tensors.update(extra=torch.ones(1)), "does not call for: extra"),
        (lambda config, tensors: tensors.update({"norm.weight": torch.ones(3)}), r"norm.weight as \[3\].* \[64\]"),
        (lambda config, tensors: config.pop("hidden_size"), "lacks the setting 'hidden_size'"),
        (lambda config, tensors: config.update(num_attention_heads="4"), "Cannot load"),
        (lambda config, tensors: config.update(rope_scaling={"rope_type": "unheard"}), "unheard"),
    ],
)
def test_a_damaged_head_is_refused(model, kind, tmp_path, damage, message):
    damage(*(saved := KINDS[kind]()))
    with pytest.raises(ConfigError, match=message):
        generate(model, save(tmp_path, *saved))


@pytest.mark.parametrize("name", ["d2t", "lm_head.weight"])
def test_eagle3_needs_its_own_vocabulary(model, tmp_path, name):
    config, tensors = heads.eagle3()
    del tensors[name]
    with pytest.raises(ConfigError, match=f"lacks {name}"):
        generate(model, save(tmp_path, config, tensors))


def test_what_is_no_such_head_is_refused_by_name(model, tmp_path):
    config, tensors = heads.eagle3()
    tiny().save_pretrained(tmp_path / "draft")
    with pytest.raises(ConfigError, match="it is no head"):
        generate(model, fixed("eagle3", model=tmp_path / "draft"))
    with pytest.raises(ConfigError, match="for the drafter 'eagle3'"):
        generate(model, fixed("dflash", model=save(tmp_path / "head", config, tensors)))
    with pytest.raises(UnsupportedError, match="'peagle'"):
        generate(model, save(tmp_path / "other", config | {"speculators_model_type": "peagle"}, tensors))
    with pytest.raises(ConfigError, match="no such folder"):
        generate(model, fixed("eagle3", model="./missing"))
    del config["draft_vocab_size"]  # as in EAGLE 1 and 2, whose config is a language model's
    with pytest.raises(ConfigError, match="no whole LlamaForCausalLM: it lacks"):
        generate(model, save(tmp_path / "old", config, {"fc.weight": tensors["fc.weight"]}))


def test_a_pickle_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"fc.weight": Payload()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ConfigError):
        Checkpoint(tmp_path).tensors()
    assert not (tmp_path / "ran").exists()
