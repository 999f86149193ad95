"""Draft with a Gemma 4 assistant model. The KV cache holds copies of the target's two shared layers."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from spec_plugins import Call, DraftRequest

from .cache import HeadCache, NativeCache
from .gemma4 import Gemma4Assistant
from .state import HeadState, Unread, additive, last_of

MAX_DEPTH = 8

Layers = Callable[[Tensor, Tensor], Tensor]  # from inputs [rows, 1, width] and lengths [rows, 1] to the last output


class Gemma4State(HeadState):
    expected_acceptance = 0.8

    def __init__(self, call: Call, assistant: Gemma4Assistant) -> None:
        self._assistant = assistant
        self._shared = assistant.shared_layers(call.target)
        self._target_like = torch.empty(0, dtype=call.target.dtype, device=call.device)
        shapes = [(*layer.kv_shape, assistant.model.dtype) for layer in self._shared for _ in range(2)]
        super().__init__(call, assistant.model, [*(layer.index for layer in self._shared), -1], shapes)
        self.cost = call.cost(assistant.model)

    def read(self, cache: HeadCache, unread: Unread) -> tuple[Tensor, ...]:
        """Return each row's length, its newest token, and the target's last hidden state."""
        *layer_inputs, last = unread.taps.chunk(len(self.target_layers), dim=-1)
        slots = cache.slots(unread.starts, last.shape[1])
        for index, (layer, hidden) in enumerate(zip(self._shared, layer_inputs, strict=True)):
            cache.write(index, slots, *layer(hidden.to(self._target_like), slots.to(self._target_like.device)))
        return unread.starts + unread.counts, last_of(unread.following, unread.counts), last_of(last, unread.counts)

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        cache, unread, by_row, rows = self.catch_up(requests, spare=0)
        # This pass is never captured: it runs the target's own modules, and a graph would miss a change to them.
        lengths, tokens, hidden = self.run_read(cache, unread)
        self.commit(requests)
        step = partial(self._step, self._layers_on(cache, requests))
        sampler = self.call.batch_sampler(by_row)
        for _ in range(MAX_DEPTH):
            if not sampler.wants_more():
                break
            logits, hidden = self.workspace.run("step", step, lengths, tokens, hidden)
            tokens = sampler.draw(logits)
        drafts = sampler.finish()[0]
        return [drafts[row] for row in rows]

    def _step(self, layers: Layers, lengths: Tensor, tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, and the next step's hidden state. The model's own `forward` would sync with the host."""
        model = self.head
        output = layers(model.pre_projection(self._assistant.step_input(tokens, hidden)), lengths[:, None])[:, 0]
        logits = model.lm_head(output) if model.masked_embedding is None else self._clustered_logits(output)
        return logits, model.post_projection(output)

    def _layers_on(self, cache: HeadCache, requests: Sequence[DraftRequest]) -> Layers:
        if isinstance(cache, NativeCache):
            return partial(self._native_layers, cache)
        # On the host, a window reads no more than it sees. A graph's shapes are fixed.
        shortest = 0 if self.call.on_device else min(self.contexts[request.row].num_cached for request in requests)
        states = {}
        for index, layer in enumerate(self._shared):
            states[layer.kind] = cache.read(index, max(0, shortest - self._assistant.reach.get(layer.kind, shortest)))
        return partial(self._own_layers, states, cache.capacity)

    def _native_layers(self, cache: NativeCache, inputs: Tensor, lengths: Tensor) -> Tensor:
        """The draft token writes no key, so it runs at the last cached slot, with the next position."""
        masks = [self._visible(layer.kind, lengths, 0, cache.capacity) for layer in self._shared]
        return cache.run(lengths - 1, inputs, lengths, masks)

    def _own_layers(
        self, states: dict[str, tuple[Tensor, Tensor]], capacity: int, inputs: Tensor, lengths: Tensor
    ) -> Tensor:
        masks = {
            kind: additive(self._visible(kind, lengths, capacity - keys.shape[2], capacity), inputs.dtype)
            for kind, (keys, _) in states.items()
        }
        options = {"attention_mask": masks, "position_ids": lengths, "shared_kv_states": states, "use_cache": False}
        return self.head.model(inputs_embeds=inputs, **options).last_hidden_state

    def _visible(self, kind: str, lengths: Tensor, start: int, stop: int) -> Tensor:
        """Return bools [rows, 1, the slots from `start` to `stop`], for `lengths` [rows, 1]."""
        distances = (lengths - torch.arange(start, stop, device=lengths.device))[:, None]
        return (distances > 0) & (distances <= self._assistant.reach.get(kind, stop))

    def _clustered_logits(self, output: Tensor) -> Tensor:
        """Score only the tokens of the likeliest clusters. The others get a logit just below all of those."""
        table = self.head.masked_embedding
        matrix = self.head.lm_head.weight
        clusters = table.centroids(output).topk(table.centroid_intermediate_top_k).indices
        tokens = table.token_ordering.long().view(table.num_centroids, -1)[clusters].flatten(1)
        scores = (matrix[tokens] @ output[..., None])[..., 0]
        return (scores.amin(1, keepdim=True) - 1).repeat(1, len(matrix)).scatter_(1, tokens, scores)
