"""Speculative sampling (Chen et al. 2023, arXiv 2302.01318): draft, score, verify, commit."""

from spec_plugins.drafting.rounds import Drafting
from spec_plugins.drafting.tree import Tree
from spec_plugins.judging import Drafts, Judge
from spec_plugins.output import Output, Row
from spec_plugins.running.target import Target
from spec_plugins.stats import Speculation, timed


def first_token(judge: Judge, output: Output) -> None:
    """The prompt passes alone, as in plain decoding, so its logits have no draft."""
    _verify(output.rows, {row: Tree(-1) for row in output.rows}, judge, output)


def speculate(target: Target, drafting: Drafting, judge: Judge, output: Output, stats: Speculation) -> None:
    """Run rounds until the output ends. Between rounds the target has read every token of a row but its last."""
    while not output.finished:
        groups = output.groups()
        with timed(stats, "draft"):
            drafts = drafting.draft([row for group in groups for row in group], room=target.room - 1)
        with timed(stats, "score"):
            logits = judge.score(target, drafts)
        with timed(stats, "verify"):
            for group in groups:
                _verify(group, drafts, judge, output)
            output.settle()
            target.keep({row.index: [node.place or 0 for node, _ in draft.steps] for row, draft in drafts.items()})
            target.rewind([len(row.new) - 1 for row in output.rows], floor=output.settled - 1)
        with timed(stats, "draft"):
            drafting.observe(logits)
        del logits, drafts  # or they would be held beside the next round's


def _verify(group: list[Row], drafts: Drafts, judge: Judge, output: Output) -> None:
    """Commit tokens left to right, up to the first that the draft does not hold: a recovered or a bonus token."""
    for row in group:
        row.passes += not row.padding
    while True:
        tokens = judge.choose(group, drafts)
        output.commit(group, tokens, [drafts[row].follow(token) for row, token in zip(group, tokens, strict=True)])
        if not all(drafts[row].at and output.is_open(row) for row in group):
            return
