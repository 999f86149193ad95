"""GRPO with TRL and a LoRA, with speculative rollouts: `python examples/grpo.py [MODEL] [STEPS]`."""

import sys

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import spec_plugins

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 4


def names_the_sum(completions: list[str], total: list[int], **_: object) -> list[float]:
    return [float(str(answer) in completion) for completion, answer in zip(completions, total, strict=True)]


model = AutoModelForCausalLM.from_pretrained(name)
spec_plugins.enable(model, assistant=True)  # the only line that the trainer needs

sums = [{"prompt": f"Question: what is {a} + {b}?\nAnswer:", "total": a + b} for a in range(11, 19) for b in (7, 25)]
settings = GRPOConfig(
    "grpo-output",
    max_steps=steps,
    num_generations=8,
    per_device_train_batch_size=8,
    max_completion_length=32,
    use_cpu=True,
    save_strategy="no",
)
trainer = GRPOTrainer(
    model,
    names_the_sum,
    settings,
    train_dataset=Dataset.from_list(sums),
    processing_class=AutoTokenizer.from_pretrained(name),
    peft_config=LoraConfig(r=16, target_modules="all-linear"),  # leave it out for a full fine-tune
)
with spec_plugins.record() as rollouts:
    trainer.train()
for rollout in rollouts:
    print(f"{rollout.new_tokens} tokens in {rollout.target_passes} passes, on the {rollout.paths['target']} runner")
