"""A whole pass of a decoder as one native program, with no Python between its layers.

Keys and values are read back from the KV cache, in its dtype, so a token sees the same ones whether they came in its
own pass or in an earlier one.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.attention import lanes_for
from spec_plugins.kernels.formats import FLOAT_FORMATS
from spec_plugins.kernels.graph import Attention, Graph, Rope, Tap, linear
from spec_plugins.kernels.kv_views import KVView, LayerCache, RowView
from spec_plugins.kernels.operands import require
from spec_plugins.kernels.program import Call, Program
from spec_plugins.kernels.segments import AttentionMetadata, Chunk, Segment, chunks
from spec_plugins.models import BUILDERS

MAX_TOKENS = 256  # that go through the layers together
_MIN_CAPACITY = 1024  # positions that a program has tables and masks for; it is bound anew when a row outgrows them
_MIN_SPARED = 16  # tokens that must skip the end of the last layer, for a second launch to pay

Rotations = dict[Rope, Tensor]  # cosines and sines, [2, tokens, width]


class KVSpec(NamedTuple):
    """What one layer keeps in the KV cache."""

    heads: int
    head_size: int
    window: int | None


class Decoder:
    """For one thread at a time. It raises `LayoutError`, before any native code runs, for tensors that do not fit."""

    def __init__(self, traits: ModelTraits, rounds_inputs: bool = True) -> None:
        """Sizes come from the tensors, not the config. With `rounds_inputs`, products may take bfloat16 inputs."""
        model = traits.model
        layers = list(model.model.layers)[: traits.config.num_hidden_layers]
        require(layers and model.dtype in FLOAT_FORMATS, "layers, in float32 or 16 bits")
        numbers = [layer.self_attn.layer_idx for layer in layers]
        require(numbers == list(range(len(layers))), "layers numbered in order")
        self.traits = traits
        self.dtype: torch.dtype = model.dtype
        self._rounds_inputs = rounds_inputs
        self._head = linear(model.lm_head)
        self.vocab_size = self._head.weight.N
        self.width = self._head.weight.K
        self._graph = Graph(_buffer(MAX_TOKENS, self.width), rounds_inputs)
        self.builder = BUILDERS[traits.name](traits, self._graph)
        # Without `layer_types`, the one key of `mask_windows` is every layer's type.
        layer_types = getattr(traits.config, "layer_types", None) or list(traits.mask_windows) * len(layers)
        for index, (layer, layer_type) in enumerate(zip(layers, layer_types, strict=False)):
            self._graph.steps.append(Tap(index))
            self.builder.layer(layer, layer_type)
        self._norm = self.builder.norm(model.model.norm)
        self.attentions = [step for step in self._graph.steps if isinstance(step, Attention)]
        self.kv_specs = [KVSpec(step.keys.shape[1], step.keys.shape[2], step.window) for step in self.attentions]
        for name, frequencies in model.model.rotary_emb.named_buffers():
            if name.endswith("inv_freq"):
                lanes_for(len(frequencies))  # raises for a width that the kernels cannot rotate
        self._ropes = {step.rope for step in self.attentions if step.rope is not None}
        self._program: _BoundProgram | None = None

    def embed(self, ids: Sequence[int]) -> Tensor:
        return self.traits.model.model.embed_tokens(torch.tensor(ids, dtype=torch.long, device="cpu"))

    def __call__(
        self,
        embeddings: Tensor,
        position_ids: Tensor,
        segments: Sequence[Segment],
        view: KVView,
        outputs: Sequence[int],
        taps: Sequence[int] = (),
    ) -> tuple[Tensor, list[Tensor]]:
        """Cache the `segments`, whose tokens lie end to end in `embeddings` [tokens, width] and `position_ids`.

        Return the logits after the tokens at the ascending indices `outputs`, and for each of `taps`, which are
        numbered as in transformers, the hidden states of all tokens. Extra `position_ids` at the end only set
        RoPE's length.
        """
        depth = len(self.attentions)
        hidden = embeddings.to(torch.float32, copy=True)
        taps = [range(depth + 1)[tap] for tap in taps]  # resolves negative indices
        states = {tap: torch.empty_like(embeddings) for tap in taps if tap < depth}
        # Some kinds of RoPE take their frequencies from the last position of the whole pass.
        rotary_emb = self.traits.model.model.rotary_emb
        rotations = {rope: torch.cat(rotary_emb(hidden, position_ids[None], *rope)) for rope in self._ropes}
        length = max(segment.stop for segment in segments)
        if self._program is None or not self._program.serves(view.layers, length, list(states)):
            self._program = _BoundProgram(self._graph, view.layers, length, rotations, list(states))
        start = 0
        for chunk in chunks(segments, MAX_TOKENS):
            tokens = slice(start, start + sum(len(positions) for _, positions in chunk))
            wanted = range(len(hidden)) if depth in taps else outputs
            kept = [index - tokens.start for index in wanted if tokens.start <= index < tokens.stop]
            self._program.run(chunk, view, tokens, hidden, rotations, states, kept)
            start = tokens.stop
        if depth in taps:
            states[depth] = self._final(hidden, with_head=False).to(embeddings.dtype)
        logits = self._final(hidden if len(outputs) == len(hidden) else hidden[list(outputs)], with_head=True)
        if cap := self.builder.logit_cap():
            logits.div_(cap).tanh_().mul_(cap)
        return logits, [states[tap] for tap in taps]

    def without_cache(self, embeddings: Tensor, taps: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """Return the outputs of every token of one sequence. Its keys and values have the dtype of `embeddings`."""
        count = len(embeddings)
        pairs = (embeddings.new_empty((2, 1, spec.heads, count, spec.head_size)) for spec in self.kv_specs)
        view = RowView([(keys, values, 0) for keys, values in pairs])
        return self(embeddings, torch.arange(count, device="cpu"), [Segment(0, 0, count)], view, range(count), taps)

    def _final(self, hidden: Tensor, with_head: bool) -> Tensor:
        """Apply the last norm, and then the output layer."""
        if not len(hidden):
            return _buffer(0, self.vocab_size)
        graph = Graph(hidden, self._rounds_inputs)
        result = graph.rms_norm(graph.hidden, self._norm)
        if with_head:
            result = graph.linear(result, self._head)
        Program(cast(list[Call], graph.steps)).run()
        return graph.tensors[result.address]


class _BoundProgram:
    """The graph's calls for one layout of the KV cache, and one choice of hidden states."""

    def __init__(
        self, graph: Graph, caches: list[LayerCache], length: int, rotations: Rotations, taps: list[int]
    ) -> None:
        tokens = graph.tokens.limit
        self._graph = graph
        self._caches = caches
        self._capacity = max(_MIN_CAPACITY, 1 << length.bit_length())
        self._taps = {tap: _buffer(*graph.hidden.shape) for tap in taps}
        self._rotations = {rope: _buffer(2, tokens, rotation.shape[-1]) for rope, rotation in rotations.items()}
        self._metadata: dict[Hashable, AttentionMetadata] = {}
        require(len(caches) >= sum(isinstance(step, Attention) for step in graph.steps), "a cache for each layer")
        unbound = iter(caches)
        calls: list[Call] = []
        for step in graph.steps:
            if isinstance(step, Attention):
                calls += self._attention_calls(step, next(unbound))
                self._last_attention = len(calls) - 1  # the calls before it have filled the KV cache
            elif not isinstance(step, Tap):
                calls.append(step)
            elif step.layer in taps:
                calls.append(graph.tap_call(self._taps[step.layer]))
        head_size = max(cache.head_size for cache in caches)
        scratch_bytes = max(metadata.spans.scratch_bytes(head_size) for metadata in self._metadata.values())
        self._program = Program(calls, scratch_bytes)

    def serves(self, caches: list[LayerCache], length: int, taps: list[int]) -> bool:
        return length <= self._capacity and taps == list(self._taps) and caches == self._caches

    def run(
        self,
        chunk: Chunk,
        view: KVView,
        tokens: slice,
        hidden: Tensor,
        rotations: Rotations,
        states: dict[int, Tensor],
        kept: list[int],
    ) -> None:
        """Run these `tokens` of `hidden` in place, and fill in their `states`.

        Only the `kept` ones, counted from the first, are sure to go on once the last layer has cached its keys.
        """
        count = tokens.stop - tokens.start
        self._graph.tokens.set(count)
        for metadata in self._metadata.values():
            metadata.assign(chunk, view)
        for rope, rotation in rotations.items():
            self._rotations[rope][:, :count] = rotation[:, tokens]
        stream = self._graph.tensors[self._graph.hidden.address][:count]
        stream.copy_(hidden[tokens])
        if not kept:
            self._program.run(stop=self._last_attention)
        elif count - len(kept) < _MIN_SPARED:
            self._program.run()
            hidden[tokens] = stream
        else:
            self._program.run(stop=self._last_attention + 1)
            self._graph.keep_tokens(kept)
            self._program.run(start=self._last_attention + 1)
            hidden[tokens][kept] = stream[: len(kept)]
        for tap, buffer in self._taps.items():
            states[tap][tokens] = buffer[:count]

    def _attention_calls(self, step: Attention, cache: LayerCache) -> list[Call]:
        graph = self._graph
        query_heads = step.queries.shape[1]
        key = cache.group, query_heads, step.window
        if key not in self._metadata:
            self._metadata[key] = AttentionMetadata(graph.tokens.limit, self._capacity, cache, query_heads, step.window)
        calls = []
        if step.rope is not None:
            calls = [graph.rotation_call(heads, self._rotations[step.rope]) for heads in (step.queries, step.keys)]
        return calls + graph.attention_calls(step, cache, self._metadata[key])


def _buffer(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")
