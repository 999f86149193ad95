"""The ways to get the target's verdict on a round's drafts: a position at a time, or a whole chain at once."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from spec_plugins.drafting.tree import Node, Tree
from spec_plugins.generators import CAPTURING
from spec_plugins.output import Output, Row
from spec_plugins.protocols import Block, Position, Verifier
from spec_plugins.running.target import Target
from spec_plugins.stats import Speculation, note_path
from spec_plugins.transfers import upload

Drafts = dict[Row, Tree]


class Judge(Protocol):
    def score(self, target: Target, drafts: Drafts) -> Sequence[Tensor]:
        """Pass each row's last token and its draft through the target. Returns each row's logits."""

    def choose(self, group: Sequence[Row], drafts: Drafts) -> list[int]:
        """The token that each row emits at the node of its draft where it stands."""


def judge_for(target: Target, verifier: Verifier, output: Output, stats: Speculation) -> Judge:
    """The fastest that the call allows."""
    cause = OnDevice.obstacle(target, verifier, output)
    note_path(stats, "verify", "host" if cause else "device", cause)
    if not cause:
        output.verify_on_device()
        return OnDevice(verifier, output)
    if verifier.needs_whole_draft and output.sampling:
        cause = ByChain.obstacle(verifier, output)
        note_path(stats, "rule", "position" if cause else "block", cause)
        if not cause:
            return ByChain(verifier, output)
    return ByPosition(verifier, output)


class ByPosition:
    """Looks at a position only when all before it were kept, so a processor never sees a rejected token."""

    def __init__(self, verifier: Verifier, output: Output, logits: Sequence[Tensor] = ()) -> None:
        """It may start with the `logits` after the prompt."""
        self._verifier, self._output, self._logits = verifier, output, logits

    def score(self, target: Target, drafts: Drafts) -> Sequence[Tensor]:
        blocks = [[node.token for node in block] for block in _blocks(self._output, drafts)]
        self._logits = ()  # frees the last pass's before the next one's are made
        self._logits = target.score(blocks, [drafts[row].parents if row in drafts else [] for row in self._output.rows])
        return self._logits

    def choose(self, group: Sequence[Row], drafts: Drafts) -> list[int]:
        output, nodes = self._output, [_at(drafts[row]) for row in group]
        logits = [self._logits[row.index][node.place] for row, node in zip(group, nodes, strict=True)]
        with_scores = zip(group, nodes, output.process(group, logits), strict=True)
        with CAPTURING:
            return [output.pad_token if row.padding else self._rule(row, n, s) for row, n, s in with_scores]

    def _rule(self, row: Row, node: Node, scores: Tensor) -> int:
        output, tested = self._output, node.tested
        position = Position(
            target_scores=scores,
            sampling=output.sampling,
            draft_token=tested.token if tested else None,
            drawn_from=tested.drawn_from if tested else None,
            noise=output.noise.drawn(len(row.new), len(scores))[row.index] if output.noise else None,
        )
        return int(self._verifier.choose(position))


class ByChain(ByPosition):
    """For a verifier that rules on a whole chain. Where the output turns into a branch, it goes by position."""

    @staticmethod
    def obstacle(verifier: Verifier, output: Output) -> str | None:
        return _block_obstacle(verifier, output) or output.step_obstacle

    def score(self, target: Target, drafts: Drafts) -> Sequence[Tensor]:
        logits, output = super().score(target, drafts), self._output
        self._verdicts: dict[Node, tuple[int, Tensor]] = {}  # the token and the scores at each node of a chain
        for row, draft in drafts.items():
            chain = [draft.root]
            while node := chain[-1].tested:
                chain.append(node)
            tokens = _tokens([chain], output.device)
            raw = logits[row.index][[node.place for node in chain]].to(output.device, torch.float32)
            scores = output.preview_block([row], tokens[:, 1:-1], raw[None])
            chosen = _choose_block(self._verifier, output, scores, tokens, [chain])[0].tolist()
            self._verdicts |= dict(zip(chain, zip(chosen, scores[0], strict=True), strict=True))
        return logits

    def choose(self, group: Sequence[Row], drafts: Drafts) -> list[int]:
        (row,) = group
        if (node := _at(drafts[row])) not in self._verdicts:
            return super().choose(group, drafts)
        token, scores = self._verdicts[node]
        self._output.keep_scores(row, scores, self._logits[row.index][node.place].to(scores))
        return _checked([self._output.pad_token if row.padding else token])


class OnDevice:
    """Queues the pass, the processors and the verifier for every position, and then waits for the device once."""

    def __init__(self, verifier: Verifier, output: Output) -> None:
        self._verifier, self._output = verifier, output

    @staticmethod
    def obstacle(target: Target, verifier: Verifier, output: Output) -> str | None:
        if not target.is_static:
            return "the target runs eagerly"
        if output.device != target.device:
            return "input_ids are on another device than the target"
        return target.position_obstacle(output.limit) or _block_obstacle(verifier, output)

    def score(self, target: Target, drafts: Drafts) -> Sequence[Tensor]:
        output, blocks = self._output, _blocks(self._output, drafts)
        tokens = _tokens(blocks, output.device)
        ids = tokens[:, :-1].clamp_min(0)
        self._logits = self._scores = ids.new_empty(0)  # frees the last pass's before the next one's are made
        self._logits = target.score_on_device(ids, list(map(len, blocks))).float()
        self._scores = output.preview_block(output.rows, ids[:, 1:], self._logits)
        chosen = _choose_block(self._verifier, output, self._scores, tokens, blocks)
        seen, self._chosen = torch.stack([tokens[:, :-1], chosen]).tolist()
        for block, row in zip(blocks, seen, strict=True):
            for node, token in zip(block, row, strict=False):
                node.token, node.unseen = token, None
        return [logits[: len(block)] for logits, block in zip(self._logits, blocks, strict=True)]

    def choose(self, group: Sequence[Row], drafts: Drafts) -> list[int]:
        output, tokens = self._output, []
        for row in group:
            place = _at(drafts[row]).depth
            output.keep_scores(row, self._scores[row.index, place], self._logits[row.index, place])
            tokens.append(output.pad_token if row.padding else self._chosen[row.index][place])
        return _checked(tokens)


def _choose_block(
    verifier: Verifier, output: Output, scores: Tensor, tokens: Tensor, chains: Sequence[Sequence[Node]]
) -> Tensor:
    """The verifier's token at each position, and -1 where there is none."""
    # Past a refused token, the processors may allow nothing. Sampling from that would stop the device.
    broken = scores.softmax(-1).isnan().any(-1) if output.sampling else torch.zeros_like(tokens[:, 1:]).bool()
    block = Block(
        target_scores=scores.masked_fill(broken[..., None], 0),
        sampling=output.sampling,
        draft_tokens=tokens[:, 1:],
        drawn_from=[[node.drawn_from for node in chain[1:]] for chain in chains],
    )
    with CAPTURING:
        return verifier.choose_block(block).masked_fill(broken, -1)


