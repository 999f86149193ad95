"""A whole pass of a decoder as one native program, with no Python between its layers.

Keys and values are read back from the KV cache, in its dtype, so a token sees the same ones whether they came in its
own pass or in an earlier one.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.delta_net import DeltaNet
from spec_plugins.kernels.formats import FLOAT_FORMATS
from spec_plugins.kernels.graph import Attention, Graph
from spec_plugins.kernels.kv_views import KVView, RowView
from spec_plugins.kernels.operands import Operand, require
from spec_plugins.kernels.program import Call, Program
from spec_plugins.kernels.recurrent_state import History, RecurrentSpec
from spec_plugins.kernels.segments import Segment, chunks
from spec_plugins.models import BUILDERS, weights
from spec_plugins.models.bound_graph import BoundGraph, buffer
from spec_plugins.models.builder import ATTENDED, EXTRAS

MAX_TOKENS = 288  # that go through the layers together: three panels of a product, and room for one of Gemma's images
_FEW_OUTPUTS = 8  # rows of logits for which the output layer's program is built once, and not in each pass


class KVSpec(NamedTuple):
    """What one layer keeps in the KV cache."""

    heads: int
    head_size: int
    window: int | None


class Decoder:
    """For one thread at a time. It raises `LayoutError`, before any native code runs, for tensors that do not fit."""

    def __init__(self, traits: ModelTraits, in_float32: bool = False) -> None:
        """Sizes come from the tensors, not the config. `in_float32` rounds no activation to 16 bits, for a check."""
        model = traits.model
        require(traits.dtype in FLOAT_FORMATS, "layers in float32 or 16 bits")
        self.traits = traits
        self.dtype: torch.dtype = torch.float32 if in_float32 else traits.dtype  # of the KV cache
        self._rounds_inputs = not in_float32
        self._head = weights.linear(model.get_output_embeddings())
        self.vocab_size = self._head.weight.N
        self.width = self._head.weight.K
        self._graph = Graph(buffer(MAX_TOKENS, self.width), self._rounds_inputs)
        self.builder = builder = BUILDERS[type(traits.tower).__name__](traits, self._graph, self.dtype)
        self._norm = builder.norm_weights(getattr(traits.tower, builder.norm_name))
        builder.prologue()
        builder.add_layers(list(getattr(traits.tower, builder.layers_name))[: traits.config.num_hidden_layers])
        self.depth = len(builder.facts)
        steps = self._graph.steps
        # By the index of each layer that has keys of its own, in order.
        self.kv_specs = {
            step.cache: KVSpec(step.keys.shape[1], step.keys.shape[2], step.window)
            for step in steps
            if isinstance(step, Attention) and step.keys
        }
        require(self.kv_specs, "a layer with attention")
        self.recurrent_layers = [facts.index for facts in builder.facts if facts.attention is None]
        self.recurrent_spec: RecurrentSpec | None = next(
            (step.spec._replace(layers=len(self.recurrent_layers)) for step in steps if isinstance(step, DeltaNet)),
            None,
        )
        self._bound: BoundGraph | None = None
        self._head_stage: _Stage | None = None

    @property
    def cache_layout(self) -> object:
        """Equal for two decoders that can share a cache."""
        return self.kv_specs, self.recurrent_spec, self.dtype

    def embed(self, ids: Sequence[int]) -> Tensor:
        return self.builder.embed(torch.tensor(ids, dtype=torch.long, device="cpu"))

    def __call__(
        self,
        embeddings: Tensor,
        position_ids: Tensor,
        segments: Sequence[Segment],
        view: KVView,
        outputs: Sequence[int],
        taps: Sequence[int] = (),
    ) -> tuple[Tensor, list[Tensor]]:
        """Cache the `segments`, whose tokens lie end to end in `embeddings`, as `embed` gives them, and `position_ids`.

        Return the logits after the tokens at the ascending indices `outputs`, and for each of `taps`, which are
        numbered as in transformers, the hidden states of all tokens. Extra `position_ids` at the end only set
        RoPE's length.
        """
        depth = self.depth
        hidden = embeddings[:, : self.width].to(torch.float32, copy=True)
        taps = [range(depth + 1)[tap] for tap in taps]  # resolves negative indices
        states = {tap: torch.empty_like(hidden, dtype=self.dtype) for tap in taps if tap < depth}
        inputs = self._inputs(embeddings, position_ids, segments)
        length = max(segment.stop for segment in segments)
        caches = dict(zip(self.kv_specs, view.layers, strict=False))
        if self._bound is None or not self._bound.serves(caches, length, list(states)):
            self._bound = BoundGraph(self._graph, caches, self.recurrent_spec, length, list(states))
        wanted = range(len(hidden)) if depth in taps else outputs
        start = 0
        for chunk in list(chunks(segments, self._graph.tokens.limit)):
            tokens = slice(start, start + sum(len(positions) for _, positions in chunk))
            kept = [index - tokens.start for index in wanted if tokens.start <= index < tokens.stop]
            self._bound.run(chunk, view, tokens, hidden, inputs, states, kept)
            start = tokens.stop
        if depth in taps:
            states[depth] = self._final(hidden, with_head=False).to(self.dtype)
        logits = self._final(hidden if len(outputs) == len(hidden) else hidden[list(outputs)], with_head=True)
        self.builder.finish_logits(logits)
        return logits, [states[tap] for tap in taps]

    def without_cache(self, embeddings: Tensor, taps: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """Return the outputs of every token of one sequence."""
        count = len(embeddings)
        shapes = ((2, 1, spec.heads, count, spec.head_size) for spec in self.kv_specs.values())
        pairs = (embeddings.new_empty(shape, dtype=self.dtype) for shape in shapes)
        view = RowView([(keys, values, 0) for keys, values in pairs])
        view.histories = {0: History(self.recurrent_spec)} if self.recurrent_spec else {}
        segment = Segment(0, 0, count, num_settled=count)
        return self(embeddings, torch.arange(count, device="cpu"), [segment], view, range(count), taps)

    def _inputs(self, embeddings: Tensor, position_ids: Tensor, segments: Sequence[Segment]) -> dict[Hashable, Tensor]:
        """Return the graph's inputs for all tokens. Some kinds of RoPE depend on the last position of the pass."""
        inputs = self.builder.positional_inputs(position_ids)
        if EXTRAS in self._graph.inputs:
            inputs[EXTRAS] = embeddings[:, self.width :]
        if ATTENDED in self._graph.inputs:
            inputs[ATTENDED] = torch.from_numpy(np.concatenate([segment.mask() for segment in segments]))[:, None]
        return inputs

    def _final(self, hidden: Tensor, with_head: bool) -> Tensor:
        """Apply the last norm, and then the output layer."""
        if not len(hidden):
            return buffer(0, self.vocab_size)
        if not with_head or len(hidden) > _FEW_OUTPUTS:
            return self._final_stage(hidden, with_head).run()
        if self._head_stage is None:
            self._head_stage = self._final_stage(buffer(_FEW_OUTPUTS, self.width), with_head=True)
        return self._head_stage.run_on(hidden)

    def _final_stage(self, hidden: Tensor, with_head: bool) -> "_Stage":
        graph = Graph(hidden, self._rounds_inputs)
        result = graph.norm(graph.hidden, self._norm)
        return _Stage(graph, graph.linear(result, self._head) if with_head else result)


class _Stage:
    """The program of a graph that needs no cache."""

    def __init__(self, graph: Graph, result: Operand) -> None:
        self._tokens = graph.tokens
        self._hidden = graph.tensors[graph.hidden.address]
        self._result = graph.tensors[result.address]
        self._program = Program(cast(list[Call], graph.steps))

    def run(self) -> Tensor:
        self._program.run()
        return self._result

    def run_on(self, hidden: Tensor) -> Tensor:
        self._tokens.set(len(hidden))
        self._hidden[: len(hidden)] = hidden
        return self.run()[: len(hidden)].clone()
