"""How far each precision's next-token distribution moves under speculation, in total variation."""

from typing import Any

import torch
from transformers import AutoTokenizer, BitsAndBytesConfig

import spec_plugins
from spec_plugins import prompts
from spec_plugins.bench.plan import BUILT_IN_PROMPTS

MODEL, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16
USELESS = ([1, 17, 40000, 3], [9000, 5, 5, 777, 31, 4, 8])


class Constant(spec_plugins.Drafter, spec_plugins.DraftState):
    def __init__(self, tokens: list[int], start: int | None = None) -> None:
        """It proposes `tokens`, or with `start`, what follows in them from there."""
        self._tokens, self._start = tokens, start

    def start(self, call: spec_plugins.Call) -> spec_plugins.DraftState:
        return self

    def propose(self, request: spec_plugins.DraftRequest) -> list[int]:
        return self._tokens if self._start is None else self._tokens[len(request.tokens) - self._start :]


def distances(model: Any, inputs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """For each position of plain decoding's path: between two useless drafters, and from plain to a perfect one."""
    settings = {**inputs, "max_new_tokens": NEW_TOKENS, "return_dict_in_generate": True, "output_logits": True}
    start = inputs["input_ids"].shape[1]
    plain = model.generate(**settings)
    path = plain.sequences[0, start:].tolist()
    settings["prefix_allowed_tokens_fn"] = lambda _, ids: [path[len(ids) - start]]
    drafters = [*map(Constant, USELESS), Constant(path, start)]
    ours = [model.generate(**settings, assistant={"drafter": drafter, "draft_tokens": 7}) for drafter in drafters]
    reference, first, second, perfect = (torch.cat(out.logits).double().softmax(-1) for out in (plain, *ours))
    return (first - second).abs().sum(-1) / 2, (perfect - reference).abs().sum(-1) / 2


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chats = [[{"role": "user", "content": prompt.text}] for prompt in prompts.read(BUILT_IN_PROMPTS)]
    inputs = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt") for chat in chats]
    llm_int8 = {"quantization_config": BitsAndBytesConfig(load_in_8bit=True), "device_map": "cpu"}
    targets = {
        "float32": lambda: spec_plugins.load_model(MODEL, dtype="float32"),
        "bfloat16": lambda: spec_plugins.load_model(MODEL, dtype="bfloat16"),
        "load_in_8bit": lambda: spec_plugins.load_model(MODEL, **llm_int8),
        "quantize": lambda: spec_plugins.quantize(spec_plugins.load_model(MODEL, dtype="float32")),
    }
    print("target".ljust(14), "between drafters: mean, most".rjust(30), "from plain: mean, most".rjust(30))
    for name, load in targets.items():
        model = spec_plugins.enable(load())
        columns = map(torch.cat, zip(*(distances(model, each) for each in inputs), strict=True))
        print(name.ljust(14), *(f"{column.mean():.1e}, {column.max():.1e}".rjust(30) for column in columns))


if __name__ == "__main__":
    main()
