"""A whole pass of a quantized Llama-style model as one native program, with no Python between its layers."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spec_plugins.kernels import native
from spec_plugins.kernels.formats import GROUP, MAX_ROWS
from spec_plugins.kernels.layer_calls import LayerCalls, Slots
from spec_plugins.kernels.operands import Operand, require
from spec_plugins.kernels.quantized import NativeLinear

_FAMILIES = {f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Qwen2", "Qwen3")}
_PROJECTIONS = 7  # in a layer

KVBuffers = Sequence[tuple[Tensor, ...]]  # each layer's keys and values, [rows, heads, capacity, size]


def supports(model: Any) -> bool:
    """Whether `Decoder` computes what `model` does. Its operators check the tensors' layouts themselves."""
    kind, config = type(model), model.config
    if kind.__name__ not in _FAMILIES or not kind.__module__.startswith("transformers.") or native.cpu() is None:
        return False
    if not all(type(module).__module__.startswith(("transformers.", "torch.")) for module in _containers(model)):
        return False
    linears = [module for module in model.modules() if hasattr(module, "in_features")]
    if len(linears) != _PROJECTIONS * len(model.model.layers) + 1 or type(model.lm_head) is not NativeLinear:
        return False
    if not all(type(each) is NativeLinear and each.bits == model.lm_head.bits for each in linears):
        return False
    floats = all(each.dtype == torch.float32 and each.is_cpu for each in model.parameters())
    return floats and config.hidden_act == "silu" and bool(model.model.layers) and _head_size(model) % GROUP == 0


class _Linear(NamedTuple):
    codes: Operand
    scales: Operand
    bias: Operand | None


