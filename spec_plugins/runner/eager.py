"""The runner that calls the model's own `forward`. It takes every pass."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from spec_plugins.config import Kernels
from spec_plugins.hf import caches, compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.routing import routed
from spec_plugins.quantization.stepwise import as_steps
from spec_plugins.runner import masks
from spec_plugins.runner.interface import ForwardBatch, ForwardOutput, checked_outputs
from spec_plugins.runner.sparse_ties import ties_as_in_steps
from spec_plugins.runner.state import DecoderState
from spec_plugins.utils.transfers import pad_tokens, to_device, upload


class EagerRunner:
    def __init__(self, traits: ModelTraits, state: DecoderState, kernels: Kernels, is_target: bool = False) -> None:
        self.state = state
        self.cache = state.cache
        self._traits = traits
        self._model = traits.model
        self._kernels = kernels
        self._routed = routed(traits, kernels)
        self._stepwise = is_target and traits.has_llm_int8  # a draft's block need not equal its single steps
        self._group_sizes = traits.index_group_sizes if is_target else ()
        self._options = traits.without_losses(state.model_kwargs)
        self._keeps_some_logits = compat.keeps_some_logits(traits.model)

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        cache = self.state.cache
        device = self._traits.input_device
        query_len = batch.query_len
        slots = list(cache.lengths)
        lengths = list(cache.lengths.values())
        blocks = [batch.tokens.get(slot, ()) for slot in slots]
        ids = pad_tokens(blocks, query_len, 0, device)
        shifts = None
        if min(lengths) < max(lengths) and max(lengths) + query_len > self._traits.max_length_with_gaps:
            shifts = upload([max(lengths) - length for length in lengths], device)
        inputs = self.state.positions.for_block(lengths, list(map(batch.depths, slots)), shifts, device)
        inputs[compat.CACHE_KEY] = caches.replace_self_attention(
            self.state.model_kwargs[compat.CACHE_KEY], cache.hf_cache
        )
        inputs |= self._options | (self._traits.hidden_state_kwargs if batch.layers else {})
        num_logits = max(1, query_len - min(map(batch.first_output, batch.tokens))) if batch.num_logits != 0 else 1
        num_undoable = query_len if batch.num_logits is None else max(1, batch.num_logits)
        ties = ties_as_in_steps(self._group_sizes, max(lengths), ids)

        with cache.append(list(map(len, blocks)), num_undoable, shifts):
            with self._routed(), as_steps(ids.numel(), self._stepwise), ties:
                inputs = self._for_trees(batch, ids, inputs) if batch.parents else self._for_chains(ids, inputs)
                if self._keeps_some_logits:  # set last, since some models put in a number of their own
                    inputs["logits_to_keep"] = num_logits
                outputs = self._model(**inputs, return_dict=True)
            logits, *states = checked_outputs(self._model, outputs, ids, num_logits, batch.layers)
        return ForwardOutput.from_padded(batch, slots, logits, states, skipped=query_len - logits.shape[1])

    def fork(self, traits: ModelTraits) -> "EagerRunner":
        return EagerRunner(traits, self.state.fork(traits.dtype), self._kernels)

    def close(self) -> None:
        """It holds nothing that another call can use."""

    def _for_chains(self, ids: Tensor, inputs: dict[str, Any]) -> dict[str, Any]:
        """Let the model prepare its inputs, as it does in plain decoding."""
        model_kwargs = self.state.model_kwargs | inputs
        return self._model.prepare_inputs_for_generation(ids, next_sequence_length=ids.shape[1], **model_kwargs)

    def _for_trees(self, batch: ForwardBatch, ids: Tensor, inputs: dict[str, Any]) -> dict[str, Any]:
        """Replace the 2D mask with a 4D one. The cache writes every row's block after the longest row."""
        cache = self.state.cache
        (rows, query_len) = ids.shape
        end = cache.max_length
        mask = inputs["attention_mask"]
        visible = F.pad(ids.new_ones((rows, end)), (0, query_len)) if mask is None else mask
        ancestors = to_device(batch.ancestor_table(list(cache.lengths), query_len), ids.device)
        first_keys = masks.first_keys(self._traits, cache.hf_cache.layers)
        starts = ids.new_full((rows, 1), end)
        windows = self._traits.mask_windows
        mask = masks.tree_mask(visible != 0, starts, ancestors, windows, self._traits.dtype, first_keys)
        return inputs | {"input_ids": ids, "attention_mask": mask, "use_cache": True}
