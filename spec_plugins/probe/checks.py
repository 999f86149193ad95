"""Compare each kind of pass that speculation makes with plain decoding's single steps, through `RowBatch`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from spec_plugins.config import EngineConfig
from spec_plugins.errors import ForwardError, describe
from spec_plugins.hf import caches, code, compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.plan import Conditions, ExecutionPlan, Feature, Verdict
from spec_plugins.probe import samples
from spec_plugins.quantization import coupling
from spec_plugins.quantization.weights import quantized_bits
from spec_plugins.runner import costs
from spec_plugins.runner.factory import RunnerFactory
from spec_plugins.runner.interface import ForwardBatch
from spec_plugins.runner.prefill import Prefill, prefill
from spec_plugins.runner.ranks import Ranks
from spec_plugins.runner.static.context import StaticContext
from spec_plugins.runner.static.workspaces import WorkspacePool
from spec_plugins.stats import Speculation
from spec_plugins.target.row_batch import RowBatch

WIDE = 32  # the longest block of `draft_tokens="auto"`
STEPS = 3

# The distance between two vectors of logits that rounding may explain: a share of their spread, and one of their norm.
FLOAT32_TOLERANCE = (2e-3, 1e-5)
ROUGH_TOLERANCE = (0.1, 1e-2)
_EARLY_TOLERANCE = 0.0, 0.025


class _Mismatch(Exception):
    pass


class Trial:
    """One model on one sample. It starts with the single steps, and raises whatever they raise."""

    def __init__(self, model: Any, engine: EngineConfig, sample: samples.Sample, max_length: int, seed: int) -> None:
        """No pass goes past `max_length` positions."""
        self._traits = ModelTraits(model)
        self._engine = engine
        self._sample = sample
        self._rows = len(sample.ids)
        self._text, self._junk = (samples.tokens(model, self._rows, WIDE, seed + offset) for offset in (1, 2))
        self._ranks = Ranks.of(model)
        self._thorough = not sample.is_long
        plain, prefilled, _ = self._start(Verdict(blocks="it is the reference"))
        affordable = costs.max_query_len(self._rows, self._traits.config.vocab_size)
        self._width = min(WIDE, max(2 * STEPS, affordable), max_length - prefilled.length)
        steps = [self._forward(plain, [[row[step]] for row in self._text]) for step in range(min(STEPS, self._width))]
        self._steps = torch.cat(steps, dim=1) if steps else torch.empty(0)  # [rows, steps, vocab]
        self._cache = prefilled.model_kwargs[compat.CACHE_KEY]
        self.is_rough = _is_rough(self._traits, self._cache)
        self._tolerance = ROUGH_TOLERANCE if self.is_rough else FLOAT32_TOLERANCE

    def verdict(self) -> Verdict:
        target, _, plan = self._start(Verdict())
        if reason := _failure(self._check_blocks, target, "a block"):
            return Verdict(blocks=reason)
        may_hide_a_fault = self._thorough and self.is_rough and code.is_custom(self._traits.modules, self._traits.model)
        if may_hide_a_fault and (reason := _failure(self._check_early_layers, target, "a block")):
            return Verdict(blocks=reason)

        def check(feature: Feature, method: Callable[[RowBatch, str], None], on: RowBatch, what: str) -> Any:
            return _failure(method, on, what) if self._width >= 2 * STEPS and plan.allows(feature) else None

        is_batch = self._rows > 1
        if is_batch and self._traits.is_hybrid:
            target = self._after_one_block()
        ragged = check(Feature.RAGGED, self._check_ragged_rows, target, "rows of two lengths") if is_batch else None
        trees = None if ragged else check(Feature.TREES, self._check_tree, target, "a tree")
        static = None
        if self._engine.is_static_on(self._traits.input_device):
            static_target = self._start(Verdict(), static=True)[0]
            static = _failure(self._check_blocks, static_target, "a block of static shape")
            if is_batch and not (static or ragged):
                static = check(Feature.RAGGED, self._check_ragged_rows, static_target, "static rows of two lengths")
            if not (static or ragged or trees):
                static = check(Feature.TREES, self._check_tree, static_target, "a tree of static shape")
        changing = None
        if is_batch and self._thorough and not ragged:
            if trees or self._traits.is_hybrid:  # a check that fails may stop halfway
                target = self._after_one_block()
            changing = check(Feature.LEAVE, self._check_smaller_batch, target, "a batch that a row has left")
        chunks = _failure(self._check_chunks, target, "a prompt in two chunks") if self._traits.is_hybrid else None
        return Verdict(ragged_rows=ragged, changing_batch=changing, trees=trees, static_shapes=static, chunks=chunks)

    def _after_one_block(self) -> RowBatch:
        """Return a new batch, since recurrent states go back no further than their last pass."""
        target = self._start(Verdict())[0]
        self._forward(target, [row[: min(STEPS, self._width)] for row in self._text])
        return target

    def _check_chunks(self, _: RowBatch, what: str) -> None:
        """A prompt takes a parallel scan, which may ignore the state that it starts from."""
        first = prefill(self._traits, "off", self._sample.copy())
        ids = torch.cat([first.ids, first.ids.new_tensor([row[:STEPS] for row in self._text])], dim=1)
        model_kwargs = compat.continued(self._traits.model, first.model_kwargs, STEPS)
        model_kwargs.setdefault("attention_mask", torch.ones_like(ids))
        second = prefill(self._traits, "off", replace(self._sample, ids=ids, model_kwargs=model_kwargs))
        self._compare(second.logits, self._steps[:, -1], f"it gives {what} other logits than single steps")

    def _check_blocks(self, target: RowBatch, what: str) -> None:
        width = min(self._width, target.max_query_len)
        if (count := min(STEPS, width)) < 2:
            return
        block = self._forward(target, [row[:count] for row in self._text])
        self._compare(block, self._steps[:, :count], f"it gives {what} other logits than single steps")
        if not self._thorough:  # the rest does not depend on the length of the cache
            return

        # The shapes are the same, and so is the rounding, unless a router groups the tokens.
        self._truncate(target, 0)
        other = self._forward(target, [[row[0], *junk[1:count]] for row, junk in self._pairs()])
        cause = f"its logits in {what} depend on later tokens, or on rejected ones"
        self._compare(other[:, :1], block[:, :1], cause, None if self._traits.has_experts else FLOAT32_TOLERANCE)

        self._truncate(target, 1)
        wide = self._forward(target, [row[1:width] for row in self._text])
        cause = f"after a rollback, it gives {what} other logits than single steps"
        self._compare(wide[:, : count - 1], self._steps[:, 1:count], cause)
        self._truncate(target, width - 1)
        self._compare(wide[:, -1:], self._forward(target, [row[width - 1 : width] for row in self._text]), cause)

    def _check_early_layers(self, _: RowBatch, what: str) -> None:
        """Rounding builds up with depth, so the first layers' cached values show a fault that the logits would hide."""
        target, prefilled, _plan = self._start(Verdict())
        if min(self._width, target.max_query_len) >= STEPS:
            self._forward(target, [row[:STEPS] for row in self._text])
            target.close(STEPS)
            both = prefilled.model_kwargs[compat.CACHE_KEY], self._cache
            for ours, plain in zip(*map(_early_values, both), strict=True):
                self._compare(ours, plain, f"it caches other values in {what} than in single steps", _EARLY_TOLERANCE)

    def _check_ragged_rows(self, target: RowBatch, what: str) -> None:
        """Let the first row run ahead, which leaves the others a gap in the cache."""
        target.truncate({row: 1 if row else STEPS for row in range(self._rows)}, 0)
        logits = self._forward(target, [row[1:STEPS] for row in self._text])
        self._compare(logits[1:], self._steps[1:, 1:], f"it gives {what} other logits than single steps")

    def _check_tree(self, target: RowBatch, what: str) -> None:
        """Give the second token a sibling before it, commit the path, and read the third."""
        self._truncate(target, 0)
        tree = self._forward(target, [[row[0], junk[1], row[1]] for row, junk in self._pairs()], parents=[-1, 0, 0])
        target.commit_accepted_path(dict.fromkeys(range(self._rows), (0, 2)))
        logits = torch.cat([tree[:, ::2], self._forward(target, [row[2:3] for row in self._text])], dim=1)
        self._compare(logits, self._steps, f"it gives {what} other logits than single steps")

    def _check_smaller_batch(self, target: RowBatch, what: str) -> None:
        """Remove the first row, which gives every other row a new index."""
        self._truncate(target, 1)
        target.free([0])
        output = target.forward(ForwardBatch({row: self._text[row][1:2] for row in range(1, self._rows)}))
        logits = torch.stack([output.logits_of(row) for row in range(1, self._rows)])
        self._compare(logits, self._steps[1:, 1:2], f"it gives {what} other logits than the whole batch")

    def _start(self, verdict: Verdict, static: bool = False) -> tuple[RowBatch, Prefill, ExecutionPlan]:
        engine = EngineConfig(kernels="off", trees=self._engine.trees, static=static, auto_static=False)
        prefilled = prefill(self._traits, "off", self._sample.copy())
        known = prefilled.conditions(2 * STEPS)
        plan = ExecutionPlan.make(
            Conditions(**known, traits=self._traits, engine=engine, verdict=verdict, settings_by_request=True)
        )
        factory = RunnerFactory(StaticContext(engine, WorkspacePool(), Speculation()), self._traits)
        return RowBatch(range(self._rows), prefilled, plan, factory, returns_cache=True), prefilled, plan

    def _forward(self, target: RowBatch, blocks: Sequence[Sequence[int]], parents: Sequence[int] = ()) -> Tensor:
        trees = dict.fromkeys(range(self._rows), parents) if parents else {}
        output = target.forward(ForwardBatch(dict(enumerate(blocks)), trees))
        return torch.stack([output.logits_of(row) for row in range(self._rows)])

    def _truncate(self, target: RowBatch, length: int) -> None:
        target.truncate(dict.fromkeys(range(self._rows), length), 0)

    def _pairs(self) -> list[tuple[list[int], list[int]]]:
        return list(zip(self._text, self._junk, strict=True))

    def _compare(
        self, logits: Tensor, expected: Tensor, cause: str, tolerance: tuple[float, float] | None = None
    ) -> None:
        agrees = agree(logits, expected, tolerance or self._tolerance)
        if not (self._ranks.share(agrees) if self._ranks else agrees):
            raise _Mismatch(cause)


