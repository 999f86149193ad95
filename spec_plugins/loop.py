"""Speculative sampling (Chen et al. 2023, arXiv 2302.01318): draft, score, verify, commit."""

from torch import Tensor

from spec_plugins.drafting import Drafting
from spec_plugins.output import Output
from spec_plugins.protocols import Position, Verifier
from spec_plugins.runner import TargetRunner
from spec_plugins.sampler import Candidate
from spec_plugins.stats import Speculation, count_round, timed


def first_token(target: TargetRunner, verifier: Verifier, output: Output, stats: Speculation) -> None:
    """Pass the prompt alone, as plain decoding does."""
    with timed(stats, "prompt"):
        _verify([], target.read_prompt(), verifier, output)


def speculate(target: TargetRunner, drafting: Drafting, verifier: Verifier, output: Output, stats: Speculation) -> None:
    """Run rounds until the output ends. Between rounds the target's cache holds every token but the last."""
    while not output.finished:
        with timed(stats, "draft"):
            draft = drafting.draft(room=min(output.room, target.room) - 1)
        try:
            with timed(stats, "score"):
                tokens = [int(output.ids[0, -1]), *(candidate.token for candidate in draft)]
                logits = target.extend(tokens, keep=len(tokens))
            with timed(stats, "verify"):
                accepted = _verify(draft, logits, verifier, output)
        finally:  # the cache may be the caller's, so even an interrupt leaves no draft in it
            target.rewind(output.ids.shape[1] - 1)
        count_round(stats, drafting.name, len(draft), accepted)
        if not output.finished:
            with timed(stats, "draft"):
                drafting.observe(draft, accepted)


def _verify(draft: list[Candidate], logits: Tensor, verifier: Verifier, output: Output) -> int:
    """Commit tokens left to right, up to the first that is not the draft's. Returns how many were accepted."""
    accepted = 0
    for candidate, row in zip([*draft, None], logits, strict=True):  # logits: [len(draft) + 1, vocab]
        position = Position(
            target_scores=output.process(row),
            sampling=output.sampling,
            draft_token=candidate.token if candidate else None,
            drawn_from=candidate.drawn_from if candidate else None,
        )
        token = int(verifier.choose(position))
        output.commit(token)
        if token != position.draft_token:  # a recovered token, or the bonus token after the draft
            break
        accepted += 1
        if output.finished:
            break
    return accepted
