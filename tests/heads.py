"""Tiny random heads, written tensor by tensor as their makers save them, and a record of what a head drafts from."""

import json
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from helpers import VOCAB, generate, tiny
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from spec_plugins.config import AssistantConfig, EngineConfig
from spec_plugins.spec_decode.batch_sampler import DeviceSampler
from spec_plugins.spec_decode.sampler import DraftSampler

WIDTH, DEPTH, DRAFT_VOCAB = 64, 6, 32
LAYER = {"vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": 96, "rms_norm_eps": 1e-5}
LAYER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


def target(**settings):
    return tiny(**{"num_hidden_layers": DEPTH, "initializer_range": 0.15} | settings)


def _layer(prefix, input_width, norms):
    shapes = {"self_attn.q_proj": (64, input_width), "self_attn.o_proj": (WIDTH, 64), "mlp.down_proj": (WIDTH, 96)}
    shapes |= dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (32, input_width))
    shapes |= dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (96, WIDTH))
    shapes |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (WIDTH,)) | norms
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _random(shapes):
    generator = torch.Generator().manual_seed(1)
    return {
        f"{name}.weight": 0.15 * torch.randn(shape, generator=generator) + (len(shape) == 1)
        for name, shape in shapes.items()
    }


def eagle3():
    """The config and tensors of the original layout, which has no embeddings."""
    shapes = {"fc": (WIDTH, 3 * WIDTH), "norm": (WIDTH,), "lm_head": (DRAFT_VOCAB, WIDTH)}
    tensors = _random(shapes | _layer("midlayer", 2 * WIDTH, {"hidden_norm": (WIDTH,)}))
    tensors["t2d"] = torch.arange(VOCAB) % 3 > 0
    tensors["d2t"] = tensors["t2d"].nonzero()[:, 0] - torch.arange(DRAFT_VOCAB)
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
    return config | LAYER | {"draft_vocab_size": DRAFT_VOCAB, "rope_theta": 500.0}, tensors


def dflash():
    shapes = {"fc": (WIDTH, 2 * WIDTH), "norm": (WIDTH,), "hidden_norm": (WIDTH,)}
    for index in range(2):
        shapes |= _layer(f"layers.{index}", WIDTH, dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (16,)))
    config = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "num_hidden_layers": 2, "block_size": 5}
    return config | LAYER | {"num_target_layers": DEPTH, "dflash_config": {"mask_token_id": 3}}, _random(shapes)


def dspark():
    """DeepSpec's layout."""
    config, tensors = dflash()
    shapes = dict.fromkeys(["markov_head.markov_w1", "markov_head.markov_w2"], (VOCAB, 32))
    tensors |= _random(shapes | {"confidence_head.proj": (1, WIDTH + 32), "lm_head": (VOCAB, WIDTH)})
    tensors["confidence_head.proj.bias"] = torch.ones(1)
    config |= config.pop("dflash_config") | {"architectures": ["Qwen3DSparkModel"], "target_layer_ids": [0, 3]}
    return config | {"markov_rank": 32, "enable_confidence_head": True, "confidence_head_with_markov": True}, tensors


def gemma4(target=None, **own):
    """A Gemma 4 target, and an assistant model for it."""
    kinds, shared = ["sliding_attention", "full_attention"], LAYER | {"global_head_dim": 32, "sliding_window": 7}
    shared |= {"initializer_range": 0.1, "pad_token_id": 0} | {
        k: v for k, v in (target or {}).items() if "layers" not in k
    }
    inputs = {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8}
    model = tiny(0, "gemma4_text", num_hidden_layers=6, layer_types=3 * kinds, **shared | inputs | (target or {}))
    text = shared | dict.fromkeys(inputs, 0) | {"hidden_size": 32, "num_hidden_layers": 2, "layer_types": kinds}
    options = {"backbone_hidden_size": WIDTH, "centroid_intermediate_top_k": 3} | own
    config = AutoConfig.for_model(
        "gemma4_assistant", text_config=AutoConfig.for_model("gemma4_text", **text), **options
    )
    assistant = AutoModelForCausalLM.from_config(config).eval()
    if assistant.masked_embedding is not None:
        assistant.masked_embedding.token_ordering = torch.randperm(VOCAB)
    return model, assistant


KINDS = {"eagle3": eagle3, "dflash": dflash, "dspark": dspark}


def save(folder, config, tensors):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file(tensors, Path(folder, "model.safetensors"))
    return str(folder)


def read(folder):
    return json.loads(Path(folder, "config.json").read_text()), load_file(Path(folder, "model.safetensors"))


class Draw(NamedTuple):
    row: int
    context: list[int]  # the prompt and the output so far
    drafted: list[int]  # before this draw
    logits: torch.Tensor


@contextmanager
def recorded_draws():
    draws, draw, draw_all = [], DraftSampler.draw, DeviceSampler.draw

    def noting(sampler, logits):
        drafted, request = [node.token for node in sampler.path[1:]], sampler.request
        draws.append(Draw(request.slot, list(request.drafting.token_ids), drafted, logits.clone()))
        return draw(sampler, logits)

    def noting_all(sampler, logits, allowed=None):
        for group in sampler._groups:
            for index, (row, each) in enumerate(zip(group.rows, group.samplers, strict=True)):
                drafted, request = [int(tokens[index]) for tokens, _ in group.steps], each.request
                draws.append(Draw(request.slot, list(request.drafting.token_ids), drafted, logits[row].clone().cpu()))
        return draw_all(sampler, logits, allowed)

    with patch.object(DraftSampler, "draw", noting), patch.object(DeviceSampler, "draw", noting_all):
        yield draws


def taps(model, tokens, layers):
    """The target's hidden states, joined as [1, tokens, layers * width]."""
    states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.cat([states[layer] for layer in layers], dim=-1)


HOT = {"do_sample": True, "temperature": 4.0, "top_k": 0, "max_new_tokens": 16}  # a random head is then often right


@torch.no_grad()
def assert_logits_match(model, assistant, oracle):
    """`oracle(context, drafted)` gives a draw's logits from scratch. Some rounds accept nothing, and some several.

    A static engine lays the head's KV cache out as on a device.
    """
    gains, static = set(), replace(AssistantConfig.parse(assistant), engine=EngineConfig(static=True))
    for chosen, settings in [(assistant, {"max_new_tokens": 6}), (assistant, HOT), (static, HOT)]:
        torch.manual_seed(0)
        with recorded_draws() as draws:
            generate(model, chosen, **settings)
        gains |= {after - before for before, after in pairwise(sorted({len(draw.context) for draw in draws}))}
        assert any(draw.drafted for draw in draws)
        for draw in draws:
            torch.testing.assert_close(draw.logits, oracle(draw.context, draw.drafted), atol=2e-3, rtol=0)
    assert min(gains) == 1 and max(gains) > 2
