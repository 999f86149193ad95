"""Two ways to run a request's verifier on a round's trees: sequential and batched."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from spec_plugins.api.verifier import Block, Position
from spec_plugins.plan import ExecutionPlan, Feature
from spec_plugins.request import Request, TokenOutput, by_settings
from spec_plugins.runner.interface import ForwardOutput
from spec_plugins.sampling.pipeline import BatchPipeline
from spec_plugins.spec_decode.tree import Node, Tree
from spec_plugins.utils.generators import CAPTURING
from spec_plugins.utils.transfers import Downloads, pad_tokens, upload

Trees = Mapping[Request, Tree]
ProcessLogits = Callable[[Sequence[Request], Tensor], Tensor]  # from a group's logits to its scores, [group, vocab]
Choice = tuple[int, Tensor, Tensor]  # a token, with the scores and the logits [vocab] that it came from
Chain = tuple[Request, Sequence[Node]]  # each node is the parent of the next


class VerifyStrategy(Protocol):
    def choose(self, group: Sequence[Request]) -> list[Choice]:
        """Return the token that each request emits after its tree's current node."""


def strategy_for(
    plan: ExecutionPlan, trees: Trees, output: ForwardOutput, process: ProcessLogits, downloads: Downloads, rows: int
) -> VerifyStrategy:
    """`rows` is the size of the batch, whose finished rows may still be in it."""
    sequential = Sequential(trees, output, process)
    if plan.allows(Feature.DEVICE_VERIFY):
        batched = Batched(trees, output, sequential, downloads)
        for group in by_settings([request for request in trees if request.sampling.pipeline.is_stateless]):
            has_all_rows = len(group) == len(trees) and not plan.allows(Feature.LEAVE)
            batched.queue(group, with_branches=True, num_slots=rows if has_all_rows else 0)
        return batched
    whole = list(filter(_is_whole, trees)) if plan.allows(Feature.BLOCK_VERIFY) else []
    if whole:
        batched = Batched(trees, output, sequential, downloads)
        for request in whole:
            batched.queue([request], with_branches=False)
        return batched
    return sequential


def emit(strategy: VerifyStrategy, group: Sequence[Request], trees: Trees, output: ForwardOutput) -> None:
    """Append one token to each request of `group`, and follow it in the request's tree."""
    for request, (token, scores, logits) in zip(group, strategy.choose(group), strict=True):
        if request.forced_token is not None:
            token = request.forced_token
        if token < 0:
            raise RuntimeError("There is no token to sample: the target's scores hold NaN or inf, or forbid them all.")
        tree = trees[request]
        states = []
        if request.params.output_hidden_states:
            position = _position(output, request, _current(tree))
            layers = sorted(output.hidden_states)
            states = [output.hidden_states[layer][..., position, :] for layer in layers if layer >= 0]
        request.append(token, tree.follow(token), TokenOutput(scores, logits, states))


class Sequential:
    """Processes a position only when all before it were accepted, so a processor never sees a rejected token."""

    def __init__(self, trees: Trees, output: ForwardOutput, process: ProcessLogits) -> None:
        self._trees = trees
        self._output = output
        self._process = process

    def choose(self, group: Sequence[Request]) -> list[Choice]:
        nodes = [_current(self._trees[request]) for request in group]
        positions = [_position(self._output, request, node) for request, node in zip(group, nodes, strict=True)]
        rows = [self._output.logits[position] for position in positions]
        logits = torch.stack(rows).to(group[0].sampling.pipeline.device, torch.float32)
        scores = self._process(group, logits)
        with CAPTURING:
            return list(zip(map(_choose, group, nodes, scores), scores, logits, strict=True))


class _Ruling(NamedTuple):
    """The result of one `choose_block` call on several chains. Each field is flattened over their positions."""

    tokens: Callable[[], Tensor]  # on the host; -1 where nothing can be sampled
    scores: Tensor  # [positions, vocab]
    logits: Tensor


