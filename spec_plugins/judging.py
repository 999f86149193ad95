"""The two ways to get the target's verdict on a round's drafts: a position at a time, or all at once on the device."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from spec_plugins.output import Output, Row
from spec_plugins.protocols import Block, Position, Verifier
from spec_plugins.running import graphs
from spec_plugins.running.runner import upload
from spec_plugins.running.target import Target
from spec_plugins.sampler import Candidate

Drafts = dict[Row, list[Candidate]]


class Judge(Protocol):
    def score(self, target: Target, drafts: Drafts) -> None:
        """Pass each row's last token and its draft through the target."""

    def choose(self, group: Sequence[Row], place: int) -> list[int]:
        """The token that each row emits at this place of its draft."""


class ByPosition:
    """Looks at a position only when all before it were kept, so a processor never sees a rejected token."""

    def __init__(self, verifier: Verifier, output: Output, logits: Tensor) -> None:
        """It starts with the `logits` after the prompt, which have no draft."""
        self._verifier, self._output = verifier, output
        self._drafts: Drafts = {row: [] for row in output.rows}
        self._logits: Sequence[Tensor] = list(logits)

    def score(self, target: Target, drafts: Drafts) -> None:
        self._drafts = drafts
        self._logits = target.score([[each.token for each in block] for block in _blocks(self._output, drafts)])

    def choose(self, group: Sequence[Row], place: int) -> list[int]:
        output, tokens = self._output, []
        scores = output.process(group, [self._logits[row.index][place] for row in group])
        for row, target_scores in zip(group, scores, strict=True):
            candidate = self._drafts[row][place] if place < len(self._drafts[row]) else None
            position = Position(
                target_scores=target_scores,
                sampling=output.sampling,
                draft_token=candidate.token if candidate else None,
                drawn_from=candidate.drawn_from if candidate else None,
            )
            with graphs.CAPTURING:
                tokens.append(output.pad_token if row.padding else int(self._verifier.choose(position)))
        return tokens


class ByBlock:
    """Queues the pass, the processors and the verifier for every position, and then waits for the device once."""

    def __init__(self, verifier: Verifier, output: Output) -> None:
        self._verifier, self._output = verifier, output

    @staticmethod
    def obstacle(target: Target, verifier: Verifier, output: Output) -> str | None:
        if not target.is_static:
            return "the target runs eagerly"
        if not target.allows_ragged_rows(output.limit):
            return "the call may reach a change of RoPE frequencies, or the last position"
        if not _judges_blocks(type(verifier)):
            return f"{type(verifier).__name__} has no choose_block"
        return f"the processor {output.stateful[0]} may keep state" if output.stateful else None

    def score(self, target: Target, drafts: Drafts) -> None:
        output, blocks = self._output, _blocks(self._output, drafts)
        tokens = _tokens(blocks, output.device)  # [rows, width + 1], and -1 past a block's end
        ids = tokens[:, :-1].clamp_min(0)
        self._logits = target.score_on_device(ids, list(map(len, blocks))).float()
        self._scores = output.preview_block(output.rows, ids[:, 1:], self._logits)
        # Past a refused token, the processors may allow nothing. Sampling from that would stop the device.
        broken = (
            self._scores.softmax(-1).isnan().any(-1) if output.sampling else torch.zeros_like(ids, dtype=torch.bool)
        )
        block = Block(
            target_scores=self._scores.masked_fill(broken[..., None], 0),
            sampling=output.sampling,
            draft_tokens=tokens[:, 1:],
            drawn_from=[[candidate.drawn_from for candidate in block[1:]] for block in blocks],
        )
        with graphs.CAPTURING:
            chosen = self._verifier.choose_block(block).masked_fill(broken, -1)
        drafted, self._chosen = torch.stack([block.draft_tokens, chosen]).tolist()
        for row, draft in drafts.items():
            draft[:] = [
                Candidate(token, each.confidence) for token, each in zip(drafted[row.index], draft, strict=False)
            ]

    def choose(self, group: Sequence[Row], place: int) -> list[int]:
        output = self._output
        for row in group:
            output.keep_scores(row, self._scores[row.index, place], self._logits[row.index, place])
        tokens = [output.pad_token if row.padding else self._chosen[row.index][place] for row in group]
        if min(tokens) < 0:
            raise RuntimeError("There is no token to sample: the target's scores hold NaN or inf, or forbid them all.")
        return tokens


def _judges_blocks(kind: type[Verifier]) -> bool:
    """A subclass that changes only `choose` means its own rule, not its parent's `choose_block`."""
    owner = next(each for each in kind.__mro__ if {"choose", "choose_block"} & vars(each).keys())
    return owner is not Verifier and "choose_block" in vars(owner)


def _blocks(output: Output, drafts: Drafts) -> list[list[Candidate]]:
    return [[Candidate(row.new[-1]), *drafts[row]] if row in drafts else [] for row in output.rows]


def _tokens(blocks: list[list[Candidate]], device: torch.device) -> Tensor:
    width = max(map(len, blocks)) + 1
    padded = [each for block in blocks for each in [*block, *[Candidate(-1)] * (width - len(block))]]
    tokens = upload([each.token for each in padded], device)
    if unseen := {index: each.unseen for index, each in enumerate(padded) if each.unseen is not None}:
        tokens.index_copy_(0, upload(list(unseen), device), torch.stack(list(unseen.values())))
    return tokens.view(len(blocks), width)
