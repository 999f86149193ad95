"""Write this folder's files: `PYTHONPATH=tests python tests/gguf_files/make.py LLAMA_SOURCE LLAMA_BIN`.

Those are llama.cpp's source folder, and the one with its `llama-quantize` and `llama-tokenize`.
"""

import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE, BIN = map(Path, sys.argv[1:])
sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]

import conversion.base  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402
from tokenizers import Tokenizer, models, pre_tokenizers, trainers  # noqa: E402

from gguf_files import CHAT_SETTINGS, FAMILIES, FOLDER, TEMPLATE, original, weight, write  # noqa: E402
from gguf_files.vocabularies import KINDS, TEXTS, metadata_of  # noqa: E402

FLAGS = {"llama-fused": ["--fuse-qkv"], "qwen35moe": ["--no-mtp", "--fuse-gate-up-exps"]}
SPLIT = ["--split-max-tensors", "6"]


def convert(folder, path, outtype, *flags, metadata=None):
    """The vocabulary is the one in `metadata`, or none."""

    def set_vocab(converter):
        writer = converter.gguf_writer
        for key, value in (metadata or {"tokenizer.ggml.model": "none"}).items():
            if key.startswith("tokenizer."):
                add = {int: writer.add_uint32, str: writer.add_string, bool: writer.add_bool, list: writer.add_array}
                add[type(value)](key, value)

    config = json.loads((folder / "config.json").read_text())
    config["rotary_pct"] = config.get("rope_parameters", {}).get("partial_rotary_factor")  # GPT-NeoX's older name
    conversion.base.ModelBase.load_hparams = staticmethod(lambda *_, **__: dict(config))
    conversion.get_model_class(config["architectures"][0]).set_vocab = set_vocab
    conversion.get_model_class("LlamaForCausalLM").set_vocab = set_vocab
    sys.argv = ["convert", str(folder), "--outtype", outtype, "--outfile", str(path), "--model-name", "tiny", *flags]
    runpy.run_path(str(SOURCE / "convert_hf_to_gguf.py"), run_name="__main__")


def save(name, folder):
    model = original(name)
    model.save_pretrained(folder)
    vocab = dict.fromkeys(map(str, range(model.config.vocab_size)), 0)  # Gemma's converter counts it
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocab}, "added_tokens": []}))
    config = json.loads((folder / "config.json").read_text())
    config["architectures"] = [type(model).__name__.replace("UnifiedForCausalLM", "UnifiedForConditionalGeneration")]
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    if name == "qwen35":
        add_mtp_layer(folder / "model.safetensors", model.config.hidden_size)
    return folder


def add_mtp_layer(path, width):
    tensors = load_file(path)
    attention_layer = ((*key.split(".layers.1."), tensor) for key, tensor in tensors.items() if ".layers.1." in key)
    shapes = {f"layers.0.{key}": tensor.shape for _, key, tensor in attention_layer}
    shapes |= {f"{norm}.weight": (width,) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    shapes["fc.weight"] = width, 2 * width
    save_file(tensors | {f"mtp.{key}": weight(f"mtp.{key}", shape) for key, shape in shapes.items()}, path)


def learn_merges(alphabet, pre_tokenizer, size):
    """No pattern splits the texts here, so a merge may cross the places where a wrong one would not split."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet))
    model = json.loads(tokenizer.to_str())["model"]
    return {"tokens": list(model["vocab"]), "merges": [" ".join(pair) for pair in model["merges"]]}


def token_ids(path, text):
    command = [BIN / "llama-tokenize", "-m", path, "--ids", "--no-escape", "--log-disable", "--stdin"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = pre_tokenizers.Sequence(
        [pre_tokenizers.Split("\n", "isolated"), pre_tokenizers.Metaspace(prepend_scheme="never", split=False)]
    )
    learned = {"bytes": learn_merges(as_bytes.alphabet(), as_bytes, 415), "pieces": learn_merges([], pieces, 200)}
    files = {kind: write(scratch / f"{kind}.gguf", metadata_of(kind, learned)) for kind in KINDS}
    ids = {kind: [token_ids(path, text) for text in TEXTS] for kind, path in files.items()}
    (FOLDER / "vocabularies.json").write_text(json.dumps(learned | {"ids": ids}, separators=(",", ":")) + "\n")

    for name in FAMILIES:
        convert(save(name, scratch / name), FOLDER / f"{name}.gguf", "q8_0", *FLAGS.get(name, ()))

    vocabulary = metadata_of("smollm", learned) | {"tokenizer.chat_template": TEMPLATE}
    assert len(vocabulary["tokenizer.ggml.tokens"]) == CHAT_SETTINGS["vocab_size"]
    convert(save("chat", scratch / "chat"), scratch / "chat.gguf", "f16", *SPLIT, metadata=vocabulary)
    source, target = scratch / "chat-00001-of-00002.gguf", FOLDER / "chat-Q4_K_M.gguf"
    subprocess.run([BIN / "llama-quantize", "--keep-split", source, target, "Q4_K_M"], check=True)
