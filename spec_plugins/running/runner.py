"""One pass of a model over a block of tokens for each row. Target and draft use the same runner."""

import copy
import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from spec_plugins import compat, traits
from spec_plugins.config import Kernels
from spec_plugins.errors import UnsupportedError
from spec_plugins.kernels.outliers import has_llm_int8
from spec_plugins.kernels.routing import routed
from spec_plugins.kernels.stepwise import as_steps
from spec_plugins.running import caches, masks
from spec_plugins.running.positions import Positions


class BlockError(UnsupportedError):
    """A model cannot read a block: it returned logits of the wrong shape, or it is a draft and has failed."""


def check_logits(model: Any, logits: Tensor, ids: Tensor, kept: int) -> Tensor:
    """Return `logits`, which must cover every row of `ids`, at all of its positions or at the last `kept`."""
    rows, width = ids.shape
    if logits.shape[:-1] not in ((rows, width), (rows, kept)):
        name = type(model).__name__
        raise BlockError(f"{name} returned logits of shape {list(logits.shape)} for tokens of shape {[rows, width]}.")
    return logits


class Runner:
    """A model, its cache, and its other `inputs`, among which is the whole that the cache is part of."""

    def __init__(
        self,
        model: Any,
        kernels: Kernels,
        cache: caches.WorkingCache,
        inputs: dict[str, Any],
        positions: Positions,
        stepwise: bool = False,
    ) -> None:
        """`stepwise` makes an LLM.int8 model's block equal its single steps, which only a target needs."""
        self.cache = cache
        self._stepwise = stepwise and has_llm_int8(model)
        self._model, self._kernels, self._positions = model, kernels, positions
        self._inputs = inputs | traits.without_losses(model, inputs)
        self._routed = routed(model, kernels)
        self._device = traits.input_device(model)
        self._keeps_some_logits = compat.keeps_some_logits(model)
        self._gaps_allowed_up_to = min(traits.ignores_gaps_up_to(model), caches.shortest_window(model) or sys.maxsize)

    def extend(self, blocks: Sequence[Sequence[int]], keep: int) -> list[Tensor]:
        """Read a block for each row, and return each row's logits after its last `keep` tokens: [keep, vocab]."""
        counts = [len(block) for block in blocks]
        ids, shifts, placed = self._lay_out(blocks, list(map(range, counts)))
        width, inputs = max(counts), self._inputs | placed
        inputs[compat.CACHE_KEY] = caches.within(inputs[compat.CACHE_KEY], self.cache)
        kept = width - min(max(0, count - keep) for count in counts if count) if keep else 1
        with self.cache.reading(counts, max(keep, 1), shifts), self._routed(), as_steps(ids.numel(), self._stepwise):
            prepared = self._model.prepare_inputs_for_generation(ids, next_sequence_length=width, **inputs)
            if self._keeps_some_logits:  # set last, since some models put in a number of their own
                prepared["logits_to_keep"] = kept
            logits = check_logits(self._model, self._model(**prepared, return_dict=True).logits, ids, kept)
        skipped = width - logits.shape[1]
        return [
            logits[row, max(0, count - keep) - skipped : count - skipped] if count and keep else logits[row, :0]
            for row, count in enumerate(counts)
        ]

    def extend_trees(self, blocks: Sequence[Sequence[int]], parents: Sequence[Sequence[int]]) -> list[Tensor]:
        """`extend` for tokens that each follow an earlier one of their block. It keeps all logits."""
        counts, end = [len(block) for block in blocks], max(self.cache.lengths)
        ids, shifts, inputs = self._lay_out(blocks, list(map(_depths, parents)))
        given = inputs["attention_mask"]
        visible = ids.new_ones((len(ids), end)) if given is None else given[:, :end].to(ids.device)
        unseen, distance = masks.of_trees(parents, visible != 0)
        with self.cache.reading(counts, max(counts), shifts), self._routed():
            firsts = masks.first_columns(self._model, self.cache.cache.layers)
            inputs["attention_mask"] = masks.by_layer(self._reach, unseen, distance, self._model.dtype, firsts)
            inputs[compat.CACHE_KEY] = self.cache.cache
            inputs |= traits.without_losses(self._model, self._inputs)
            outputs = self._model(input_ids=ids, **inputs, use_cache=True, return_dict=True)
            logits = check_logits(self._model, outputs.logits, ids, ids.shape[1])
        return [row[:count] for row, count in zip(logits, counts, strict=True)]

    def prepare(self, width: int) -> bool:
        """Get ready to `read` a block of this width with static shapes. False if that cannot be done."""
        return False

    def read(self, ids: Tensor, counts: Sequence[int]) -> Tensor:
        """`extend` for ids that are on the device, after `prepare`."""
        raise NotImplementedError

    def close(self) -> None:
        """Give up what other calls can use."""

    def fork_parts(self) -> tuple[caches.WorkingCache, dict[str, Any], Positions]:
        """For a runner that starts from all that this one has read."""
        return self.cache.fork(), self._inputs, self._positions

    def fork(self, model: Any) -> "Runner":
        """Such a runner of the same kind, for `model`, a copy of this one's."""
        forked = copy.copy(self)
        forked.cache, forked._model, forked._routed = self.cache.fork(), model, routed(model, self._kernels)
        forked._stepwise, forked._inputs = False, self._fork_inputs
        return forked

    @cached_property
    def _fork_inputs(self) -> dict[str, Any]:
        """A copy does not run in the autocast that may be wrapped around the target's `forward`."""
        whole = caches.with_cross_attention_in(self._inputs[compat.CACHE_KEY], self._model.dtype)
        return self._inputs | {compat.CACHE_KEY: whole}

    @cached_property
    def _reach(self) -> masks.Reach:
        return masks.windows(self._model)

    def _lay_out(
        self, blocks: Sequence[Sequence[int]], depths: Sequence[Sequence[int]]
    ) -> tuple[Tensor, Tensor | None, dict[str, Any]]:
        """The ids with their filler, how far right each row is to be shown, and the inputs that place them."""
        lengths, width = self.cache.lengths, max(map(len, blocks))
        shifts = None
        if min(lengths) < max(lengths) and max(lengths) + width > self._gaps_allowed_up_to:
            shifts = max(lengths) - torch.tensor(lengths, device=self._device)
        ids = torch.tensor([[*block, *[0] * (width - len(block))] for block in blocks], device=self._device)
        return ids, shifts, self._positions.of_block(lengths, depths, shifts, self._device)


def _depths(parents: Sequence[int]) -> list[int]:
    depths: list[int] = []
    for parent in parents:
        depths.append(depths[parent] + 1 if depths else 0)
    return depths
