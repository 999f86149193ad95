"""How far each precision's next-token distribution lies from float32's: `measure_quantize.py MODEL PROMPT_FILE ...`.

It reads the first prompts of each task as plain text, in one pass of the native runner or of stock PyTorch. Any GGUF
file among the arguments is measured too.
"""

import os
import sys
from typing import Any

import torch
from transformers import AutoTokenizer

import spec_plugins
from spec_plugins import prompts
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.models.decoder import Decoder

PROMPTS, MAX_TOKENS = 2, 128


def native_logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    decoder = Decoder(ModelTraits(model))
    return decoder.without_cache(decoder.embed(ids.tolist()))[0]


@torch.no_grad()
def main() -> None:
    name, *paths = (argument for argument in sys.argv[1:] if not argument.endswith(".gguf"))
    tokenizer = AutoTokenizer.from_pretrained(name)
    chosen = [prompt for path in paths for prompt in prompts.select(prompts.read(path), 0, PROMPTS)]
    texts = [tokenizer(prompt.text, return_tensors="pt").input_ids[0, :MAX_TOKENS] for prompt in chosen]

    def log_probs(model: Any, native: bool) -> torch.Tensor:
        logits = (native_logits(model, ids) if native else model(ids[None]).logits[0] for ids in texts)
        return torch.cat([each.float().log_softmax(-1) for each in logits])

    def show(label: str, model: Any, native: bool = True) -> None:
        found = log_probs(model, native)
        divergence = (exact.exp() * (exact - found)).sum(-1).mean()
        same = exact.argmax(-1) == found.argmax(-1)
        size = f"{model.get_memory_footprint() / 1e6:,.1f} MB"
        print(f"{label:28} KL {divergence:.2g}, top-1 {same.float().mean():.1%} of {len(same)}, {size}", flush=True)

    exact = log_probs(spec_plugins.load_model(name, dtype="float32"), native=False)
    for label, native in (("bfloat16, stock PyTorch", False), ("bfloat16", True)):
        show(label, spec_plugins.load_model(name, dtype="bfloat16"), native)
    for bits in (8, 4):
        for rounds in (False, True):
            model = spec_plugins.quantize(spec_plugins.load_model(name, dtype="bfloat16"), bits, round_inputs=rounds)
            show(f"{bits} bits, {'integer' if rounds else 'float'} inputs", model)
    for path in (argument for argument in sys.argv if argument.endswith(".gguf")):
        show(os.path.basename(path), spec_plugins.load_model(path))


if __name__ == "__main__":
    main()
