"""Write what the installed release saves, with its public surface and its outputs, into a new folder here.

    PYTHONPATH=tests python -m released.save NAME

Run it with the oldest supported transformers.
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from helpers import save_with_tokenizer, tiny
from released import probes, surface

import spec_plugins
from spec_plugins import enable, quantize, quantized_copy
from spec_plugins.cli import main

TEAM = {
    "drafters": [{"drafter": "ngram", "min_match": 2}, {"drafter": "recycle", "candidates": 3}],
    "verifier": {"name": "coupled"},
    "draft_tokens": 3,
    "engine": {"kernels": "torch", "calibrate": False, "fused": False, "trees": False},
}
STATIC = {"drafter": "ngram", "min_match": 2, "draft_tokens": 2, "engine": {"static": True}}

CONFIG = """\
drafter = "cascade"
draft_tokens = 3
drafters = [
    { drafter = "ngram", min_match = 2, memory = 0, documents = [[5, 9, 11, 12]] },
    { drafter = "recycle", candidates = 3 },
    { drafter = "auto", model = "./model", copy = false, memory = 0, documents = [] },
    { drafter = "model", model = "./model", bits = "none", device = "cpu", tokenizer = "./model" },
    { drafter = "self", bits = 8, backend = "torch" },
]

[verifier]
name = "block"

[engine]
kernels = "off"
calibrate = false
fused = false
trees = false
static = false
graphs = false
compile = false
"""

# Pickle GPT-2 and OPT, not Llama, whose layers depend on whether the `kernels` package was installed at the time.
SMALL = {"num_hidden_layers": 1, "max_position_embeddings": 64}


def gpt2(seed=0, width=16):
    """Pass a width of 32 for a model that is to be quantized: narrower layers stay in float."""
    return tiny(seed, "gpt2", hidden_size=width, n_inner=width, **SMALL)


def opt():
    return tiny(0, "opt", hidden_size=32, ffn_dim=32, init_std=0.3, **SMALL)


def save_enabled(folder):
    cases = {
        "enabled": (enable(gpt2(), TEAM), TEAM),
        "enabled-8-bit": (enable(quantize(gpt2(width=32)), STATIC), STATIC),
        "enabled-with-draft": (enable(gpt2(), gpt2(seed=1)), None),
    }
    expected = {}
    for name, (model, assistant) in cases.items():
        outputs = {"tokens": probes.greedy_tokens(model), "drafters": probes.drafters(model)}
        expected[f"{name}.pt"] = {"assistant": assistant, **outputs}
        torch.save(model, folder / f"{name}.pt")
    return expected


def save_quantized(folder):
    original = gpt2(seed=147, width=32)  # take a seed with no near tie, which bfloat16 could break either way
    cases = {
        "quantized-8-bit": quantize(opt(), 8),
        "quantized-4-bit-conv1d": quantize(gpt2(width=32), 4),
        "copy-8-bit-torch": quantized_copy(original, 8, "torch"),
        "copy-4-bit-torch": quantized_copy(original, 4, "torch"),
    }
    expected = {}
    for name, model in cases.items():
        torch.save(model, folder / f"{name}.pt")
        expected[f"{name}.pt"] = {
            "bits": model.quantized_bits,
            "tokens": probes.greedy_tokens(model),
            "logits": [round(logit, 4) for logit in probes.last_logits(model)],
            "shapes": {key: list(tensor.shape) for key, tensor in model.state_dict().items()},
        }
    # Record the instruction set, since PyTorch packs 4-bit weights differently for each.
    expected["copy-4-bit-torch.pt"]["packed_for"] = torch.backends.cpu.get_cpu_capability()
    return expected


def save_toggle(folder):
    model = enable(gpt2())
    model.generation_config.assistant = TEAM
    save_with_tokenizer(model, folder / "model")
    return {"assistant": TEAM, "tokens": probes.greedy_tokens(model), "drafters": probes.drafters(model)}


def save_config(folder):
    (folder / "config.toml").write_text(CONFIG, encoding="utf-8")
    assistant, model = spec_plugins.load_config(folder / "config.toml"), enable(gpt2())
    outputs = {"tokens": probes.greedy_tokens(model, assistant=assistant)}
    return {"assistant": assistant, "drafters": probes.drafters(model, assistant=assistant), **outputs}


def save_results(folder):
    """Run a benchmark, and record the report's figures for it and for any results that `folder` already holds."""
    Path("prompts.txt").write_text("abc abc\nde de de\n", encoding="utf-8")
    save_with_tokenizer(tiny(), "target")
    flags = "--model ./target --raw --quantize int8 --assistant ngram --prompts prompts.txt --max-new-tokens 4"
    assert main(["bench", *flags.split(), "--json", "results.json"]) == 0
    shutil.copy("results.json", folder)
    return {path.name: probes.report_figures(shutil.copy(path, ".")) for path in sorted(folder.glob("results*.json"))}


def write_lines(path, table):
    """Write JSON with a line for each entry."""
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in table.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def save(folder):
    expected = {"written_with": {"torch": torch.__version__, "transformers": transformers.__version__}}
    expected["toggle"] = save_toggle(folder)
    shutil.copytree(folder / "model", "model")  # name the model by a relative path in the config
    expected["config"] = save_config(folder)
    expected["enabled"] = save_enabled(folder)
    expected["quantized"] = save_quantized(folder)
    expected["results"] = save_results(folder)
    write_lines(folder / "expected.json", expected)
    write_lines(folder / "surface.json", surface.describe())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="the release's version or commit")
    target = Path(__file__).resolve().with_name(parser.parse_args().name)
    if (target / "expected.json").exists():
        parser.error(f"{target} is written already.")
    print(f"Saving from {spec_plugins.__file__}")
    target.mkdir(exist_ok=True)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        save(target)
        os.chdir(target)  # leave the scratch folder before it is removed
