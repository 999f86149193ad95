"""Write agreement.json: where the real draft would be accepted on the real target's greedy output.

`record.py PROMPT_FILE` takes the file's first 8 prompts, and keeps only their lengths and a digit for each new token.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

import spec_plugins
from spec_plugins import prompts

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def main() -> None:
    tokenizer, rows = AutoTokenizer.from_pretrained(TARGET), []
    target, draft = (spec_plugins.load_model(name, dtype="float32") for name in (TARGET, DRAFT))
    for prompt in prompts.read(sys.argv[1])[:8]:
        chat = [{"role": "user", "content": prompt.text}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        start = inputs["input_ids"].shape[1]
        ids = spec_plugins.enable(target).generate(**inputs, assistant=draft, max_new_tokens=128, do_sample=False)
        agrees = draft(ids).logits[0, start - 1 : -1].argmax(-1) == ids[0, start:]
        rows.append({"prompt_tokens": start, "agrees": "".join(map(str, agrees.int().tolist()))})
    record = {"target": TARGET, "draft": DRAFT, "prompts": Path(sys.argv[1]).name, "rows": rows}
    Path(__file__).with_name("agreement.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
