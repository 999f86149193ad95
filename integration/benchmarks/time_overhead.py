"""The time for each token that is spent outside the models' forward passes, at a usual length and at ten times that."""

import time
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import spec_plugins

LENGTHS = ((200, 128), (2000, 1280))  # of the prompt and of the output
REPEATS = 3


class Stopwatch:
    """Times the class and not one model, so that quantized copies count too."""

    seconds = 0.0

    def __init__(self) -> None:
        inner = LlamaForCausalLM.__call__

        def timed(model: Any, *args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = inner(model, *args, **kwargs)
            self.seconds += time.perf_counter() - start
            return result

        LlamaForCausalLM.__call__ = timed


def main() -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=256, max_position_embeddings=4096, eos_token_id=None, initializer_range=0.1, **sizes
    )
    model, watch = spec_plugins.enable(LlamaForCausalLM(config).eval()), Stopwatch()
    assistants = {"plain": False, "ngram": {"drafter": "ngram"}, "model": {"model": model}, "self": {"drafter": "self"}}
    print("microseconds a token".ljust(20), *(f"{prompt}+{new}".rjust(10) for prompt, new in LENGTHS))
    for rows in (1, 4):
        for name, assistant in assistants.items():
            best = dict.fromkeys(LENGTHS, float("inf"))
            for prompt, new in LENGTHS * REPEATS:  # interleaved; the least disturbed run counts
                ids, watch.seconds, start = torch.randint(256, (rows, prompt)), 0.0, time.perf_counter()
                setting = assistant and {**assistant, "draft_tokens": 4}
                model.generate(ids, attention_mask=torch.ones_like(ids), assistant=setting, max_new_tokens=new)
                best[prompt, new] = min(best[prompt, new], (time.perf_counter() - start - watch.seconds) / new / rows)
            print(f"{name}, batch {rows}".ljust(20), *(f"{seconds * 1e6:10.0f}" for seconds in best.values()))


if __name__ == "__main__":
    main()
