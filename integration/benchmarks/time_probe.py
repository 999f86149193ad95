"""Time the probe of a model's first call, in seconds and in plain steps of that model."""

import sys
import time

import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

import spec_plugins

NAME = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ASSISTANT = {"drafter": "ngram", "engine": {"calibrate": False}}
IDS, STEPS = torch.arange(100, 108)[None], 6


class UnknownMLP(LlamaMLP):
    """Stands for code from the hub."""


def plain_step(model: LlamaForCausalLM) -> float:
    seconds = []
    for count in (1, 1, 1 + STEPS):  # the first reads the weights from disk
        start = time.perf_counter()
        model.generate(IDS, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        seconds.append(time.perf_counter() - start)
    return (seconds[2] - seconds[1]) / STEPS


def report(label: str, model: LlamaForCausalLM) -> None:
    step = plain_step(model)
    settings = {"assistant": ASSISTANT, "max_new_tokens": 1, "return_dict_in_generate": True}
    first, later = (model.generate(IDS, **settings).speculation for _ in range(2))
    assert first.paths["target"] != "plain", first.reasons
    setup = first.seconds["setup"]
    print(f"{label}: {setup:.1f} s, {setup / step:.0f} steps; later calls {1000 * later.seconds['setup']:.0f} ms")


if __name__ == "__main__":
    target = spec_plugins.enable(AutoModelForCausalLM.from_pretrained(NAME))
    report("the native runner", target)
    target.model.layers[-1].mlp.__class__ = UnknownMLP
    report("unknown code", target)
