"""Load a GGUF file as a transformers model."""

import re
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gguf import TokenType
from torch import nn
from transformers import AutoModelForCausalLM, GenerationConfig

from spec_plugins.gguf.architectures import ARCHITECTURES
from spec_plugins.gguf.architectures.base import Architecture
from spec_plugins.gguf.file import FLOAT_TYPES, GgufFile
from spec_plugins.gguf.tokenizer import token_id
from spec_plugins.gguf.weights import WeightLoader
from spec_plugins.hf import compat
from spec_plugins.kernels import native
from spec_plugins.quantization.weights import quantized_bits

# A file names one end token, and a chat model often has more. These control tokens end its turn too.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
}
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def build_model(file: GgufFile, dtype: torch.dtype | None, device: torch.device, **options: Any) -> Any:
    """`options` are those of `from_config`. Off the CPU kernels, the weights are unpacked."""
    architecture = _architecture(file)
    dtype = dtype or _own_dtype(file)
    config = architecture.config
    config.name_or_path = str(file.path)
    generation = _generation_settings(file)
    config.update({key: value for key, value in generation.items() if key in ("bos_token_id", "eos_token_id")})
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, **options)
    config.architectures = [type(model).__name__]
    packs = device.type == "cpu" and native.cpu() is not None
    WeightLoader(architecture, dtype, packs).fill(model)
    compat.compute_buffers(model)
    mtp_layers = tuple(f"blk.{architecture.num_layers + index}." for index in range(architecture.num_mtp_layers))
    if unused := sorted(name for name in file.unread if not name.startswith(mtp_layers)):
        raise file.error(f"{type(model).__name__} has no use for its tensor {unused[0][:80]!r}")
    _note_unpacked(file, dtype, packs)
    model.generation_config = GenerationConfig(**generation)
    vars(model)["gguf_file"] = file.path
    if mtp_layers:
        vars(model)["fill_mtp_layers"] = partial(_fill_mtp_layers, file.path, dtype, packs)
    if bits := quantized_bits(model):
        vars(model)["quantized_bits"] = bits
    return model.to(device).eval()


def _architecture(file: GgufFile) -> Architecture:
    if file.architecture not in ARCHITECTURES:
        raise file.error(f"its architecture is {file.architecture[:80]!r}, and these load: {', '.join(ARCHITECTURES)}")
    if not file.setting("attention.causal", True):
        raise file.error("it embeds text, and generates none")
    return ARCHITECTURES[file.architecture](file)


def _fill_mtp_layers(path: Path, dtype: torch.dtype, packs: bool, layers: nn.ModuleList) -> None:
    """Give transformers' MTP layers their weights. The file numbers them after the model's own."""
    architecture = _architecture(GgufFile(path))

    def rename(path: str) -> str:
        numbered = re.sub(r"^\d+", lambda index: f"layers.{architecture.num_layers + int(index[0])}", path)
        return numbered.replace(".mtp_block", "")

    WeightLoader(architecture, dtype, packs).fill(layers, rename)


def _own_dtype(file: GgufFile) -> torch.dtype:
    """A quantized model gets bfloat16, in which no activation overflows."""
    types = {entry.type for entry in file.entries.values()} - {"F32"} or {"F32"}
    return FLOAT_TYPES.get(types.pop(), torch.bfloat16) if len(types) == 1 else torch.bfloat16


def _generation_settings(file: GgufFile) -> dict[str, Any]:
    tokens = file.value("tokenizer.ggml.tokens", ())
    token_types = file.value("tokenizer.ggml.token_type", ())
    tags = {
        token: index
        for index, (token, token_type) in enumerate(zip(tokens, token_types, strict=False))
        if token in _ENDS and token_type in (TokenType.CONTROL, TokenType.USER_DEFINED)
    }
    if "<|return|>" in tags:  # in gpt-oss, that one ends only a message
        tags.pop("<|end|>", None)
    named = [index for role in ("eos", "eot", "eom") if (index := token_id(file, role)) is not None]
    ends = list(dict.fromkeys([*named, *tags.values()]))
    settings = {
        "bos_token_id": token_id(file, "bos"),
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
        "pad_token_id": token_id(file, "padding"),
        "suppress_tokens": file.value("tokenizer.ggml.suppress_tokens", None),
        "repetition_penalty": file.value("general.sampling.penalty_repeat", None),
    }
    if file.value("general.sampling.temp", 0) > 0:
        settings |= {key: file.value(f"general.sampling.{name}", None) for key, name in _SAMPLING.items()}
        settings["do_sample"] = True
    return settings


def _note_unpacked(file: GgufFile, dtype: torch.dtype, packs: bool) -> None:
    if file.unpacked:
        megabytes = file.unpacked.total() * dtype.itemsize / 1e6
        cause = "no kernel takes them" if packs else "only this package's CPU kernels take them packed"
        weights = f"The {' and '.join(sorted(file.unpacked))} weights of {file.path.name!r}"
        warnings.warn(f"{weights} take {megabytes:,.0f} MB as floats: {cause}.", stacklevel=5)
