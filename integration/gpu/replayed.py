"""Whole calls on random weights in the shapes of Llama-3.1-8B, an EAGLE-3 head and Llama-3.2-1B.

The costs are true and the text is nonsense. Acceptance is replayed from a record of two real models, for the head too.
The verifier here is not exact, so it is no part of the package. Arguments choose the cases: 1, 8, 32 or int8.
"""

import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from timing import DEVICE, ENGINE, HEADING, ON_GPU, baselines, interleaved, seconds, show
from torch import Tensor

import spec_plugins
from spec_plugins import stateless
from spec_plugins.conformance.device.models import Sizes, llama, save_head
from spec_plugins.utils.transfers import upload

ROWS = json.loads(Path(__file__).with_name("agreement.json").read_text())["rows"]
TARGET = Sizes(128256, 4096, 14336, 32, 32, 8) if ON_GPU else Sizes(256, 64, 64, 2, 4, 1)
DRAFT = Sizes(128256, 2048, 8192, 16, 32, 8) if ON_GPU else Sizes(256, 32, 32, 1, 4, 1)
NEW_TOKENS, DRAFT_TOKENS, CALLS = (128, 4, 2) if ON_GPU else (12, 4, 1)

Row = dict[str, Any]


def agreement(row: Row) -> str:
    """A "1" for each new token at which the real draft's choice was the real target's."""
    return (row["agrees"] * NEW_TOKENS)[: NEW_TOKENS + DRAFT_TOKENS] + "0"


class Replay(spec_plugins.Verifier):
    """Accepts a chain's tokens where the record does. It serves one call, whose blocks have a row for each prompt."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._ahead = list(map(agreement, rows))

    def choose(self, position: spec_plugins.Position) -> int:
        raise AssertionError("the round is not on the device")

    def choose_block(self, block: spec_plugins.Block) -> Tensor:
        drafts, own = block.draft_tokens, block.target_scores.argmax(-1)
        kept = [min(ahead.index("0"), len(draft)) for ahead, draft in zip(self._ahead, block.drawn_from, strict=True)]
        self._ahead = [ahead[count + 1 :] + "0" for ahead, count in zip(self._ahead, kept, strict=True)]
        keeps = torch.arange(drafts.shape[1], device=DEVICE) < upload(kept, DEVICE)[:, None]
        return torch.where(keeps, drafts, torch.where(own == drafts, (own + 1) % TARGET.vocab_size, own))


class ReplayForTransformers:
    """A processor that both of its models run. It forces one token, and another on the draft where the record says."""

    def __init__(self, row: Row) -> None:
        self._agrees, self._start, self.is_drafting = agreement(row), row["prompt_tokens"], False

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        forced = torch.full_like(scores, -torch.inf)
        forced[:, 1 + (self.is_drafting and self._agrees[ids.shape[1] - self._start] == "0")].fill_(0)
        return forced


def generate(target: Any, rows: Sequence[Row], **settings: Any) -> None:
    lengths = torch.tensor([row["prompt_tokens"] for row in rows], device=DEVICE)
    mask = (torch.arange(int(lengths.max()), 0, -1, device=DEVICE) <= lengths[:, None]).long()
    ids = torch.randint_like(mask, 1, TARGET.vocab_size) * mask
    target.generate(ids, attention_mask=mask, **{"max_new_tokens": NEW_TOKENS, "do_sample": False} | settings)


def ours(target: Any, drafter: Any, engine: dict[str, bool], rows: Sequence[Row], **settings: Any) -> None:
    assistant = {"model": drafter, "verifier": Replay(rows), "draft_tokens": DRAFT_TOKENS}
    generate(target, rows, assistant=assistant | {"engine": engine | {"trees": False}}, **settings)


def assisted(target: Any, draft: Any, rows: Sequence[Row]) -> None:
    replay, settings = ReplayForTransformers(*rows), draft.generation_config
    settings.num_assistant_tokens, settings.num_assistant_tokens_schedule = DRAFT_TOKENS, "constant"
    with (
        draft.register_forward_pre_hook(lambda *_: setattr(replay, "is_drafting", True)),
        target.register_forward_pre_hook(stateless(lambda *_: setattr(replay, "is_drafting", False))),
    ):
        generate(target, rows, assistant=False, assistant_model=draft, logits_processor=[replay])


def pass_seconds(run: Callable[..., None]) -> tuple[float, spec_plugins.Speculation]:
    """Return what one more pass of the target adds to a call, and the longer call's figures."""
    with spec_plugins.record() as runs:
        short, long = (seconds(partial(run, max_new_tokens=count)) for count in (NEW_TOKENS // 4, NEW_TOKENS))
    return (long - short) / (runs[1].target_passes - runs[0].target_passes), runs[1]


def measure(target: Any, head: str, draft: Any, batch: int, has_static_cache: bool = True) -> None:
    groups = [[ROWS[(call * batch + index) % len(ROWS)] for index in range(batch)] for call in range(CALLS)]

    def each_group(run: Callable[..., None], **settings: Any) -> None:
        for rows in groups:
            run(rows, **settings)

    drafters = {"head": head, "draft": draft}
    methods = baselines(partial(each_group, partial(generate, target)))
    if not has_static_cache:
        del methods["transformers, static cache"]
    if batch == 1:  # it takes no batch
        methods["transformers, assistant_model"] = partial(each_group, partial(assisted, target, draft))
    for name, drafter in drafters.items():
        methods[f"ours, {name}, default"] = partial(
            each_group, partial(ours, target, drafter, {} if ON_GPU else ENGINE)
        )
        methods[f"ours, {name}, graphs"] = partial(each_group, partial(ours, target, drafter, ENGINE))
    show(interleaved(methods), batch * CALLS * NEW_TOKENS)
    step, _ = pass_seconds(partial(generate, target, groups[0], assistant={"draft_tokens": 0, "engine": ENGINE}))
    for name, drafter in drafters.items():
        spent, stats = pass_seconds(partial(ours, target, drafter, ENGINE, groups[0]))
        ratio = f"{spent * 1e3:.2f} ms, or {spent / step:.2f} steps with no drafter"
        print(
            f"a round with the {name}: {ratio}; {stats.tokens_per_pass / batch:.2f} tokens a pass", stats.reasons or ""
        )


def main() -> None:
    print(HEADING, f"\nK={DRAFT_TOKENS}. Acceptance is replayed in every row that drafts.")
    target = spec_plugins.enable(llama(TARGET, DEVICE, torch.bfloat16))
    draft = llama(DRAFT, DEVICE, torch.bfloat16, tie_word_embeddings=True)
    with tempfile.TemporaryDirectory() as folder:
        head = save_head(TARGET, torch.bfloat16, Path(folder))
        for case in sys.argv[1:] or ("1", "8", "32", "int8"):
            print(f"\nbatch {case}" if case != "int8" else "\nbatch 1, LLM.int8")
            if case != "int8":
                measure(target, head, draft, int(case))
            elif find_spec("bitsandbytes"):
                int8 = spec_plugins.enable(spec_plugins.quantized_copy(target, 8, "bitsandbytes"))
                measure(int8, head, draft, 1, has_static_cache=False)
            else:
                print("bitsandbytes is not installed")


if __name__ == "__main__":
    main()