class Batched:
    """Queues the processors and `choose_block` for many positions at once. The host waits for them at the first read.

    The verifier rules on each tree's tested chain, which holds all random draws. A node on another branch has only
    fixed guesses below it, so it needs no test: the verifier chooses a token there, and a child may happen to hold it.
    `fallback` takes the nodes that were not queued.
    """

    def __init__(self, trees: Trees, output: ForwardOutput, fallback: VerifyStrategy, downloads: Downloads) -> None:
        self._trees = trees
        self._output = output
        self._fallback = fallback
        self._downloads = downloads
        self._rulings: dict[Node, tuple[_Ruling, int]] = {}  # each node's ruling, and its index in that ruling
        self._errors: dict[Request, Exception] = {}  # raised later by `choose`, so that no other request fails

    def queue(self, group: Sequence[Request], with_branches: bool, num_slots: int = 0) -> None:
        """`group` shares its settings. With `num_slots`, the verifier gets a row for each slot, idle ones too."""
        chains: list[Chain] = [(request, self._trees[request].tested_chain) for request in group]
        branches: list[Chain] = []
        if with_branches:
            for request, chain in chains:
                branches += [(request, [node]) for node in self._trees[request].nodes if node not in chain]
        if num_slots:
            by_slot = {chain[0].slot: chain for chain in chains}
            idle = (group[0], [Tree(0).root])
            chains = [by_slot.get(slot, idle) for slot in range(num_slots)]
        try:
            pipeline = BatchPipeline(
                [request.sampling.pipeline for request in group], [request.output_ids for request in group]
            )
            for part in filter(None, (chains, branches)):
                self._rule_on(part, pipeline, {request: index for index, request in enumerate(group)})
        except Exception as error:
            self._errors |= dict.fromkeys(group, error)

    def choose(self, group: Sequence[Request]) -> list[Choice]:
        for request in group:
            if error := self._errors.get(request):
                raise error
        queued = [self._rulings.get(_current(self._trees[request])) for request in group]
        if None in queued:
            return self._fallback.choose(group)
        rulings = filter(None, queued)
        return [(int(ruling.tokens()[index]), ruling.scores[index], ruling.logits[index]) for ruling, index in rulings]

    def _rule_on(self, chains: Sequence[Chain], pipeline: BatchPipeline, owners: Mapping[Request, int]) -> None:
        first = chains[0][0]
        width = max(len(chain) for _, chain in chains)
        device = first.sampling.pipeline.device
        sampling = first.params.do_sample
        shape = (len(chains), width, -1)
        nodes = [(request, chain[min(index, len(chain) - 1)]) for request, chain in chains for index in range(width)]
        positions = [_position(self._output, request, node) for request, node in nodes]
        logits = self._output.logits[upload(positions, self._output.logits.device)].to(device, torch.float32)
        try:
            scores = pipeline.process(
                [owners[request] for request, _ in nodes], [node.draft for _, node in nodes], logits
            )
        except Exception:
            if first.sampling.verifier.needs_whole_draft:  # its rule must not depend on the draft
                raise
            return  # a draft token may be the cause. If the output gets that far, `fallback` raises the error.
        # Past a rejected token, the processors may allow nothing. Sampling from that would stop the device.
        broken = scores.softmax(-1).isnan().any(-1, keepdim=True) if sampling else None
        block = Block(
            target_scores=(scores if broken is None else scores.masked_fill(broken, 0)).reshape(shape),
            sampling=sampling,
            draft_tokens=pad_tokens([[node.token for node in chain[1:]] for _, chain in chains], width, -1, device),
            drawn_from=[[node.draft_probs for node in chain[1:]] for _, chain in chains],
            noise=torch.stack([_noise(*pair, scores.shape[-1]) for pair in nodes]).view(shape)
            if first.sampling.noise
            else None,
        )
        with CAPTURING, first.sampling.generator if first.draws_from_own_generator else nullcontext():
            chosen = first.sampling.verifier.choose_block(block).flatten()
        if broken is not None:
            chosen = chosen.masked_fill(broken[:, 0], -1)
        ruling = _Ruling(self._downloads.add(chosen), scores, logits)
        for row, (_, chain) in enumerate(chains):
            self._rulings |= {node: (ruling, row * width + index) for index, node in enumerate(chain)}


def _choose(request: Request, node: Node, scores: Tensor) -> int:
    if request.forced_token is not None:
        return request.forced_token
    tested = node.tested_child
    position = Position(
        target_scores=scores,
        sampling=request.params.do_sample,
        draft_token=tested.token if tested else None,
        drawn_from=tested.draft_probs if tested else None,
        noise=request.sampling.noise.drawn(len(request.output_ids), len(scores))[request.row]
        if request.sampling.noise
        else None,
    )
    with request.sampling.generator:
        return int(request.sampling.verifier.choose(position))


def _noise(request: Request, node: Node, vocab_size: int) -> Tensor:
    """Return the noise of the token after `node`, before any of the round's tokens is emitted."""
    assert request.sampling.noise is not None
    return request.sampling.noise.drawn(len(request.output_ids) + node.depth, vocab_size)[request.row]


def _is_whole(request: Request) -> bool:
    """Return whether the request's verifier wants the whole draft, and its processors allow that."""
    return (
        request.sampling.verifier.needs_whole_draft
        and request.params.do_sample
        and request.sampling.pipeline.is_stateless
    )


def _current(tree: Tree) -> Node:
    assert tree.current is not None
    return tree.current


def _position(output: ForwardOutput, request: Request, node: Node) -> int:
    return output.spans[request.slot].start + (node.index or 0)
