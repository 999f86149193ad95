"""Time a model's whole passes on an accelerator, as a call makes them: with their launches, graphs and LLM.int8.

There a pass is bound as often by the host as by the weights, so timing its layers alone would say little.
"""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from spec_plugins.config import EngineConfig
from spec_plugins.errors import describe
from spec_plugins.hf import compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.probe.stand_in import stand_in
from spec_plugins.runner import calibration, cost_files
from spec_plugins.runner.costs import PASS_TOKENS
from spec_plugins.runner.factory import RunnerFactory
from spec_plugins.runner.interface import ForwardBatch, RowRunner
from spec_plugins.runner.state import DecoderState
from spec_plugins.runner.static import graphs
from spec_plugins.runner.static.buckets import WIDTHS
from spec_plugins.runner.static.context import StaticContext
from spec_plugins.runner.static.workspaces import WorkspacePool
from spec_plugins.stats import Speculation
from spec_plugins.utils.generators import OwnGenerators

_CONTEXT = 8  # tokens before each timed block; the cost model adds attention over a longer text
_STEEP = 8  # once a pass takes so many single steps, larger ones are taken to grow with their tokens
_AGREEING = 3  # so many samples must lie within `_AGREEMENT` times the quickest
_AGREEMENT = 1.25
_MAX_SAMPLES = 15
_LONG_SAMPLE = 0.25  # seconds; one of these is enough


def pass_seconds(traits: ModelTraits, engine: EngineConfig, weight_bytes: int) -> list[float] | None:
    """Return the time of a pass for each count in `PASS_TOKENS`, or None if the model is not timed."""
    model = traits.model
    if reason := _untimed_reason(traits) or calibration.too_small(weight_bytes):
        return cost_files.untimed(model, reason)
    # The stand-in would be compiled anew, which takes minutes.
    is_static = engine.is_static_on(traits.input_device)
    is_graphed = engine.graphs and not graphs.unsupported_reason(traits)
    engine = replace(engine, static=is_static, auto_static=False, graphs=is_graphed, compile=False)
    layers = {kind: len(group) for kind, group in calibration.linear_layers(traits).items()}
    subject = {
        "devices": list(map(calibration.device_name, traits.devices)),
        "host": [calibration.cpu_name(), str(torch.__version__), compat.VERSION],  # which launches the operators
        "model": [traits.name, str(model.dtype), compat.attention_backend(model), weight_bytes, layers],
        "path": {"static": is_static, "graphs": is_graphed},
    }
    return cost_files.stored_seconds(model, subject, PASS_TOKENS, partial(_measure, traits, engine))


def _untimed_reason(traits: ModelTraits) -> str | None:
    if not hasattr(traits.model, "generate") or traits.is_encoder_decoder or traits.borrows_encoder:
        return "its pass needs more than tokens"
    if traits.is_sharded or traits.is_offloaded:
        return "it is sharded or offloaded"
    if compat.has_global_hooks() or compat.is_autocast(traits.input_device):
        return "it runs under autocast or a global hook"
    if traits.is_recurrent or traits.first_boundary <= _CONTEXT + WIDTHS[-1]:
        return "it is recurrent, or its context is short"
    return None


@torch.no_grad()
def _measure(original: ModelTraits, engine: EngineConfig) -> list[float] | None:
    """Run on a stand-in, so that no hook sees the passes and the model keeps no trace of them."""
    traits = ModelTraits(stand_in(original, shallow=False))
    factory = RunnerFactory(StaticContext(engine, WorkspacePool(), Speculation()), traits)
    seconds = list[float]()
    runners: dict[int, RowRunner] = {}  # by batch size; only the latest is kept
    try:
        for index, count in enumerate(PASS_TOKENS):
            if seconds and seconds[-1] > _STEEP * seconds[0]:
                seconds.append(seconds[-1] * count / PASS_TOKENS[index - 1])
                continue
            width = min(count, WIDTHS[-1])
            if (rows := count // width) not in runners:
                runners.clear()
                state = DecoderState.empty(traits, range(rows), {})
                runners[rows] = factory.for_target(
                    traits, state, factory.plan(traits, state.model_kwargs, has_rows=True)
                )
            with OwnGenerators() if traits.model.training else nullcontext():  # for dropout
                if not runners[rows].cache.max_length:
                    runners[rows].forward(_batch(traits, rows, _CONTEXT))
                found = _steady_seconds(partial(_pass, runners[rows], _batch(traits, rows, width)))
            if found is None:
                return None
            seconds.append(found)
    except Exception as error:  # from the model's own code, or a lack of memory
        raise cost_files.Untimed(f"its pass failed ({describe(error)})") from None
    return list(accumulate(reversed(seconds), min))[::-1]  # noise only adds time, and more tokens never take less


def _steady_seconds(run: Callable[[], Tensor]) -> float | None:
    """Return the least time until the result of `run` can be read, or None if too few samples come near it."""
    samples: list[float] = []
    for index in range(1 + _MAX_SAMPLES):
        start = time.perf_counter()
        run().flatten()[:1].cpu()
        if index:  # the first may plan, compile or capture
            samples = sorted([*samples, time.perf_counter() - start])
            agree = len(samples) >= _AGREEING and samples[_AGREEING - 1] <= _AGREEMENT * samples[0]
            if agree or samples[0] > _LONG_SAMPLE:
                return samples[0]
    return None


def _batch(traits: ModelTraits, rows: int, width: int) -> ForwardBatch:
    """The tokens differ, so that a mixture spreads them over its experts."""
    tokens = [7 * index % traits.config.vocab_size for index in range(rows * width)]
    return ForwardBatch({row: tokens[row::rows] for row in range(rows)})


def _pass(runner: RowRunner, batch: ForwardBatch) -> Tensor:
    runner.cache.truncate(dict.fromkeys(batch.tokens, _CONTEXT))
    return runner.forward(batch).logits
