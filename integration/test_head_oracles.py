"""A head that its makers' package has saved drafts from the logits that their code gives, in every round and step.

.ci/run installs those packages without their dependencies. A test skips where one is missing.
"""

import importlib
import os
from unittest.mock import patch

import heads
import pytest
import torch
from heads import DEPTH, DRAFT_VOCAB, LAYER, assert_logits_match, taps
from helpers import VOCAB, fixed, save_with_tokenizer
from spec_drafters.heads.block_heads import ConfidenceHead
from transformers import AutoConfig

from spec_plugins import enable
from spec_plugins.cli import main

pytestmark = pytest.mark.filterwarnings("ignore")

T2D = torch.arange(VOCAB) % 3 > 0
D2T = T2D.nonzero()[:, 0] - torch.arange(DRAFT_VOCAB)
BLOCK, MASK_TOKEN = 4, 3
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def import_oracle(name):
    """CI installs the heads' makers, so there a failed import is a failed test."""
    return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)


@pytest.fixture(autouse=True)
def eager():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture
def model(tmp_path):
    heads.target().save_pretrained(tmp_path / "target")
    return enable(heads.target())


def layer_config(family, layers=1, **settings):
    settings = LAYER | {"num_hidden_layers": layers, "bos_token_id": None, "eos_token_id": None} | settings
    config = AutoConfig.for_model(
        family, **{"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}} | settings
    )
    config._attn_implementation = "eager"
    return config


def randomized(head):
    torch.manual_seed(1)
    for name, weight in head.named_parameters():
        weight.data = 0.15 * torch.randn_like(weight) + ("norm" in name or "base_kernel" in name)
    return head.eval()


def in_target_vocab(logits):
    return logits if len(logits) == VOCAB else torch.full((VOCAB,), -torch.inf).masked_scatter(T2D, logits)


def check(model, head, oracle):
    assert_logits_match(model, fixed("model", 3, model=head), lambda *tokens: in_target_vocab(oracle(*tokens)))


def from_speculators(kind, tmp_path, **settings):
    speculators = import_oracle("speculators")
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    verifier = speculators.VerifierConfig(name_or_path=str(tmp_path / "target"), architectures=["LlamaForCausalLM"])
    about = speculators.SpeculatorsConfig(
        algorithm=kind,
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=verifier,
    )
    config = speculators.SpeculatorModelConfig.from_dict({"speculators_model_type": kind, **settings})
    config.speculators_config = about
    head = randomized(speculators.SpeculatorModel.registered_model_class_from_config(config)(config))
    head.load_vocab_mappings(T2D, D2T)
    head.load_verifier_weights()
    head.save_pretrained(tmp_path / "head")
    return head


def speculators_eagle3_oracle(model, head, layers):
    """Its training pass gives step s at index t the token at t + s."""

    def oracle(context, drafted):
        ids, logits = torch.tensor([context[1:] + drafted]), []
        states = torch.nn.functional.pad(taps(model, context[:-1], layers), (0, 0, 0, len(drafted)))
        with head.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output)):
            head(states, ids, torch.zeros_like(ids), ttt_steps=1 + len(drafted))
        return logits[-1][0, len(context) - 2]

    return oracle


