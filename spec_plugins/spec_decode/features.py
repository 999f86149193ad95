"""Cut the target's hidden states into each request's `Features`."""

from collections.abc import Sequence

import torch

from spec_plugins.api.drafter import Features
from spec_plugins.request import Request
from spec_plugins.runner.interface import ForwardOutput
from spec_plugins.runner.prefill import Prefill
from spec_plugins.spec_decode.tree import Tree


def prompt_ids(request: Request, prefill: Prefill) -> list[int]:
    """Return the request's prompt without padding. The mask may also cover a cache or embeddings before the ids."""
    ids, mask = prefill.ids[request.row], prefill.positions.mask
    if mask is None or mask.shape[1] < len(ids):
        return ids.tolist()
    return ids[mask[request.row, mask.shape[1] - len(ids) :].to(ids.device) != 0].tolist()


def of_prompt(request: Request, prefill: Prefill, layers: Sequence[int]) -> Features:
    """Return the features of the positions that the prefill read. It skips those that a given cache holds."""
    if not layers:
        return Features(tokens=list(request.drafter_ids), hidden_states={}, row=request.slot)
    chunks, mask, row = prefill.hidden_states, prefill.positions.mask, request.row
    states = {layer: torch.cat([chunk[layer][..., row, :, :] for chunk in chunks], dim=-2) for layer in layers}
    count, ids = states[layers[0]].shape[-2], prefill.ids[row].tolist()
    ids = ids[len(ids) - count :] if len(ids) >= count else [-1] * count
    unpadded = list(range(count)) if mask is None else mask[row, -count:].nonzero()[:, 0].tolist()
    states = {layer: each[..., unpadded, :] for layer, each in states.items()}
    return Features(tokens=[ids[index] for index in unpadded], hidden_states=states, row=request.slot)


def of_accepted_path(
    request: Request, tree: Tree, count: int, output: ForwardOutput, layers: Sequence[int]
) -> Features:
    """Return the features of the first `count` nodes after which a token was emitted."""
    path, start = tree.path[:count], output.spans[request.slot].start
    # A chain's path is a slice, which needs no upload. Either way the drafter gets a copy.
    positions = slice(start, start + len(path)) if tree.is_chain else [start + index for index in path]
    states = {layer: output.hidden_states[layer][..., positions, :].clone() for layer in layers}
    return Features(tokens=[tree.nodes[index].token for index in path], hidden_states=states, row=request.slot)
