"""Top-1 agreement and perplexity of `quantize` against float32: `measure_quantize.py PROMPT_FILE ...`.

It reads the first prompts of each task as plain text.
"""

import sys

import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

import spec_plugins
from spec_plugins import prompts

MODEL, PROMPTS, MAX_TOKENS = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 3, 384


@torch.no_grad()
def main() -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), spec_plugins.load_model(MODEL, dtype="float32")
    chosen = [prompt for path in sys.argv[1:] for prompt in prompts.select(prompts.read(path), 0, PROMPTS)]
    texts = [tokenizer(prompt.text, return_tensors="pt").input_ids[0, :MAX_TOKENS] for prompt in chosen]
    choices = []
    for name in ("float32", "8 bits"):
        model = model if name == "float32" else spec_plugins.quantize(model)
        logits = torch.cat([model(ids[None]).logits[0, :-1] for ids in texts])
        perplexity = F.cross_entropy(logits, torch.cat([ids[1:] for ids in texts])).exp()
        choices.append(logits.argmax(-1))
        print(f"{name}: perplexity {perplexity:.3f}, {model.get_memory_footprint() / 1e6:.0f} MB of weights")
    print(f"top-1 agreement {(choices[0] == choices[1]).float().mean():.2%} over {len(logits)} positions")


if __name__ == "__main__":
    main()
