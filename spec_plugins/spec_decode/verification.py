"""Three ways to run a request's verifier on a round's trees: sequential, blockwise and batched."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from spec_plugins.api.verifier import Block, Position
from spec_plugins.plan import ExecutionPlan, Feature
from spec_plugins.request import Request, TokenOutput
from spec_plugins.runner.interface import ForwardOutput
from spec_plugins.sampling.pipeline import process_blocks
from spec_plugins.spec_decode.tree import Node, Tree
from spec_plugins.utils.generators import CAPTURING
from spec_plugins.utils.transfers import pad_tokens, upload

Trees = Mapping[Request, Tree]
ProcessLogits = Callable[[Sequence[Request], Tensor], Tensor]  # from a group's logits to its scores, [group, vocab]
Choice = tuple[int, Tensor, Tensor]  # a token, with the scores and the logits [vocab] that it came from


class VerifyStrategy(Protocol):
    def choose(self, group: Sequence[Request]) -> list[Choice]:
        """Return the token that each request emits after its tree's current node."""


def strategy_for(
    plan: ExecutionPlan, trees: Trees, output: ForwardOutput, process: ProcessLogits, batch_size: int
) -> VerifyStrategy:
    if plan.allows(Feature.DEVICE_VERIFY):
        return Batched(trees, output, batch_size)
    sequential = Sequential(trees, output, process)
    whole = {
        request: tree for request, tree in trees.items() if plan.allows(Feature.BLOCK_VERIFY) and _is_whole(request)
    }
    return Blockwise(whole, output, sequential) if whole else sequential


def emit(strategy: VerifyStrategy, group: Sequence[Request], trees: Trees, output: ForwardOutput) -> None:
    """Append one token to each request of `group`, and follow it in the request's tree."""
    for request, (token, scores, logits) in zip(group, strategy.choose(group), strict=True):
        if (token := token if request.forced_token is None else request.forced_token) < 0:
            raise RuntimeError("There is no token to sample: the target's scores hold NaN or inf, or forbid them all.")
        tree, states = trees[request], []
        if request.params.output_hidden_states:
            position, layers = _position(output, request, _current(tree)), sorted(output.hidden_states)
            states = [output.hidden_states[layer][..., position, :] for layer in layers if layer >= 0]
        request.append(token, tree.follow(token), TokenOutput(scores, logits, states))


class Sequential:
    """Processes a position only when all before it were accepted, so a processor never sees a rejected token."""

    def __init__(self, trees: Trees, output: ForwardOutput, process: ProcessLogits) -> None:
        self._trees, self._output, self._process = trees, output, process

    def choose(self, group: Sequence[Request]) -> list[Choice]:
        nodes = [_current(self._trees[request]) for request in group]
        rows = [self._output.logits[_position(self._output, *each)] for each in zip(group, nodes, strict=True)]
        logits = torch.stack(rows).to(group[0].pipeline.device, torch.float32)
        scores = self._process(group, logits)
        with CAPTURING:
            return list(zip(map(_choose, group, nodes, scores), scores, logits, strict=True))


class Blockwise:
    """Rules on each tree's tested chain at once. Where the output turns into another branch, `fallback` takes over."""

    def __init__(self, trees: Trees, output: ForwardOutput, fallback: VerifyStrategy) -> None:
        self._trees, self._fallback = trees, fallback
        self._choices: dict[Node, Choice] = {}
        for request, tree in trees.items():
            chain = [tree.root]
            while node := chain[-1].tested_child:
                chain.append(node)
            tokens, scores, logits = _choose_block([(request, chain)], output)
            self._choices.update(zip(chain, zip(tokens[1, 0].tolist(), scores[0], logits[0], strict=True), strict=True))

    def choose(self, group: Sequence[Request]) -> list[Choice]:
        tree = self._trees.get(group[0])  # the plan allows this strategy only for groups of one
        return [self._choices[tree.current]] if tree and tree.current in self._choices else self._fallback.choose(group)


class Batched:
    """Queues the processors and the verifier for every position of every chain, and syncs with the host once."""

    def __init__(self, trees: Trees, output: ForwardOutput, batch_size: int) -> None:
        """The verifier gets a row for each slot, so it may keep state by row. An idle slot's row has no draft."""
        self._trees, (first, tree) = trees, next(iter(trees.items()))
        by_slot = {request.slot: (request, each.nodes) for request, each in trees.items()}
        chains = [by_slot.get(slot, (first, [tree.root])) for slot in range(batch_size)]
        tokens, self._scores, self._logits = _choose_block(chains, output)
        drafted, self._chosen = tokens.tolist()
        for request, tree in trees.items():
            for node, token in zip(tree.nodes, drafted[request.slot], strict=False):
                node.token, node.device_token = token, None

    def choose(self, group: Sequence[Request]) -> list[Choice]:
        indices = [(request.slot, _current(self._trees[request]).depth) for request in group]
        return [
            (self._chosen[row][depth], self._scores[row, depth], self._logits[row, depth]) for row, depth in indices
        ]


def _choose(request: Request, node: Node, scores: Tensor) -> int:
    if request.forced_token is not None:
        return request.forced_token
    tested = node.tested_child
    position = Position(
        target_scores=scores,
        sampling=request.params.do_sample,
        draft_token=tested.token if tested else None,
        drawn_from=tested.draft_probs if tested else None,
        noise=request.noise.drawn(len(request.output_ids), len(scores))[request.row] if request.noise else None,
    )
    with request.generator:
        return int(request.verifier.choose(position))


def _choose_block(
    chains: Sequence[tuple[Request, Sequence[Node]]], output: ForwardOutput
) -> tuple[Tensor, Tensor, Tensor]:
    """Run `choose_block` on chains whose requests have the same settings.

    Return the chains' tokens and the chosen ones as [2, batch, positions], with -1 where nothing can be sampled, and
    the scores and the logits as [batch, positions, vocab].
    """
    first, width = chains[0][0], max(len(chain) for _, chain in chains)
    device, sampling = first.pipeline.device, first.params.do_sample
    padded = [(request, [*chain, *[chain[-1]] * (width - len(chain))]) for request, chain in chains]
    positions = [[_position(output, request, node) for node in chain] for request, chain in padded]
    logits = output.logits[upload(positions, output.logits.device)].to(device, torch.float32)
    texts = [[*request.output_ids, *(node.input_token for node in chain[1:])] for request, chain in padded]
    scores = process_blocks([request.pipeline for request, _ in chains], texts, logits)
    tokens = pad_tokens([[node.input_token for node in chain] for _, chain in chains], width + 1, -1, device)
    # Past a rejected token, the processors may allow nothing. Sampling from that would stop the device.
    broken = scores.softmax(-1).isnan().any(-1) if sampling else torch.zeros_like(tokens[:, 1:]).bool()
    block = Block(
        target_scores=scores.masked_fill(broken[..., None], 0),
        sampling=sampling,
        draft_tokens=tokens[:, 1:],
        drawn_from=[[node.draft_probs for node in chain[1:]] for _, chain in chains],
    )
    with CAPTURING, first.generator:
        chosen = first.verifier.choose_block(block).masked_fill(broken, -1)
    return torch.stack([tokens[:, :-1], chosen]), scores, logits


def _is_whole(request: Request) -> bool:
    """Return whether the request's verifier wants the whole draft, and its processors allow that."""
    return request.verifier.needs_whole_draft and request.params.do_sample and request.pipeline.is_stateless


def _current(tree: Tree) -> Node:
    assert tree.current is not None
    return tree.current


def _position(output: ForwardOutput, request: Request, node: Node) -> int:
    return output.spans[request.slot].start + node.index
