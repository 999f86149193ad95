"""The conformance checks. Each returns if the plugin passes, and raises if it does not."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from spec_plugins.api.drafter import Drafter
from spec_plugins.config import AssistantConfig, EngineConfig
from spec_plugins.conformance import distribution as statistics
from spec_plugins.conformance.spy import Failure, Spy
from spec_plugins.conformance.subject import Branching, Subject
from spec_plugins.spec_decode.team import MAX_MEMBERS
from spec_plugins.stats import record

_VOCAB_SIZE = 16
_PAD = 0
_STATIC = EngineConfig(static=True)  # the engine setting under which a verifier's choose_block runs
_PROMPTS = [[5, 9, 14, 5, 9, 3, 7, 5, 9], [2, 11, 2, 11, 2], [8], [*range(1, 16), 4, 5]]


class _Interrupt(Exception):
    pass


class NotApplicable(Exception):
    """Why a check does not apply to the plugin."""


def protocol(subject: Subject) -> None:
    """The drafter proposes what it drew, its ids, confidences and costs are valid, and a seed fixes the output."""
    model, config = subject.prepare(_VOCAB_SIZE)
    assert isinstance(config.drafter, Drafter)
    spy = Spy(config.drafter, [])
    config = replace(config, drafter=spy, draft_tokens=3)
    with record() as runs:
        for prompts in (_PROMPTS[:1], _PROMPTS):
            _generate(model, config, prompts)
        samples = []
        for _ in range(2 * subject.samples):
            torch.default_generator.manual_seed(1)
            samples.append(_generate(model, config, _PROMPTS, do_sample=True))
    if spy.breaches:
        raise Failure(spy.breaches[0])
    if not any(run.drafted for run in runs):
        raise Failure("it never proposed a token, so the checks say nothing of it")
    if samples[:1] != samples[1:]:
        raise Failure("one seed gave two outputs. Keep state in what start returns, and draw through the sampler")


def greedy(subject: Subject) -> None:
    """The output is plain decoding's, for several draft lengths and output lengths."""
    model, config = subject.prepare(_VOCAB_SIZE)
    for prompt in _PROMPTS:
        for draft_tokens in (1, 4, "auto"):
            _compare(model, replace(config, draft_tokens=draft_tokens), [prompt])
    for limit in range(1, 8):
        _compare(model, replace(config, draft_tokens=4), _PROMPTS[:1], max_new_tokens=limit)


def distribution(subject: Subject) -> None:
    """Sampled sequences have the target's distribution, alone and in a batch."""
    if not subject.samples:
        raise NotApplicable("the verifier does not sample")
    model, config = subject.prepare(statistics.VOCAB_SIZE)
    cases: list[tuple[dict[str, Any], int, int, dict[str, Any]]] = [
        ({"draft_tokens": 2}, 20, 100, {"temperature": 1.5}),
        ({"draft_tokens": 2, "engine": _STATIC}, 20, 100, {"temperature": 1.5}),
        ({"draft_tokens": "auto"}, 250, 4, {"temperature": 1.3, "top_k": 3, "top_p": 0.95}),
    ]
    for keys, calls, rows, settings in cases:
        p = statistics.p_value(model, replace(config, **keys), calls, rows, **settings)
        if p < statistics.SIGNIFICANCE:
            raise Failure(f"with {settings}, {calls * rows} samples do not have the target's distribution (p={p:.1g})")


def stops(subject: Subject) -> None:
    """The output ends where plain decoding's does, at an EOS or a criterion anywhere in a block."""
    model, config = subject.prepare(_VOCAB_SIZE)
    config = replace(config, draft_tokens=4)
    prompts = _PROMPTS[:1]
    for token in range(1, _VOCAB_SIZE):
        _compare(model, config, prompts, eos_token_id=token)
    for length in range(len(prompts[0]) + 1, len(prompts[0]) + 8):
        _compare(model, config, prompts, stopping_criteria=[lambda ids, _, n=length: torch.tensor([ids.shape[1] == n])])