class Decoder:
    """For one thread at a time, since it owns the buffers of a pass of up to `MAX_ROWS` tokens.

    It raises `LayoutError`, before any native code runs, if the tensors of the model or the cache do not fit together.
    """

    def __init__(self, model: Any) -> None:
        self._inner, self._size = model.model, _head_size(model)
        self._kernel = native.kernel(model.lm_head.format)
        self._calls = LayerCalls(self._size, model.config.rms_norm_eps)
        self._layers = [_weights(layer) for layer in self._inner.layers]
        self._norm, self._head = Operand(self._inner.norm.weight), _linear(model.lm_head)
        self._width = self._inner.embed_tokens.weight.shape[1]
        linears = (each for layer in self._layers for each in layer.values() if isinstance(each, _Linear))
        widest = max(self._width, *(each.codes.shape[0] for each in linears))
        self._buffers = torch.empty((8, MAX_ROWS * widest), dtype=torch.float32, device="cpu")
        self._hidden, self._cos, self._sin, self._normed, self._packed, *self._results = map(Operand, self._buffers)
        self._programs: dict[int, tuple[native.Program, Slots]] = {}  # by the number of tokens
        self._kv_buffers: list[Tensor] = []  # those that the programs were built for

    def __call__(
        self, ids: Tensor, positions: Tensor, slot_mapping: Tensor, kv_buffers: KVBuffers, num_logits: int
    ) -> Tensor:
        """Return the logits after each of the last `num_logits` of `ids`. `slot_mapping` is as in `Slots`."""
        program, slots = self._program(len(ids), kv_buffers)
        hidden = self._inner.embed_tokens.weight[ids]
        cos, sin = self._inner.rotary_emb(hidden, positions[None])
        require(cos.shape[-1] == sin.shape[-1] == self._size, "rotary embeddings over the whole head")
        for buffer, source in zip(self._buffers, (hidden, cos, sin), strict=False):
            buffer[: source.numel()] = source.flatten()
        slots.assign(slot_mapping)
        program.run()
        logits = hidden.new_empty((num_logits, self._head.codes.shape[0]))
        if num_logits:
            last = self._hidden.view(num_logits, self._width, start=(len(ids) - num_logits) * self._width)
            native.Program(self._normed_products(last, self._norm, [self._head], [Operand(logits)])).run()
        return logits

    def _program(self, tokens: int, kv_buffers: KVBuffers) -> tuple[native.Program, Slots]:
        if list(map(id, chain(*kv_buffers))) != list(map(id, self._kv_buffers)):
            self._kv_buffers, self._programs = list(chain(*kv_buffers)), {}
        if tokens not in self._programs:
            require(len(kv_buffers) == len(self._layers), "keys and values for each layer")
            cache = [list(map(Operand, pair)) for pair in kv_buffers]
            rows, _, capacity, _ = cache[0][0].sizes(4)
            slots = Slots(tokens, rows, capacity)
            layers = (self._layer(weights, pair, slots) for weights, pair in zip(self._layers, cache, strict=True))
            self._programs[tokens] = native.Program(chain.from_iterable(layers)), slots
        return self._programs[tokens]

    def _layer(self, weights: dict[str, Any], cache: Sequence[Operand], slots: Slots) -> Iterator[native.Call]:
        calls, tokens, size = self._calls, slots.tokens, self._size
        hidden, cos, sin = (
            self._hidden.view(tokens, self._width),
            self._cos.view(tokens, size),
            self._sin.view(tokens, size),
        )
        update = self._results[1].view(tokens, self._width)

        projections = [weights[name] for name in ("q_proj", "k_proj", "v_proj")]
        outputs = self._outputs(projections, tokens)
        yield from self._normed_products(hidden, weights["input_layernorm"], projections, outputs)
        require(not any(each.shape[1] % size for each in outputs), "whole attention heads")
        queries, keys, values = (each.view(tokens, each.shape[1] // size, size) for each in outputs)
        for name, heads in (("q_norm", queries), ("k_norm", keys)):
            if name in weights:
                flat = heads.view(tokens * heads.shape[1], size)
                yield calls.norm(flat, weights[name], flat)
            yield calls.rotate(heads, cos, sin)
        yield calls.write_cache(keys, cache[0], slots)
        yield calls.write_cache(values, cache[1], slots)
        yield calls.attend(queries, cache[0], cache[1], slots)
        yield from self._products(outputs[0], [weights["o_proj"]], [update])
        yield calls.add(hidden, update)

        projections = [weights["gate_proj"], weights["up_proj"]]
        gate, up = self._outputs(projections, tokens)
        yield from self._normed_products(hidden, weights["post_attention_layernorm"], projections, [gate, up])
        yield calls.gate(gate, up)
        yield from self._products(gate, [weights["down_proj"]], [update])
        yield calls.add(hidden, update)

    def _outputs(self, linears: Sequence[_Linear], tokens: int) -> list[Operand]:
        return [buffer.view(tokens, each.codes.shape[0]) for buffer, each in zip(self._results, linears, strict=False)]

    def _normed_products(
        self, x: Operand, norm: Operand, linears: Sequence[_Linear], outputs: Sequence[Operand]
    ) -> Iterator[native.Call]:
        normed = self._normed.view(*x.shape)
        yield self._calls.norm(x, norm, normed)
        yield from self._products(normed, linears, outputs)

    def _products(self, x: Operand, linears: Sequence[_Linear], outputs: Sequence[Operand]) -> Iterator[native.Call]:
        """Run each of `linears` on `x`, into its output."""
        packed = self._packed.view(*x.shape)
        yield self._kernel.pack(x, packed)
        for (codes, scales, bias), y in zip(linears, outputs, strict=True):
            yield self._kernel.product(packed, codes, scales, y)
            if bias is not None:
                yield self._calls.add(y, bias)


def _weights(layer: Any) -> dict[str, Any]:
    """Return the operands of a layer's products and norms, by the name of their module."""
    modules = {path.rpartition(".")[2]: module for path, module in layer.named_modules()}
    norms = {
        name: Operand(getattr(module, "weight", None)) for name, module in modules.items() if name.endswith("norm")
    }
    return norms | {name: _linear(module) for name, module in modules.items() if type(module) is NativeLinear}


def _linear(layer: Any) -> _Linear:
    return _Linear(Operand(layer.codes), Operand(layer.scales), None if layer.bias is None else Operand(layer.bias))


def _containers(model: Any) -> Iterator[Any]:
    return (module for module in model.modules() if type(module) is not NativeLinear)


def _head_size(model: Any) -> int:
    return getattr(getattr(model.model.layers[0], "self_attn", None), "head_dim", 1)