@pytest.mark.parametrize(
    ("layer", "settings"),
    [
        (("llama", 1), {}),
        (("llama", 1), {"norm_before_residual": True, "norm_before_fc": True, "draft_vocab_size": VOCAB}),
        (("qwen3", 2), {"fc_norm": True, "norm_output": True, "eagle_aux_hidden_state_layer_ids": [0, 2, 4, 6]}),
    ],
)
def test_eagle3_from_speculators(model, tmp_path, layer, settings):
    settings = {"draft_vocab_size": DRAFT_VOCAB, "transformer_layer_config": layer_config(*layer)} | settings
    head = from_speculators("eagle3", tmp_path, **settings)
    layers = settings.get("eagle_aux_hidden_state_layer_ids", [2, DEPTH // 2, DEPTH - 3])
    check(model, str(tmp_path / "head"), speculators_eagle3_oracle(model, head, layers))


@pytest.mark.parametrize("vocab_size", [DRAFT_VOCAB, VOCAB])
def test_speculators_loads_the_head_that_distill_trains(model, tmp_path, monkeypatch, vocab_size):
    speculators = import_oracle("speculators")
    monkeypatch.setattr("spec_plugins.training.eagle3.MAX_VOCAB", vocab_size)
    monkeypatch.setattr("spec_plugins.training.eagle3.Eagle3Student.max_epochs", 1)
    target, out = save_with_tokenizer(heads.target(), tmp_path / "target"), str(tmp_path / "out")
    (tmp_path / "prompts.txt").write_text("abc\nbca\ncab")
    files = ["--model", target, "--prompts", str(tmp_path / "prompts.txt"), "--out", out]
    assert main(["distill", "--head", "eagle3", *files, "--max-new-tokens", "12"]) == 0
    config = speculators.SpeculatorModelConfig.from_pretrained(out)
    config.transformer_layer_config._attn_implementation = "eager"
    head = speculators.SpeculatorModel.from_pretrained(out, config=config)
    assert all(torch.equal(head.state_dict()[name], saved) for name, saved in heads.read(out)[1].items())
    oracle = speculators_eagle3_oracle(model, head.eval(), head.config.eagle_aux_hidden_state_layer_ids)
    kept = head.t2d if vocab_size < VOCAB else torch.ones(VOCAB, dtype=torch.bool)

    def spread(*tokens):
        return torch.full((VOCAB,), -torch.inf).masked_scatter(kept, oracle(*tokens))

    assert_logits_match(model, fixed("model", 3, model=out), spread)


@pytest.mark.parametrize(
    ("name", "norms"), [("Qwen3Eagle3Model", {}), ("LlamaForCausalLMEagle3", {"fc_norm": True, "norm_output": True})]
)
def test_eagle3_in_layouts_that_have_no_package(model, tmp_path, name, norms):
    """DeepSpec's, and EAGLE 3.1 with a flat config. Their network is speculators', so this moves such a head."""
    layer, layers = layer_config("qwen3"), [1, 2, 3, 4, 5]
    settings = {"draft_vocab_size": VOCAB, "eagle_aux_hidden_state_layer_ids": layers, **norms}
    head = from_speculators("eagle3", tmp_path, transformer_layer_config=layer, **settings)
    config = layer.to_dict() | {"architectures": [name], "target_layer_ids": [0, 1, 2, 3, 4], **norms}
    folder = heads.save(tmp_path / "moved", config, heads.read(tmp_path / "head")[1])
    check(model, folder, speculators_eagle3_oracle(model, head, layers))


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        ({"original": True}, [2, 3, 3]),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 4]}, "rope_parameters": LLAMA3_ROPE}, [1, 3, 5]),
        ({"fc_norm": True}, [2, 3, 3]),
    ],
)
def test_eagle3_from_specforge(model, tmp_path, settings, layers):
    """The original layout is this one with a language model's name, and with no embeddings."""
    module = import_oracle("specforge.modeling.draft.llama3_eagle")
    head = randomized(module.LlamaForCausalLMEagle3(layer_config("llama", draft_vocab_size=DRAFT_VOCAB, **settings)))
    head.t2d, head.d2t = T2D, D2T
    head.save_pretrained(tmp_path / "head")
    if settings.get("original"):
        config, tensors = heads.read(tmp_path / "head")
        del tensors["embed_tokens.weight"]
        heads.save(tmp_path / "original", config | {"architectures": ["LlamaForCausalLM"]}, tensors)
        head.embed_tokens = model.get_input_embeddings()

    def oracle(context, drafted):
        count, cache, ids = len(context) - 1, [[], []], context[1:] + drafted
        hidden, mask = head.project_hidden_states(taps(model, context[:-1], layers)), torch.full((count, count), -1e9)
        for step in range(1 + len(drafted)):
            embeddings = head.embed_input_ids(torch.tensor([ids[step : step + count]]))
            hidden = head.backbone(embeddings, hidden, cache, mask.triu(1)[None, None], torch.arange(count)[None])
        return head.compute_logits(hidden)[0, -1]

    check(model, str(tmp_path / ("original" if settings.get("original") else "head")), oracle)


def block_output(model, head, context, layers):
    """For the packages whose `forward` takes a context and one block."""
    block = model.get_input_embeddings()(torch.tensor([[context[-1], *[MASK_TOKEN] * (BLOCK - 1)]]))
    scale = head.config.dflash_config.get("input_embedding_scale", 1)
    positions = torch.arange(len(context) - 1 + BLOCK)[None]
    return head(position_ids=positions, noise_embedding=scale * block, target_hidden=taps(model, context[:-1], layers))


SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6, "use_sliding_window": True}
SCALED = {"input_embedding_scale": 2.0, "output_multiplier": 0.7, "final_logit_softcapping": 3.0}
SECOND = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 30}


