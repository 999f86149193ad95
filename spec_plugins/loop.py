"""Speculative sampling (Chen et al. 2023, arXiv 2302.01318): draft, score, verify, commit."""

from itertools import count

from spec_plugins.drafting import Drafting
from spec_plugins.judging import Drafts, Judge
from spec_plugins.output import Output, Row
from spec_plugins.running.target import Target
from spec_plugins.stats import Speculation, timed

Verdicts = dict[Row, list[bool]]  # of each token that a row gained, whether it was the draft's


def first_token(judge: Judge, output: Output) -> None:
    """The prompt passes alone, as in plain decoding, so its logits have no draft."""
    output.commit(output.rows, judge.choose(output.rows, 0))


def speculate(target: Target, drafting: Drafting, judge: Judge, output: Output, stats: Speculation) -> None:
    """Run rounds until the output ends. Between rounds the target has read every token of a row but its last."""
    while not output.finished:
        groups = output.groups()
        with timed(stats, "draft"):
            drafts = drafting.draft([row for group in groups for row in group], room=target.room - 1)
        with timed(stats, "score"):
            judge.score(target, drafts)
        with timed(stats, "verify"):
            verdicts: Verdicts = {}
            for group in groups:
                verdicts |= _verify(group, drafts, judge, output)
            output.settle()
            target.rewind([len(row.new) - 1 for row in output.rows], floor=output.settled - 1)
        with timed(stats, "draft"):
            drafting.observe(verdicts)


def _verify(group: list[Row], drafts: Drafts, judge: Judge, output: Output) -> Verdicts:
    """Commit tokens left to right, up to the first that is not the draft's: a recovered or a bonus token."""
    verdicts: Verdicts = {row: [] for row in group}
    for place in count():
        tokens = judge.choose(group, place)
        for row, token in zip(group, tokens, strict=True):
            verdicts[row].append(place < len(drafts[row]) and token == drafts[row][place].token)
        output.commit(group, tokens)
        if not all(verdicts[row][-1] and output.is_open(row) for row in group):
            break
    return verdicts
