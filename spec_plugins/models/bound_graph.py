"""A graph's calls for one layout of the KV cache, and one choice of hidden states."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from spec_plugins.kernels.delta_net import DeltaNet, RecurrentMetadata
from spec_plugins.kernels.graph import Attention, Graph, Tap
from spec_plugins.kernels.kv_views import KVView, LayerCache
from spec_plugins.kernels.operands import require
from spec_plugins.kernels.program import Call, Program
from spec_plugins.kernels.recurrent_state import RecurrentSpec
from spec_plugins.kernels.segments import AttentionMetadata, Chunk, subset

_MIN_CAPACITY = 1024  # positions that it has tables and masks for; a graph is bound anew when a row outgrows them
_MIN_SPARED = 16  # tokens that must skip the last calls, for a second launch to pay


class BoundGraph:
    """Once the last layer with a cache has written to it, only the tokens that need logits go on.

    Most models then have half a layer left. Gemma 4 may have more than half of its layers.
    """

    def __init__(
        self,
        graph: Graph,
        caches: Mapping[int, LayerCache],
        recurrent: RecurrentSpec | None,
        length: int,
        taps: list[int],
    ) -> None:
        """`caches` are by the index of each layer with keys of its own."""
        self._graph = graph
        self._caches = caches
        self._capacity = max(_MIN_CAPACITY, 1 << length.bit_length())
        self._taps = {tap: buffer(*graph.hidden.shape) for tap in taps}
        self._metadata: dict[Hashable, AttentionMetadata] = {}
        self._recurrent = recurrent and RecurrentMetadata(graph.tokens, recurrent)
        calls: list[Call] = []
        num_recurrent = 0
        self._num_calls_for_all_tokens = 0
        for step in graph.steps:
            if isinstance(step, Attention):
                calls += self._attention_calls(step)
                needs_all_tokens = step.keys is not None
            elif isinstance(step, DeltaNet):
                assert self._recurrent is not None
                calls += self._recurrent.calls(step, num_recurrent)
                num_recurrent += 1
                needs_all_tokens = True
            elif isinstance(step, Tap):
                needs_all_tokens = step.layer in taps
                calls += [graph.tap_call(self._taps[step.layer])] if needs_all_tokens else []
            else:
                calls.append(step)
                needs_all_tokens = False
            if needs_all_tokens:
                self._num_calls_for_all_tokens = len(calls)
        self._has_shared_kv_layers = any(isinstance(step, Attention) and step.keys is None for step in graph.steps)
        head_size = max(cache.head_size for cache in caches.values())
        scratch_bytes = max(
            (metadata.spans.scratch_bytes(head_size) for metadata in self._metadata.values()), default=0
        )
        self._program = Program(calls, scratch_bytes)

    def serves(self, caches: Mapping[int, LayerCache], length: int, taps: list[int]) -> bool:
        return length <= self._capacity and taps == list(self._taps) and caches == self._caches

    def run(
        self,
        chunk: Chunk,
        view: KVView,
        tokens: slice,
        hidden: Tensor,
        inputs: Mapping[Hashable, Tensor],
        states: dict[int, Tensor],
        kept: list[int],
    ) -> None:
        """Run these `tokens` of `hidden` in place, and fill in their `states`.

        Only the `kept` ones, counted from the first, are sure to get to the end. They are the last of their segments.
        """
        graph = self._graph
        count = tokens.stop - tokens.start
        graph.tokens.set(count)
        self._assign(chunk, view)
        if self._recurrent:
            self._recurrent.assign(chunk, view.histories)
        for name, operand in graph.inputs.items():
            graph.tensors[operand.address][:count] = inputs[name][tokens, : operand.shape[1]]
        stream = graph.tensors[graph.hidden.address][:count]
        stream.copy_(hidden[tokens])
        if not kept:
            self._program.run(stop=self._num_calls_for_all_tokens)
        elif count - len(kept) < _MIN_SPARED:
            self._program.run()
            hidden[tokens] = stream
        else:
            self._program.run(stop=self._num_calls_for_all_tokens)
            graph.keep_tokens(kept)
            if self._has_shared_kv_layers:
                self._assign(subset(chunk, kept), view)
            self._program.run(start=self._num_calls_for_all_tokens)
            hidden[tokens][kept] = stream[: len(kept)]
        if self._recurrent:
            self._recurrent.finish()
        for tap, tapped in self._taps.items():
            states[tap][tokens] = tapped[:count]

    def _assign(self, chunk: Chunk, view: KVView) -> None:
        for metadata in self._metadata.values():
            metadata.assign(chunk, view)

    def _attention_calls(self, step: Attention) -> list[Call]:
        require(step.cache in self._caches, "a cache for each layer")
        cache = self._caches[step.cache]
        tokens = self._graph.tokens.limit
        query_heads = cache.heads if step.queries is None else step.queries.sizes(3)[1]
        require(query_heads % cache.heads == 0, "whole groups of query heads")
        key = cache.group, query_heads, step.window
        if key not in self._metadata:
            self._metadata[key] = AttentionMetadata(tokens, self._capacity, cache, query_heads, step.window)
        return self._graph.attention_calls(step, cache, self._metadata[key])


def buffer(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")
