"""A chi-square test of sampled sequences against the target's own distribution, which is small enough to enumerate."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

VOCAB_SIZE = 4
SIGNIFICANCE = 1e-4  # how often a correct plugin fails one test by chance

_PROMPT = [0, 1, 2, 0, 3, 1, 0, 1]
_LENGTH = 4
_MIN_EXPECTED = 10  # rarer sequences are pooled
_WARPERS = {"temperature": TemperatureLogitsWarper, "top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper}


def p_value(
    model: Any, assistant: Any, calls: int, rows: int, processors: Sequence[Any] = (), **settings: Any
) -> float:
    """The test's p-value over `calls` calls of `rows` samples each. It is 0 if an impossible sequence was sampled."""
    warpers = [kind(settings[name]) for name, kind in _WARPERS.items() if name in settings]
    expected = _enumerated(model, LogitsProcessorList([*processors, *warpers]))
    prompt = torch.tensor([_PROMPT], device=model.device)
    settings = {"top_k": 0, "do_sample": True, "max_new_tokens": _LENGTH, "num_return_sequences": rows, **settings}
    seen: Counter[tuple[int, ...]] = Counter()
    for _ in range(calls):
        sequences = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), assistant=assistant, logits_processor=processors, **settings
        )
        seen.update(map(tuple, sequences[:, len(_PROMPT) :].tolist()))
    if not seen.keys() <= expected.keys():
        return 0.0
    cells = [[0.0, 0.0]]  # each cell's observed count and expected count
    for sequence in sorted(expected, key=expected.__getitem__):
        if cells[-1][1] >= _MIN_EXPECTED:
            cells.append([0.0, 0.0])
        cells[-1][0] += seen[sequence]
        cells[-1][1] += expected[sequence] * calls * rows
    if len(cells) < 8:
        raise ValueError("These settings leave too few outcomes for the test to mean anything.")
    statistic = sum((count - mean) ** 2 / mean for count, mean in cells)
    return float(torch.special.gammaincc(*torch.tensor([len(cells) - 1, statistic], dtype=torch.float64) / 2))


@torch.no_grad()
def _enumerated(model: Any, processors: Any) -> dict[tuple[int, ...], float]:
    """The probability of every continuation, from uncached passes."""
    probs: dict[tuple[int, ...], float] = {(): 1.0}
    for _ in range(_LENGTH):
        ids = torch.tensor([[*_PROMPT, *prefix] for prefix in probs], device=model.device)
        rows = processors(ids, model(ids).logits[:, -1]).cpu().double().softmax(-1).tolist()
        probs = {
            (*prefix, token): so_far * p
            for (prefix, so_far), row in zip(probs.items(), rows, strict=True)
            for token, p in enumerate(row)
            if p
        }
    return probs
