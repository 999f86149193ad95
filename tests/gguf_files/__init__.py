"""Tiny GGUF files that llama.cpp's tools have made, and the models that they were made from. `make.py` writes them."""

import copy
import zlib
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from helpers import tiny
from native_families import TEXT, YARN

from spec_plugins.kernels.formats.blocks import BLOCK_FORMATS

FOLDER = Path(__file__).parent
CHAT = FOLDER / "chat-Q4_K_M-00001-of-00002.gguf"  # a split Llama with a tokenizer
CHAT_SETTINGS = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 1, "num_key_value_heads": 1}
CHAT_SETTINGS |= {"vocab_size": 419, "tie_word_embeddings": True}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
_LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
_LONG = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_LONG |= {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [2.0, 3.0, 4.0, 8.0]}
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_MINISTRAL_ROPE = TEXT["Ministral 3"][1]["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 1.0}
_GEMMA = {"query_pre_attn_scalar": 32, "layer_types": None}
_GEMMA4 = {"num_key_value_heads": 2, "use_bidirectional_attention": None, "tie_word_embeddings": True}

# By the file's name: a family of `TEXT`, and the settings that differ. A file cannot state all of those in `TEXT`.
FAMILIES = {
    "llama": ("Llama", {}),
    "llama3": ("Llama", {"rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 8192}}),
    "llama-fused": ("Llama", {"tie_word_embeddings": True}),
    "mistral": ("Mistral", {"sliding_window": None}),
    "mixtral": ("Mixtral", {"num_local_experts": 4}),
    "ministral3": ("Ministral 3", {"rope_parameters": _MINISTRAL_ROPE}),
    "smollm3": ("SmolLM3", {}),
    "phi3": ("Phi-3", {"rope_parameters": _LONG, "original_max_position_embeddings": 64}),
    "granite": ("Granite", {}),
    "granitemoe": ("Granite MoE", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("Qwen2", {"rope_parameters": YARN}),
    "qwen2moe": ("Qwen2-MoE", {"num_experts": 4}),
    "qwen3": ("Qwen3", {}),
    "qwen3moe": ("Qwen3-MoE", {"num_experts": 4, "mlp_only_layers": []}),
    "qwen35": ("Qwen3.5", {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}),
    "qwen35moe": ("Qwen3.5 with experts", {"num_experts": 4, "linear_value_head_dim": 16}),
    "gemma2": ("Gemma 2", _GEMMA),
    "gemma3": ("Gemma 3", _GEMMA | {"num_hidden_layers": 6, "rope_parameters": _GEMMA3_ROPE}),
    "gemma4-e2b": ("Gemma 4 E2B and E4B", {}),
    "gemma4-12b": ("Gemma 4 12B", _GEMMA4),
    "gemma4-moe": ("Gemma 4 with experts", _GEMMA4 | {"num_experts": 4, "top_k_experts": 2}),
    "gpt-oss": ("gpt-oss", {"num_local_experts": 4, "rope_parameters": YARN | {"truncate": False}}),
    "gpt2": ("GPT-2", {"scale_attn_by_inverse_layer_idx": False, "n_ctx": 64, "max_position_embeddings": 64}),
    "gptneox": ("GPT-NeoX", {"num_key_value_heads": 2}),
}


def original(name):
    """Return the float32 model that a file was made from."""
    family, settings = ("Qwen2", CHAT_SETTINGS) if name == "chat" else FAMILIES[name]
    model_type, common = TEXT[family]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    model = tiny(0, "llama" if name == "chat" else model_type, **copy.deepcopy(common | _SMALL | settings))
    for key, tensor in dict(model.named_parameters()).items():
        tensor.data = weight(key, tensor.shape)
    for key, buffer in model.named_buffers():
        if key.endswith("layer_scalar"):
            buffer.fill_(0.75)
    return model


def weight(key, shape):
    """A matrix has three values, which Q8_0 holds exactly whichever of them share a block."""
    random = np.random.RandomState(zlib.crc32(key.encode()))
    if len(shape) > 1:
        return torch.tensor(random.randint(-1, 2, shape) * 127 / 1024, dtype=torch.float32)
    mean = 0 if key.endswith("bias") else -3 if key.endswith("A_log") else 0.75
    return torch.tensor(mean + random.randint(-8, 9, shape) / 32, dtype=torch.float32)


def random_blocks(ggml_type, N, K, codes=None):
    """Return the bytes of a weight [N, K] with moderate scales, and its values. `codes` is every byte of those."""
    fmt = BLOCK_FORMATS[ggml_type]
    random = np.random.default_rng(0)
    blocks = random.integers(0, 256, (N, K // fmt.columns, fmt.block_bytes), dtype=np.uint8)
    for field in fmt.fields.keys() & {"qs", "qh"} if codes is not None else ():
        blocks[..., fmt.offset(field) :][..., : fmt.fields[field]] = codes
    for field in sorted(fmt.fields.keys() & {"d", "dmin", "m"}):
        halves = (0.01 * random.standard_normal((*blocks.shape[:2], 1))).astype(np.float16)
        blocks[..., fmt.offset(field) :][..., :2] = halves.view(np.uint8)
    if "e" in fmt.fields:
        blocks[..., 0] = random.integers(120, 126, blocks.shape[:2])
    rows = blocks.reshape(N, -1)
    return rows, torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[ggml_type]))


def write(path, metadata, tensors=None):
    """`tensors` has each one's type and data, as the gguf package takes them."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture":
            is_id = type(value) is int
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_id else gguf.GGUFValueType.get_type(value))
    for name, (ggml_type, data) in (tensors or {}).items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[ggml_type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(*paths):
    """Return what `write` takes, for a file or for the parts of one."""
    readers = list(map(gguf.GGUFReader, paths))
    fields = readers[0].fields.items()
    metadata = {key: field.contents() for key, field in fields if not key.startswith(("GGUF.", "split."))}
    tensors = [tensor for reader in readers for tensor in reader.tensors]
    return metadata, {tensor.name: (tensor.tensor_type.name, np.array(tensor.data)) for tensor in tensors}
