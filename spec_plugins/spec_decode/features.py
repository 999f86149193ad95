"""Cut the target's hidden states into each request's `Features`."""

from collections.abc import Sequence

from torch import Tensor

from spec_plugins.api.drafter import Features
from spec_plugins.request import Request
from spec_plugins.runner.interface import ForwardOutput
from spec_plugins.spec_decode.tree import Tree
from spec_plugins.target import PromptOutput
from spec_plugins.utils.transfers import upload


def of_prompt(request: Request, output: PromptOutput, layers: Sequence[int]) -> Features:
    """Return the features of the positions that the prefill read. It skips those that a given cache holds."""
    if not layers:
        return Features(tokens=list(request.drafting.token_ids), hidden_states={}, row=request.slot)
    count = output.hidden_states[layers[0]].shape[-2]
    ids = request.prompt.token_ids
    mask = request.prompt.attended
    ids = ids[len(ids) - count :] if len(ids) >= count else [-1] * count
    unpadded = list(range(count)) if mask is None else mask[-count:].nonzero()[0].tolist()
    states = {layer: _rows(output.hidden_states[layer], unpadded) for layer in layers}
    return Features(tokens=[ids[index] for index in unpadded], hidden_states=states, row=request.slot)


def of_accepted_path(
    request: Request, tree: Tree, count: int, output: ForwardOutput, layers: Sequence[int]
) -> Features:
    """Return the features of the first `count` nodes after which a token was emitted."""
    path = tree.path[:count]
    start = output.spans[request.slot].start
    states = {layer: _rows(output.hidden_states[layer], [start + index for index in path]) for layer in layers}
    return Features(tokens=[tree.nodes[index].token for index in path], hidden_states=states, row=request.slot)


def _rows(states: Tensor, positions: Sequence[int]) -> Tensor:
    """Return a copy of `states` [..., positions, width] at ascending `positions`. A run of them needs no upload."""
    if positions and positions[-1] - positions[0] + 1 == len(positions):
        return states[..., positions[0] : positions[-1] + 1, :].clone()
    return states.index_select(-2, upload(positions, states.device))