def batches(subject: Subject) -> None:
    """Padded rows that end at different times get plain decoding's output, as a ragged batch and in lockstep."""
    model, config = subject.prepare(_VOCAB_SIZE)
    for eos in (None, 3, [7, 12]):
        for processors in ([], [lambda _, scores: scores]):
            _compare(model, replace(config, draft_tokens=3), _PROMPTS, eos_token_id=eos, logits_processor=processors)
    _compare(model, config, _PROMPTS)
    _compare(model, replace(config, draft_tokens=3, engine=_STATIC), _PROMPTS, eos_token_id=3)


def trees(subject: Subject) -> None:
    """The output is plain decoding's when the plugin's drafts are merged with a second drafter's branches."""
    model, config = subject.prepare(_VOCAB_SIZE)
    with record() as runs:
        _compare(model, replace(config, draft_tokens=6), _PROMPTS[:1])
    if len(runs[0].by_drafter) == MAX_MEMBERS:
        raise NotApplicable("the team has no place for another drafter")
    team = replace(config, drafter=Branching(config.drafter), draft_tokens=6)
    with record() as runs:
        for prompts in (_PROMPTS[:1], _PROMPTS):
            _compare(model, team, prompts)
            _compare(model, replace(team, draft_tokens="auto"), prompts, eos_token_id=3)
    if config.engine.trees and {run.paths["shape"] for run in runs} != {"tree"}:
        raise Failure(f"no tree was verified: {runs[0].reasons.get('shape')}")
    if subject.samples:
        model, config = subject.prepare(statistics.VOCAB_SIZE)
        team = replace(config, drafter=Branching(config.drafter), draft_tokens=8)
        p = statistics.p_value(model, team, 10, 100, temperature=1.5)
        if p < statistics.SIGNIFICANCE:
            raise Failure(f"1000 samples from trees do not have the target's distribution (p={p:.1g})")


def lifecycle(subject: Subject) -> None:
    """The hooks take a padded batch and a one-token call, and the drafter works again after an interrupted call."""

    def interrupt(ids: torch.Tensor, scores: Any) -> torch.Tensor:
        if ids.shape[1] > max(map(len, _PROMPTS)) + 4:
            raise _Interrupt
        return ids[:, 0] < 0

    model, config = subject.prepare(_VOCAB_SIZE)
    assert isinstance(config.drafter, Drafter)
    config = replace(config, drafter=Spy(config.drafter, []), draft_tokens=3)
    _compare(model, config, _PROMPTS, max_new_tokens=1)
    try:
        _generate(model, config, _PROMPTS, stopping_criteria=[interrupt])
    except _Interrupt:
        _compare(model, config, _PROMPTS[::-1], eos_token_id=3)


CHECKS: dict[str, Callable[[Subject], None]] = {
    check.__name__: check for check in (protocol, greedy, distribution, stops, batches, trees, lifecycle)
}


def _compare(model: Any, config: AssistantConfig, prompts: list[list[int]], **settings: Any) -> None:
    ours = _generate(model, config, prompts, **settings)
    plain = _generate(model, False, prompts, **settings)
    for row, expected in zip(ours, plain, strict=True):
        if row != expected:
            raise Failure(
                f"with draft_tokens={config.draft_tokens!r} it gave {row}, and plain decoding gave {expected}"
            )


def _generate(model: Any, assistant: Any, prompts: list[list[int]], **settings: Any) -> list[list[int]]:
    width = max(map(len, prompts))
    ids = torch.tensor([[_PAD] * (width - len(prompt)) + prompt for prompt in prompts])
    settings = {"max_new_tokens": 20, "pad_token_id": _PAD, **settings}
    return model.generate(ids, attention_mask=(ids != _PAD).long(), assistant=assistant, **settings)[:, width:].tolist()
