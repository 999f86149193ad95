"""Record what fit_policy.py replays: the top logits of the target and of two drafts at each position of real outputs.

    python integration/benchmarks/record_acceptance.py recording.pt humaneval.jsonl:20:8 spec_bench.jsonl:10:2

Each file is followed by how many prompts of each task to skip, and how many to take. Keep clear of the benchmark's.
"""

import argparse
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

import spec_plugins
from spec_plugins import prompts
from spec_plugins.cli.arguments import DEFAULT_DRAFT, DEFAULT_MODEL

TOP, NEW_TOKENS, MAX_PASS = 16, 96, 64
SAMPLED = {"do_sample": True, "temperature": 0.8, "top_p": 0.95, "top_k": 0}


def costs(target: Any, drafts: dict[str, Any], ids: Tensor) -> dict[str, list[float]]:
    """Return the calibrated cost of each model's pass over 1 to `MAX_PASS` tokens, in steps of the target."""
    found = {}

    class Asking(spec_plugins.Drafter, spec_plugins.DraftState):
        def start(self, call: spec_plugins.Call) -> spec_plugins.DraftState:
            for name, model in {"target": target, **drafts}.items():
                found[name] = [call.cost(model, tokens) for tokens in range(1, MAX_PASS + 1)]
            return self

        def propose(self, request: spec_plugins.DraftRequest) -> list[int]:
            return []

    spec_plugins.enable(target).generate(ids, max_new_tokens=1, assistant=Asking())
    return found


def top(logits: Tensor) -> tuple[Tensor, Tensor]:
    return tuple(logits.float().topk(TOP))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out")
    parser.add_argument("files", nargs="+", metavar="FILE:SKIP:LIMIT")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft", default=DEFAULT_DRAFT)
    arguments = parser.parse_args()

    tokenizer, inputs = AutoTokenizer.from_pretrained(arguments.model), []
    for path, skip, limit in (each.rsplit(":", 2) for each in arguments.files):
        for prompt in prompts.select(prompts.read(path), int(skip), int(limit)):
            chat = [{"role": "user", "content": prompt.text}]
            inputs.append(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt"))
    sample = inputs[0]["input_ids"]
    drafts = {
        "model": spec_plugins.quantized_copy(
            spec_plugins.load_model(arguments.draft), 8, "native", torch.float32, round_inputs=True
        )
    }
    target = spec_plugins.load_model(arguments.model, dtype=torch.bfloat16)
    tables = {"bfloat16": costs(target, drafts, sample)}
    target = spec_plugins.load_model(arguments.model, dtype=torch.float32)
    drafts["self"] = spec_plugins.quantized_copy(target, 8, "native", round_inputs=True)
    tables["float32"] = costs(target, drafts, sample)

    torch.manual_seed(0)
    outputs: list[dict[str, Any]] = []
    for encoded in inputs:
        for sampled in (False, True):
            output = target.generate(
                **encoded,
                **SAMPLED if sampled else {"do_sample": False},
                assistant={"drafter": "auto", "model": arguments.draft},
                max_new_tokens=NEW_TOKENS,
                return_dict_in_generate=True,
                output_logits=True,
            )
            logits, read = torch.cat(output.logits), output.sequences[:, :-1]
            tops = {name: top(draft(read, logits_to_keep=len(logits)).logits[0]) for name, draft in drafts.items()}
            prompt = encoded["input_ids"][0].tolist()
            outputs.append({"prompt": prompt, "sampled": sampled, "logits": {"target": top(logits), **tops}})
            torch.save({"costs": tables, "outputs": outputs}, arguments.out)


if __name__ == "__main__":
    main()
