"""Compare each kind of pass that speculation makes with plain decoding's single steps, through `Target` itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from spec_plugins import compat, costs, coupling, traits
from spec_plugins.config import Engine
from spec_plugins.errors import describe
from spec_plugins.kernels.weights import quantized_bits
from spec_plugins.probe import code, samples
from spec_plugins.running import caches
from spec_plugins.running.paths import Runners
from spec_plugins.running.ranks import Ranks
from spec_plugins.running.runner import BlockError
from spec_plugins.running.target import Target, Verdict
from spec_plugins.running.workspaces import Pool
from spec_plugins.stats import Speculation

WIDE = 32  # the longest block of `draft_tokens="auto"`
STEPS = 3

# The distance between two vectors of logits that rounding may explain: a share of their spread, and one of their norm.
_FLOAT32_TOLERANCE, _ROUGH_TOLERANCE = (2e-3, 1e-5), (0.1, 1e-2)
_EARLY_TOLERANCE = 0.0, 0.025


class _Mismatch(Exception):
    pass


class Trial:
    """One model on one sample. It starts with the single steps, and raises whatever they raise."""

    def __init__(self, model: Any, engine: Engine, sample: samples.Sample, max_length: int, seed: int) -> None:
        """No pass goes past `max_length` positions."""
        self._model, self._engine, self._sample, self._rows = model, engine, sample, len(sample.ids)
        self._text, self._junk = (samples.tokens(model, self._rows, WIDE, seed + each) for each in (1, 2))
        self._ranks, self._thorough = Ranks.of(model), not sample.is_long
        plain = self._start(Verdict(blocks="it is the reference"))
        affordable = costs.max_query_len(self._rows, traits.text_config(model).vocab_size)
        self._width = min(WIDE, max(2 * STEPS, affordable), max_length - int(plain.cache.get_seq_length()))
        steps = [self._score(plain, [[row[step]] for row in self._text]) for step in range(min(STEPS, self._width))]
        self._steps = torch.cat(steps, dim=1) if steps else torch.empty(0)  # [rows, steps, vocab]
        self._cache, self.is_rough = plain.cache, _is_rough(model, plain.cache)
        self._tolerance = _ROUGH_TOLERANCE if self.is_rough else _FLOAT32_TOLERANCE

    def verdict(self) -> Verdict:
        target = self._start(Verdict())
        if cause := _failure(self._check_blocks, target, "a block"):
            return Verdict(blocks=cause)
        may_hide_a_fault = self._thorough and self.is_rough and code.is_custom(self._model, self._model)
        if may_hide_a_fault and (cause := _failure(self._check_early_layers, self._start(Verdict()), "a block")):
            return Verdict(blocks=cause)
        is_free = self._width >= 2 * STEPS and target.allows_ragged_rows(2 * STEPS)
        ragged = (
            _failure(self._check_ragged_rows, target, "rows of two lengths") if is_free and self._rows > 1 else None
        )
        if self._engine.is_static:
            static = _failure(self._check_blocks, self._start(Verdict(), static=True), "a block of static shape")
            return Verdict(ragged_rows=ragged, static_shapes=static)
        takes_trees = is_free and not ragged and not target.tree_obstacle(2 * STEPS)
        return Verdict(ragged_rows=ragged, trees=_failure(self._check_tree, target, "a tree") if takes_trees else None)

    def _check_blocks(self, target: Target, what: str) -> None:
        width = min(self._width, target.room)
        if (count := min(STEPS, width)) < 2:
            return
        block = self._score(target, [row[:count] for row in self._text])
        self._compare(block, self._steps[:, :count], f"it gives {what} other logits than single steps")
        if not self._thorough:  # the rest does not depend on the length of the cache
            return

        # The shapes are the same, and so is the rounding, unless a router groups the tokens.
        target.rewind([0] * self._rows, floor=0)
        other = self._score(target, [[row[0], *junk[1:count]] for row, junk in self._pairs()])
        cause = f"its logits in {what} depend on later tokens, or on refused ones"
        self._compare(
            other[:, :1], block[:, :1], cause, None if traits.has_experts(self._model) else _FLOAT32_TOLERANCE
        )

        target.rewind([1] * self._rows, floor=0)
        wide = self._score(target, [row[1:width] for row in self._text])
        cause = f"after a rollback, it gives {what} other logits than single steps"
        self._compare(wide[:, : count - 1], self._steps[:, 1:count], cause)
        target.rewind([width - 1] * self._rows, floor=0)
        self._compare(wide[:, -1:], self._score(target, [row[width - 1 : width] for row in self._text]), cause)

    def _check_early_layers(self, target: Target, what: str) -> None:
        """Rounding builds up with depth, so the first layers' cached values show a fault that the logits would hide."""
        if min(self._width, target.room) >= STEPS:
            self._score(target, [row[:STEPS] for row in self._text])
            target.close(STEPS)
            for ours, plain in zip(*map(_early_values, (target.cache, self._cache)), strict=True):
                self._compare(ours, plain, f"it caches other values in {what} than in single steps", _EARLY_TOLERANCE)

    def _check_ragged_rows(self, target: Target, what: str) -> None:
        """Let the first row run ahead, which leaves the others a gap in the cache."""
        target.rewind([STEPS, *[1] * (self._rows - 1)], floor=0)
        logits = self._score(target, [row[1:STEPS] for row in self._text])
        self._compare(logits[1:], self._steps[1:, 1:], f"it gives {what} other logits than single steps")

    def _check_tree(self, target: Target, what: str) -> None:
        """Give the second token a sibling before it, keep the path, and read the third."""
        target.rewind([0] * self._rows, floor=0)
        tree = self._score(target, [[row[0], junk[1], row[1]] for row, junk in self._pairs()], parents=[-1, 0, 0])
        target.keep(dict.fromkeys(range(self._rows), (0, 2)))
        target.rewind([2] * self._rows, floor=0)
        logits = torch.cat([tree[:, ::2], self._score(target, [row[2:3] for row in self._text])], dim=1)
        self._compare(logits, self._steps, f"it gives {what} other logits than single steps")

    def _start(self, verdict: Verdict, static: bool = False) -> Target:
        runners = Runners(Engine(kernels="off", trees=self._engine.trees, static=static), Pool, Speculation())
        target = Target(self._model, runners, self._sample.own_inputs(), True, verdict)
        target.read_prompt(self._sample.ids, self._sample.generation_config)
        target.begin(verdict)
        return target

    def _score(self, target: Target, blocks: Sequence[Sequence[int]], parents: Sequence[int] = ()) -> Tensor:
        return torch.stack(list(target.score(blocks, [parents] * self._rows)))

    def _pairs(self) -> list[tuple[list[int], list[int]]]:
        return list(zip(self._text, self._junk, strict=True))

    def _compare(
        self, logits: Tensor, expected: Tensor, cause: str, tolerance: tuple[float, float] | None = None
    ) -> None:
        """Both are [rows, positions, width]. A model may bar tokens with its lowest value, which is left out."""
        logits, expected = (each.float().masked_fill(~(each.abs() < 1e4), 0) for each in (logits, expected))
        spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
        of_spread, of_norm = tolerance or self._tolerance
        agrees = bool(((logits - expected).norm(dim=-1) <= of_spread * spread + of_norm * expected.norm(dim=-1)).all())
        if not (self._ranks.share(agrees) if self._ranks else agrees):
            raise _Mismatch(cause)


def _failure(check: Callable[[Target, str], None], target: Target, what: str) -> str | None:
    try:
        check(target, what)
    except (_Mismatch, BlockError) as error:
        return str(error).rstrip(".")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the model's own code, which single steps did not upset
        return f"it fails on {what} ({describe(error)})"
    return None


def _early_values(cache: Any) -> list[Tensor]:
    """Return what the first two layers hold of the last steps, each as [rows, steps, width]."""
    layers = filter(compat.holds_keys, caches.own_part(cache).layers[:2])
    return [layer.values[..., -STEPS:, :].transpose(1, -2).flatten(2) for layer in layers]


def _is_rough(model: Any, cache: Any) -> bool:
    """Whether the model computes in less than float32. Autocast inside its `forward` shows in the cache alone."""
    layers = filter(compat.holds_keys, getattr(caches.own_part(cache), "layers", ()))
    tensors = [*model.parameters(), *(layer.values for layer in layers)]
    device = traits.input_device(model)
    return (
        any(tensor.dtype not in (torch.float32, torch.float64) for tensor in tensors)
        or bool(quantized_bits(model) or coupling.suspects(model))
        or compat.is_autocast(device)
        or compat.rounds_float32_products(device)
    )