@pytest.mark.parametrize(
    ("settings", "own", "layers"),
    [
        ({}, {}, [2, 4]),
        (SLIDING, SCALED | {"target_layer_ids": [0, 2, 4]}, [1, 3, 5]),
        (SLIDING | {"is_causal": False}, SECOND, [2, 4]),
    ],
    ids=["plain", "sliding and scaled", "second"],
)
@pytest.mark.parametrize("loaded", [False, True])
def test_dflash_from_its_own_package(model, tmp_path, settings, own, layers, loaded):
    module, own = import_oracle("dflash.model"), own | {"block_size": BLOCK, "mask_token_id": MASK_TOKEN}
    config = layer_config("qwen3", 2, num_target_layers=DEPTH, dflash_config=own, **settings)
    head = randomized((module.DFlash2DraftModel if "selector_rank" in own else module.DFlashDraftModel)(config))
    head.save_pretrained(tmp_path / "head")

    def oracle(context, drafted):
        hidden = block_output(model, head, context, layers)[:, 1 + len(drafted)][None]
        logits = head.compute_logits(hidden, model.lm_head)
        if "selector_rank" not in own:
            return logits[0, 0]
        with patch.object(module, "_sampling_probs", wraps=module._sampling_probs) as scoring:
            _, candidates, _ = head.candidate_selector.select(hidden, logits, torch.tensor((context + drafted)[-1:]), 1)
        return torch.full((VOCAB,), -torch.inf).scatter(0, candidates[0, 0], scoring.call_args[0][0][0, 0])

    check(model, head if loaded else str(tmp_path / "head"), oracle)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("dflash", {}),
        ("dflash", {"sample_from_anchor": True, "sliding_window_non_causal": True, "draft_vocab_size": VOCAB}),
        ("dflash2", SECOND | {"draft_vocab_size": VOCAB, "selector_top_k": VOCAB}),
        *(("dspark", {"markov_rank": 8, "markov_head_type": each}) for each in ("vanilla", "gated", "rnn")),
    ],
)
def test_a_block_head_from_speculators(model, tmp_path, kind, settings):
    layer, layers = layer_config("qwen3", 2, **SLIDING | {"sliding_window": 64}), [1, 3, 6]
    shared = {"block_size": BLOCK, "mask_token_id": MASK_TOKEN, "draft_vocab_size": DRAFT_VOCAB}
    head = from_speculators(
        kind, tmp_path, transformer_layer_config=layer, aux_hidden_state_layer_ids=layers, **shared | settings
    )
    first = int(not head.config.sample_from_anchor)

    def oracle(context, drafted):
        ids = torch.tensor([context + drafted + [0] * 2 * BLOCK])
        states = torch.nn.functional.pad(taps(model, context, layers), (0, 0, 0, ids.shape[1] - len(context)))
        anchor = torch.arange(ids.shape[1])[None] == len(context) - 1
        hidden, logits, *_ = head._backbone_forward(states, ids, anchor, states[..., :64], 0 * ids, max_anchors=1)
        hidden, logits = (each[:, first : first + len(drafted) + 1] for each in (hidden, logits))
        previous = torch.tensor([context[-1:] + drafted])
        if kind == "dspark":
            logits = logits + head.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)
        elif kind == "dflash2":
            logits = head.candidate_selector.score_candidates(
                logits, hidden, previous, torch.arange(VOCAB).expand_as(logits)
            )
        return logits[0, -1]

    check(model, str(tmp_path / "head"), oracle)


def test_dspark_from_specforge_with_its_confidence(model, tmp_path, monkeypatch):
    module = import_oracle("specforge.modeling.draft.dspark")
    own = {"mask_token_id": MASK_TOKEN, "target_layer_ids": [0, 4], "markov_rank": 8, "markov_head_type": "gated"}
    own |= {"confidence_head_alpha": 1.0, "confidence_head_with_markov": True}
    config = layer_config("qwen3", 2, num_target_layers=DEPTH, block_size=BLOCK, dflash_config=own)
    head, expected = randomized(module.DSparkDraftModel(config)), []
    head.save_pretrained(tmp_path / "head")

    def oracle(context, drafted):
        hidden = block_output(model, head, context, [1, 5])[:, : 1 + len(drafted)]
        previous = torch.tensor([context[-1:] + drafted])
        expected.append(head.predict_confidence(hidden, prev_token_ids=previous).sigmoid()[0, -1].item())
        return head.apply_logits_head(model.lm_head(hidden), prev_token_ids=previous, hidden_states=hidden)[0, -1]

    found, forward = [], ConfidenceHead.forward
    monkeypatch.setattr(ConfidenceHead, "forward", lambda *inputs: found.append(forward(*inputs)) or found[-1])
    check(model, str(tmp_path / "head"), oracle)
    assert all((torch.cat(found) - each).abs().min() < 1e-5 for each in expected)
