"""Save random bfloat16 weights in a published model's shape, and the same as GGUF files, for `race.py`.

`random_models.py LLAMA_SOURCE LLAMA NAME`, where LLAMA_SOURCE is llama.cpp's source folder. Both sides get SmolLM2's
tokenizer, since only token ids cross.
"""

import json
import runpy
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from spec_plugins.cli.arguments import DEFAULT_DRAFT

SHAPES = {
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
    },
    "gemma-4-e2b": {
        "model_type": "gemma4_text",
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
}


def save(name: str, folder: Path) -> None:
    config = AutoConfig.for_model(**SHAPES[name], tie_word_embeddings=True, eos_token_id=2)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="2GB")
    save_tokenizer(folder, config.vocab_size)


def save_tokenizer(folder: Path, vocab_size: int) -> None:
    """llama.cpp's converter cuts Gemma's embeddings to the tokenizer's size, so fill that with unused tokens."""
    AutoTokenizer.from_pretrained(DEFAULT_DRAFT).save_pretrained(folder)
    path = folder / "tokenizer.json"
    saved = json.loads(path.read_text(encoding="utf-8"))
    vocab = saved["model"]["vocab"]
    vocab |= {f"<unused{index}>": index for index in range(len(vocab), vocab_size)}
    path.write_text(json.dumps(saved), encoding="utf-8")


def convert(source: Path, folder: Path, fmt: str) -> None:
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    from conversion import gemma, qwen

    for kind in (gemma.Gemma4Model, qwen.Qwen3_5TextModel):
        kind.set_vocab = kind._set_vocab_gpt2  # noqa: SLF001
    sys.argv = ["convert", str(folder), "--outtype", fmt, "--outfile", f"{folder}-{fmt}.gguf"]
    sys.argv += ["--no-mtp"] * folder.name.startswith("qwen")
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    source, llama, name = sys.argv[1:]
    if not Path(llama, name).exists():
        save(name, Path(llama, name))
    for fmt in ("f16", "bf16"):
        convert(Path(source), Path(llama, name), fmt)
