"""One case with true acceptance: a pair of byte-level models, trained here on Python's own standard library."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timing import DEVICE, ENGINE, HEADING, ON_GPU, baselines, interleaved, llama, show
from torch import Tensor

import spec_plugins

STEPS, BATCH, CONTEXT, PROMPTS = (1200, 32, 256, 8) if ON_GPU else (2, 2, 24, 1)


def trained(text: Tensor, *sizes: int) -> Any:
    model = llama(256, *sizes, torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-4, total_steps=STEPS + 1)
    for _ in range(STEPS):
        ids = windows(text, BATCH, CONTEXT)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    print(f"{model.num_parameters() / 1e6:.0f}M parameters, last loss {loss.item():.2f}")
    return model.eval().bfloat16()


def windows(text: Tensor, count: int, length: int) -> Tensor:
    starts = torch.randint(len(text) - length, (count, 1), device=DEVICE)
    return text[starts + torch.arange(length, device=DEVICE)].long()


def main() -> None:
    print(HEADING)
    torch.manual_seed(0)
    source = b"".join(path.read_bytes() for path in sorted(Path(os.__file__).parent.glob("*.py")))
    text, held_out = torch.frombuffer(bytearray(source), dtype=torch.uint8).to(DEVICE).split(len(source) * 19 // 20)
    sizes = [(1024, 2816, 16, 16), (384, 1024, 2, 6)] if ON_GPU else [(64, 64, 2, 4), (32, 32, 1, 4)]
    target, draft = (trained(text, *each) for each in sizes)
    prompts = windows(held_out, PROMPTS, CONTEXT // 2).split(1)
    spec_plugins.enable(target)

    def run(**settings: Any) -> list[list[int]]:
        settings |= {"max_new_tokens": CONTEXT // 2, "do_sample": False}
        return [target.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0].tolist() for ids in prompts]

    ours = partial(run, assistant={"model": draft, "engine": ENGINE})
    show(interleaved(baselines(run) | {"ours": ours}), PROMPTS * CONTEXT // 2)
    with spec_plugins.record() as runs:
        same = sum(a == b for a, b in zip(ours(), run(assistant=False), strict=True))
    per_pass = sum(each.new_tokens for each in runs) / sum(each.target_passes for each in runs)
    print(f"{same} of {PROMPTS} outputs identical, {per_pass:.2f} tokens a pass, paths: {runs[0].paths}")


if __name__ == "__main__":
    main()