def agree(logits: Tensor, expected: Tensor, tolerance: tuple[float, float]) -> bool:
    """Both are [..., width]. A model may bar tokens with its lowest value, which is left out."""
    logits, expected = (scores.float().masked_fill(~(scores.abs() < 1e4), 0) for scores in (logits, expected))
    spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
    (of_spread, of_norm) = tolerance
    return bool(((logits - expected).norm(dim=-1) <= of_spread * spread + of_norm * expected.norm(dim=-1)).all())


def _failure(check: Callable[[RowBatch, str], None], target: RowBatch, what: str) -> str | None:
    try:
        check(target, what)
    except (_Mismatch, ForwardError) as error:
        return str(error).rstrip(".")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the model's own code, which single steps did not upset
        return f"it fails on {what} ({describe(error)})"
    return None


def _early_values(cache: Any) -> list[Tensor]:
    """Return what the first two layers hold of the last steps, each as [rows, steps, width]."""
    layers = filter(compat.holds_keys, caches.self_attention(cache).layers[:2])
    return [layer.values[..., -STEPS:, :].transpose(1, -2).flatten(2) for layer in layers]


def _is_rough(traits: ModelTraits, cache: Any) -> bool:
    """Whether the model computes in less than float32. Autocast inside its `forward` shows in the cache alone."""
    layers = filter(compat.holds_keys, getattr(caches.self_attention(cache), "layers", ()))
    tensors = [*traits.parameters, *(layer.values for layer in layers)]
    device = traits.input_device
    return (
        any(tensor.dtype not in (torch.float32, torch.float64) for tensor in tensors)
        or bool(quantized_bits(traits.model) or coupling.suspects(traits))
        or compat.is_autocast(device)
        or compat.rounds_float32_products(device)
    )
