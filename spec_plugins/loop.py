"""Speculative sampling (Chen et al. 2023, arXiv 2302.01318): draft, score, verify, commit."""

from collections.abc import Sequence
from itertools import count

from torch import Tensor

from spec_plugins.drafting import Drafting
from spec_plugins.output import Output, Row
from spec_plugins.protocols import Position, Verifier
from spec_plugins.running.target import Target
from spec_plugins.sampler import Candidate
from spec_plugins.stats import Speculation, timed

Drafts = dict[Row, list[Candidate]]
Verdicts = dict[Row, list[bool]]  # of each token that a row gained, whether it was the draft's


def first_token(logits: Tensor, verifier: Verifier, output: Output) -> None:
    """The prompt passes alone, as in plain decoding, so its logits have no draft."""
    _verify(output.rows, {row: [] for row in output.rows}, list(logits), verifier, output)


def speculate(target: Target, drafting: Drafting, verifier: Verifier, output: Output, stats: Speculation) -> None:
    """Run rounds until the output ends. Between rounds the target has read every token of a row but its last."""
    while not output.finished:
        groups = output.groups()
        with timed(stats, "draft"):
            drafts = drafting.draft([row for group in groups for row in group], room=target.room - 1)
        with timed(stats, "score"):
            blocks = [[row.new[-1], *(c.token for c in drafts[row])] if row in drafts else [] for row in output.rows]
            logits = target.score(blocks)
        with timed(stats, "verify"):
            verdicts: Verdicts = {}
            for group in groups:
                verdicts |= _verify(group, drafts, logits, verifier, output)
            output.settle()
            target.rewind([len(row.new) - 1 for row in output.rows], floor=output.settled - 1)
        with timed(stats, "draft"):
            drafting.observe(verdicts)


def _verify(group: list[Row], drafts: Drafts, logits: Sequence[Tensor], verifier: Verifier, output: Output) -> Verdicts:
    """Commit tokens left to right, up to the first that is not the draft's."""
    verdicts: Verdicts = {row: [] for row in group}
    for place in count():
        scores = output.process(group, [logits[row.index][place] for row in group])
        tokens = []
        for row, target_scores in zip(group, scores, strict=True):
            candidate = drafts[row][place] if place < len(drafts[row]) else None
            position = Position(
                target_scores=target_scores,
                sampling=output.sampling,
                draft_token=candidate.token if candidate else None,
                drawn_from=candidate.drawn_from if candidate else None,
            )
            tokens.append(output.pad_token if row.padding else int(verifier.choose(position)))
            verdicts[row].append(tokens[-1] == position.draft_token)  # else it is a recovered or a bonus token
        output.commit(group, tokens)
        if not all(verdicts[row][-1] and output.is_open(row) for row in group):
            break
    return verdicts
