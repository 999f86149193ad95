"""Random Llamas, and random EAGLE-3 heads for them."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig

_HEAD_VOCAB = 32000  # as in the published heads


class Sizes(NamedTuple):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int


def llama(sizes: Sizes, device: torch.device, dtype: torch.dtype, **settings: Any) -> Any:
    """Return a random Llama with no EOS. Its weights come from the device's generator."""
    special = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    with device:
        return AutoModelForCausalLM.from_config(LlamaConfig(**sizes._asdict() | special | settings), dtype=dtype).eval()


def save_head(target: Sizes, dtype: torch.dtype, folder: Path) -> str:
    """Save a head of one layer as wide as the target's, in the original layout, and return its folder."""
    vocab, width, inner, depth, heads, key_heads = target
    draft_vocab = min(vocab, _HEAD_VOCAB)
    kv_width = width // heads * key_heads
    layer = {
        "self_attn.q_proj": (width, 2 * width),
        "self_attn.o_proj": (width, width),
        "mlp.down_proj": (width, inner),
    }
    layer |= dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (kv_width, 2 * width))
    layer |= dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (inner, width))
    matrices = {"fc": (width, 3 * width), "embed_tokens": (vocab, width), "lm_head": (draft_vocab, width)}
    matrices |= {f"midlayer.{name}": shape for name, shape in layer.items()}
    norms = ["norm", *(f"midlayer.{name}" for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"))]
    with torch.device("cpu"):
        tensors = {f"{name}.weight": (torch.rand(shape, dtype=dtype) - 0.5) / 4 for name, shape in matrices.items()}
        tensors |= {f"{name}.weight": torch.ones(width, dtype=dtype) for name in norms}
        tensors["d2t"] = torch.zeros(draft_vocab, dtype=torch.long)
    config = target._asdict() | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
    config |= {"draft_vocab_size": draft_vocab, "target_layer_ids": [0, (depth - 1) // 2, depth - 1]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    save_file(tensors, folder / "model.safetensors")
    return str(folder)
