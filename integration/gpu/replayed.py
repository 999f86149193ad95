"""Whole rounds on random weights in the shapes of Llama-3.1-8B and Llama-3.2-1B, with replayed acceptance.

The costs are true and the text is nonsense. The verifier here is not exact, so it is no part of the package.
"""

import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from timing import DEVICE, ENGINE, HEADING, ON_GPU, baselines, interleaved, llama, seconds, show
from torch import Tensor

import spec_plugins
from spec_plugins.runner.interface import ForwardBatch, ForwardOutput
from spec_plugins.runner.static.runner import StaticRunner
from spec_plugins.utils.transfers import upload

ROWS = json.loads(Path(__file__).with_name("agreement.json").read_text())["rows"]
VOCAB, NEW_TOKENS, DRAFT_TOKENS = (128256, 128, 4) if ON_GPU else (256, 12, 4)


class Replay(spec_plugins.Verifier):
    """Keeps a draft token wherever the real draft's was the real target's. It serves one call."""

    def __init__(self, rows: Sequence[dict[str, Any]]) -> None:
        self._ahead = [(row["agrees"] * NEW_TOKENS)[1:] + "0" for row in rows]  # the first token has no draft

    def choose(self, position: spec_plugins.Position) -> int:
        assert position.draft_token is None, "the round is not on the device"
        return int(position.target_scores.argmax())

    def choose_block(self, block: spec_plugins.Block) -> Tensor:
        drafts, own = block.draft_tokens, block.target_scores.argmax(-1)
        kept = [min(ahead.index("0"), len(draft)) for ahead, draft in zip(self._ahead, block.drawn_from, strict=True)]
        self._ahead = [ahead[count + 1 :] for ahead, count in zip(self._ahead, kept, strict=True)]
        keeps = torch.arange(drafts.shape[1], device=DEVICE) < upload(kept, DEVICE)[:, None]
        return torch.where(keeps, drafts, torch.where(own == drafts, (own + 1) % VOCAB, own))


def pass_times(run: Callable[[], object]) -> dict[tuple[str, int], list[float]]:
    """The seconds that the device spends in each static pass of `run`, by model and width."""
    spans, forward = defaultdict(list), StaticRunner.forward

    def mark() -> Any:
        return torch.cuda.current_stream().record_event(torch.cuda.Event(True)) if ON_GPU else time.perf_counter()

    def timed(runner: StaticRunner, batch: ForwardBatch) -> ForwardOutput:
        start, output = mark(), forward(runner, batch)
        if batch.query_len <= DRAFT_TOKENS + 1:  # a draft's prompt runs eagerly
            spans[runner.part, batch.query_len].append((start, mark()))
        return output

    with patch.object(StaticRunner, "forward", timed):
        seconds(run)
    return {key: [a.elapsed_time(b) / 1e3 if ON_GPU else b - a for a, b in pairs] for key, pairs in spans.items()}


def floor(model: Any) -> float:
    """The seconds that it takes just to read the weights of a step, at the rate of a large sum."""
    buffer = torch.ones(1 << (29 if ON_GPU else 20), device=DEVICE)
    rate = 4 * len(buffer) / min(seconds(buffer.sum) for _ in range(5))
    return sum(2 * module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear)) / rate


def measure(target: Any, draft: Any, batch: int) -> None:
    groups = [ROWS[start : start + batch] for start in range(0, len(ROWS) if ON_GPU else 1, batch)]

    def run(replayed: int | str | None = None, **settings: Any) -> None:
        for rows in groups:
            lengths = torch.tensor([row["prompt_tokens"] for row in rows], device=DEVICE)
            mask = (torch.arange(int(lengths.max()), 0, -1, device=DEVICE) <= lengths[:, None]).long()
            if replayed:
                settings["assistant"] = {"model": draft, "verifier": Replay(rows), "draft_tokens": replayed}
                settings["assistant"]["engine"] = ENGINE
            ids = torch.randint_like(mask, 1, VOCAB) * mask
            target.generate(ids, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False, **settings)

    methods = baselines(run) | {f"ours, replayed, K={k}": partial(run, k) for k in (DRAFT_TOKENS, "auto")}
    print(f"\nbatch {batch}")
    show(interleaved(methods), batch * len(groups) * NEW_TOKENS)
    step = statistics.median(pass_times(methods["ours, no drafter"])["target", 1])
    with spec_plugins.record() as runs:
        passes = pass_times(partial(run, DRAFT_TOKENS))
    verify, draft_step = (statistics.median(passes[key]) for key in (("target", DRAFT_TOKENS + 1), ("draft", 1)))
    rounds = sum(each.seconds[phase] for each in runs for phase in ("draft", "score", "verify"))
    print(f"a target step: {step * 1e3:.2f} ms (floor {floor(target) * 1e3:.2f} ms)")
    print(f"a verify pass over {DRAFT_TOKENS + 1} tokens, against one: {verify / step:.2f}x (floor 1x)")
    print(f"a draft step against a target step: {draft_step / step:.2f} (floor {floor(draft) / floor(target):.2f})")
    outside = 1 - sum(map(sum, passes.values())) / rounds
    print(f"a round's time outside static passes, with the draft's pass over the prompt: {outside:.1%}")
    per_pass = statistics.mean(each.tokens_per_pass for each in runs) / batch
    best = per_pass / (1 + DRAFT_TOKENS * floor(draft) / floor(target))
    print(f"{per_pass:.2f} tokens a pass, so at most {best:.2f}x the same path with no drafter, at the floors")
    print("paths:", runs[0].paths, runs[0].reasons)


def main() -> None:
    print(HEADING)
    sizes = [(4096, 14336, 32, 32), (2048, 8192, 16, 32)] if ON_GPU else [(64, 64, 2, 4), (32, 32, 1, 4)]
    target = spec_plugins.enable(llama(VOCAB, *sizes[0], torch.bfloat16))
    draft = llama(VOCAB, *sizes[1], torch.bfloat16, tie_word_embeddings=True)
    for batch in (1, 8):
        measure(target, draft, batch)


if __name__ == "__main__":
    main()
