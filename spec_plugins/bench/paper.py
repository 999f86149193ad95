"""Table 1 and Figure 1 of the paper (Chen et al. 2023, arXiv 2302.01318), on the user's models."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from spec_plugins.bench.methods import Method, lineup
from spec_plugins.bench.plan import Trial
from spec_plugins.config import AssistantConfig
from spec_plugins.prompts import Prompt
from spec_plugins.workload import Workload

LENGTH = 4  # the draft length of Table 1
_LENGTHS = range(8)  # the draft lengths of Figure 1


def trials(
    workload: Workload, draft: str, baselines: Sequence[str], summaries: list[Prompt], code: list[Prompt]
) -> list[Trial]:
    def trial(name: str, prompts: list[Prompt], speedup: float, **sampling: Any) -> Trial:
        auto = {"auto": AssistantConfig.parse({"drafter": "auto", "model": draft})}
        wanted = [baseline for baseline in baselines if baseline != "no_drafter"]
        *references, ours = lineup(auto, wanted, batched=False)
        fixed = [_fixed(draft, length) for length in (_LENGTHS if sampling else (0, LENGTH))]
        settings = workload.settings | ({"do_sample": True, "top_k": 0, **sampling} if sampling else {})
        batches = [[prompt] for prompt in prompts]
        return Trial(name, replace(workload, settings=settings), [*references, *fixed, ours], batches, speedup)

    return [
        trial("summarization, top-p 0.8", summaries, 1.92, temperature=1.0, top_p=0.8),
        trial("summarization, greedy", summaries, 2.01),
        trial("code, top-p 0.95, temperature 0.8", code, 2.46, temperature=0.8, top_p=0.95),
    ]


def _fixed(draft: str, length: int) -> Method:
    """The paper's algorithm: one model, one chain, and the default verifier."""
    config = AssistantConfig.parse({"model": draft, "draft_tokens": length})
    return Method(f"ours, K={length}", config, length=length, listed=length in (0, LENGTH))
