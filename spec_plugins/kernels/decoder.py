"""A whole pass of a decoder as one native program, with no Python between its layers.

Activations are float32 whatever the model's dtype, though a product may round its inputs. Keys and values are read
back from the cache, in its dtype, so a token sees the same ones whether they came in its own pass or in an earlier one.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import attention
from spec_plugins.kernels.blocks import Block, CacheLayout, Chunk, chunks
from spec_plugins.kernels.decoder_weights import DecoderWeights, Layer, Linear, Norm
from spec_plugins.kernels.layer_calls import LayerCalls
from spec_plugins.kernels.operands import Operand, Strided, require
from spec_plugins.kernels.program import Call, Count, Program

MAX_TOKENS = 256  # that go through the layers together

Rotations = dict[tuple[str, ...], tuple[Tensor, Tensor]]  # cosines and sines [tokens, width], by a layer's `rope`


class LayerCache(NamedTuple):
    keys: Tensor  # [rows, key heads, capacity, head size]
    values: Tensor
    start: int  # the position at index 0


class Decoder:
    """For one thread at a time. It raises `LayoutError`, before any native code runs, for tensors that do not fit."""

    def __init__(self, traits: ModelTraits) -> None:
        self.weights, self._inner, self._dtype = DecoderWeights(traits), traits.model.model, traits.model.dtype
        self._ropes = {layer.rope for layer in self.weights.layers if layer.rope is not None}
        self._pass: _Pass | None = None

    @property
    def kv_shapes(self) -> list[tuple[int, int, torch.dtype]]:
        """The key heads, head size and dtype of each layer's cache."""
        return [(each.qkv[1].weight.N // each.head_size, each.head_size, self._dtype) for each in self.weights.layers]

    def embed(self, ids: Tensor) -> Tensor:
        return self._inner.embed_tokens(ids)

    def __call__(
        self,
        embeddings: Tensor,
        position_ids: Tensor,
        blocks: Sequence[Block],
        caches: Sequence[LayerCache],
        outputs: Sequence[int],
        taps: Sequence[int] = (),
    ) -> tuple[Tensor, list[Tensor]]:
        """Cache the `blocks`, whose tokens lie end to end in `embeddings` [tokens, width] and `position_ids` [tokens].

        Return the logits after the tokens at the ascending indices `outputs`, and for each of `taps`, which are
        numbered as in transformers, the hidden states of all tokens. `position_ids` may go on with those of idle rows.
        """
        depth, hidden = len(self.weights.layers), embeddings.to(torch.float32, copy=True)
        taps = [range(depth + 1)[tap] for tap in taps]
        states = {tap: torch.empty_like(embeddings) for tap in taps if tap < depth}
        # Some kinds of RoPE take their frequencies from the last position of the whole pass.
        rotations = {rope: self._inner.rotary_emb(hidden, position_ids[None], *rope) for rope in self._ropes}
        rotations = {rope: (cos[0], sin[0]) for rope, (cos, sin) in rotations.items()}
        if self._pass is None or not self._pass.serves(caches, list(states)):
            self._pass = None  # frees the buffers first
            self._pass = _Pass(self.weights, caches, rotations, list(states))
        start = 0
        for chunk in chunks(blocks, MAX_TOKENS):
            part = slice(start, start := start + sum(len(positions) for _, positions in chunk))
            needs_output = depth in taps or any(part.start <= index < part.stop for index in outputs)
            self._pass.run(chunk, part, hidden, rotations, states, needs_output)
        final = hidden if len(outputs) == len(hidden) else hidden[list(outputs)]
        if depth in taps:
            states[depth] = self._final(hidden, None).to(embeddings.dtype)
        logits = self._final(final, self.weights.head)
        if cap := self.weights.logit_cap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits, [states[tap] for tap in taps]

    def release(self) -> None:
        """Let go of the last pass's cache."""
        self._pass = None

    def _final(self, hidden: Tensor, head: Linear | None) -> Tensor:
        """Apply the last norm, and then `head`, if there is one."""
        normed, packed, tokens = torch.empty_like(hidden), torch.empty_like(hidden), Count(len(hidden))
        result = normed if head is None else hidden.new_empty((len(hidden), head.weight.N))
        if len(hidden):
            ops, x = LayerCalls(_lanes(self.weights), tokens), Operand(normed)
            calls = [ops.norm(Operand(hidden), *self.weights.norm, x)]
            calls += _products(ops, tokens, x, Operand(packed), [(head, Operand(result))] if head else [])
            Program(calls).run()
        return result


class _Pass:
    """The program for the layers on one cache, with its buffers."""

    def __init__(
        self, weights: DecoderWeights, caches: Sequence[LayerCache], rotations: Rotations, taps: list[int]
    ) -> None:
        require(len(caches) >= len(weights.layers), "keys and values for each layer")
        width, self._caches, self._tokens = weights.head.weight.K, list(caches), Count(MAX_TOKENS)
        self._activation, self._ops = weights.activation, LayerCalls(_lanes(weights, rotations), self._tokens)
        widest = max(width, *(each.weight.N for layer in weights.layers for each in (*layer.qkv, *layer.gate_up)))
        self._normed, self._packed, *self._results = map(Operand, _buffer(5, MAX_TOKENS * widest))
        self._hidden, self._taps = _buffer(MAX_TOKENS, width), {tap: _buffer(MAX_TOKENS, width) for tap in taps}
        self._rotations = {rope: _buffer(2, MAX_TOKENS, cos.shape[-1]) for rope, (cos, _) in rotations.items()}
        self._layouts: dict[tuple[int, int, int, int | None], CacheLayout] = {}
        self._spans: dict[tuple[int, int], attention.Spans] = {}
        self._scratch_bytes = 0

        calls: list[Call] = []
        hidden = Operand(self._hidden)
        for index, (layer, cache) in enumerate(zip(weights.layers, caches, strict=False)):
            calls += [self._ops.elementwise("copy", hidden, Operand(self._taps[index]))] if index in taps else []
            *caching, attend = self._attention(layer, hidden, cache)
            rest = [attend, *self._after_attention(layer, hidden)]
            calls += caching + rest
        self._program, self._num_after_caching = Program(calls, self._scratch_bytes), len(rest)

    def serves(self, caches: Sequence[LayerCache], taps: list[int]) -> bool:
        pairs = zip(caches, self._caches, strict=False)
        same = all(new.keys is old.keys and new.values is old.values for new, old in pairs)
        return same and len(caches) == len(self._caches) and taps == list(self._taps)

    def run(
        self, chunk: Chunk, part: slice, hidden: Tensor, rotations: Rotations, states: dict[int, Tensor], whole: bool
    ) -> None:
        """Run the `part` of `hidden` in place, and fill that of `states`.

        Unless `whole`, it stops once the last layer has written its keys and values.
        """
        self._tokens.set(count := part.stop - part.start)
        for layout in self._layouts.values():
            layout.assign(chunk)
        for spans in self._spans.values():
            spans.assign((block.row, len(positions)) for block, positions in chunk)
        for rope, (cos, sin) in rotations.items():
            self._rotations[rope][0, :count], self._rotations[rope][1, :count] = cos[part], sin[part]
        self._hidden[:count] = hidden[part]
        self._program.run(skip_last=0 if whole else self._num_after_caching)
        hidden[part] = self._hidden[:count]
        for tap, buffer in self._taps.items():
            states[tap][part] = buffer[:count]

    def _attention(self, layer: Layer, hidden: Operand, cache: LayerCache) -> Iterator[Call]:
        """Leave the heads' results where the queries were, in the first of `_results`."""
        ops, size, outputs = self._ops, layer.head_size, self._outputs(layer.qkv)
        yield from self._normed_products(hidden, layer.attention_norms[0], layer.qkv, outputs)
        require(not any(each.shape[1] % size for each in outputs) and cache.keys.dim() == 4, "whole attention heads")
        queries, keys, values = (each.view(MAX_TOKENS, each.shape[1] // size, size) for each in outputs)
        for heads, norm in zip((queries, keys), layer.head_norms, strict=False):
            yield ops.norm(heads, *norm, heads)
        for heads in (queries, keys) if layer.rope is not None else ():
            yield ops.rotate(heads, *map(Operand, self._rotations[layer.rope or ()]))

        rows, _, capacity, _ = cache.keys.shape
        if (key := (rows, capacity, cache.start, layer.window)) not in self._layouts:
            self._layouts[key] = CacheLayout(MAX_TOKENS, *key)
        if (shape := (rows, max(1, queries.shape[1] // keys.shape[1]))) not in self._spans:
            self._spans[shape] = attention.Spans(MAX_TOKENS, *shape)
        layout, spans = self._layouts[key], self._spans[shape]
        self._scratch_bytes = max(self._scratch_bytes, spans.scratch_bytes(capacity, size))
        yield ops.write_cache(keys, Operand(cache.keys), layout.slots)
        yield ops.write_cache(values, Operand(cache.values), layout.slots)
        stored, mask = (Strided(cache.keys), Strided(cache.values)), layout.mask(queries.shape[1])
        yield attention.attend(queries, stored, mask, spans, layout.length, *layer.scales)

    def _after_attention(self, layer: Layer, hidden: Operand) -> Iterator[Call]:
        yield from self._add_residual(hidden, self._outputs(layer.qkv)[0], layer.out, layer.attention_norms[1:])
        gate, up = self._outputs(layer.gate_up)
        yield from self._normed_products(hidden, layer.mlp_norms[0], layer.gate_up, [gate, up])
        yield self._ops.elementwise(self._activation, gate, up)
        yield from self._add_residual(hidden, gate, layer.down, layer.mlp_norms[1:])

    def _outputs(self, linears: Sequence[Linear]) -> list[Operand]:
        return [buffer.view(MAX_TOKENS, each.weight.N) for buffer, each in zip(self._results, linears, strict=False)]

    def _normed_products(
        self, x: Operand, norm: Norm, linears: Sequence[Linear], outputs: Sequence[Operand]
    ) -> Iterator[Call]:
        yield self._ops.norm(x, *norm, normed := self._normed.view(*x.shape))
        yield from _products(self._ops, self._tokens, normed, self._packed, list(zip(linears, outputs, strict=True)))

    def _add_residual(self, hidden: Operand, x: Operand, linear: Linear, norms: Sequence[Norm]) -> Iterator[Call]:
        update = self._normed.view(*hidden.shape)
        yield from _products(self._ops, self._tokens, x, self._packed, [(linear, update)])
        yield from (self._ops.norm(update, *norm, update) for norm in norms)
        yield self._ops.add(hidden, update)


def _products(
    ops: LayerCalls, tokens: Count, x: Operand, buffer: Operand, outputs: Sequence[tuple[Linear, Operand]]
) -> Iterator[Call]:
    """Run each linear layer on `x`, into its output."""
    packed, packing = buffer.view(*x.shape), None
    for (weight, bias), y in outputs:
        if packing != (packing := weight.packing):
            yield weight.pack(x, packed, tokens)
        yield weight.product(packed, y, tokens)
        if bias is not None:
            yield ops.add(y, bias)


def _lanes(weights: DecoderWeights, rotations: Rotations | None = None) -> int:
    halves = (cos.shape[-1] // 2 for cos, _ in (rotations or {}).values())
    return attention.lanes_for(*{layer.head_size for layer in weights.layers}, *halves)


def _buffer(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")