def _checked(tokens: list[int]) -> list[int]:
    if min(tokens) < 0:
        raise RuntimeError("There is no token to sample: the target's scores hold NaN or inf, or forbid them all.")
    return tokens


def _block_obstacle(verifier: Verifier, output: Output) -> str | None:
    """A subclass that changes only `choose` means its own rule, not its parent's `choose_block`."""
    owner = next(each for each in type(verifier).__mro__ if {"choose", "choose_block"} & vars(each).keys())
    if owner is Verifier or "choose_block" not in vars(owner):
        return f"{type(verifier).__name__} has no choose_block"
    if output.noise:
        return "the noise is drawn a position at a time"
    return f"the processor {output.stateful[0]} may keep state" if output.stateful else None


def _at(draft: Tree) -> Node:
    assert draft.at is not None
    return draft.at


def _blocks(output: Output, drafts: Drafts) -> list[list[Node]]:
    return [drafts[row].nodes if row in drafts else [] for row in output.rows]


def _tokens(chains: Sequence[Sequence[Node]], device: torch.device) -> Tensor:
    """[rows, width + 1], with -1 past a chain's end."""
    width = max(map(len, chains)) + 1
    padded = [node for chain in chains for node in [*chain, *[Node(-1)] * (width - len(chain))]]
    tokens = upload([node.token for node in padded], device)
    if unseen := {index: node.unseen for index, node in enumerate(padded) if node.unseen is not None}:
        tokens.index_copy_(0, upload(list(unseen), device), torch.stack(list(unseen.values())))
    return tokens.view(len(chains), width)
