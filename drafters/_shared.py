"""What the drafters that need a language model or its tokenizer have in common."""

import os
import threading
import warnings
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import torch

from spec_plugins import Call, ConfigError, DraftRequest, DraftRunner, DraftState, Features, quantized_copy
from spec_plugins import load_tokenizer as load_named_tokenizer

Backend = Literal["auto", "native", "torch", "bitsandbytes"]
Bits = Literal["auto", "none", 8, 4]

_MIN_PARAMETERS_TO_QUANTIZE = 20e6  # a smaller model's decode step is not bound by memory bandwidth


class LanguageModelState(DraftState):
    """Draws every row's draft from one model, a batched step at a time."""

    supports_batches = True

    def __init__(self, call: Call, model: Any, context: int | None = None) -> None:
        self.cost = call.cost(model, 1, context)
        self.guess_cost = (call.cost(model, 5, context) - self.cost) / 4

    @abstractmethod
    def runner(self) -> DraftRunner:
        """Return this round's runner."""

    def on_prefill(self, features: Features) -> None:
        """Nothing needs resetting when a row takes a new request: the runner matches each row's prefix by itself."""

    def propose(self, request: DraftRequest) -> list[int]:
        return self.propose_batch([request])[0]

    def propose_batch(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        drafts: dict[int, list[int]] = {request.row: [] for request in requests}
        runner: DraftRunner | None = None
        while requests := [request for request in requests if request.sampler.wants_more()]:
            if runner is None:
                runner = self.runner()
                if runner.draw_on_device(requests):
                    break  # the sampler has recorded the draws for verification, so they need not be returned
            sequences = {request.row: [*request.tokens, *drafts[request.row]] for request in requests}
            logits = runner.next_logits(sequences, requests[0].sampler.guess())
            for request in requests:
                drafts[request.row].append(request.sampler.draw(logits[request.row]))
        return list(drafts.values())


def vocab_size(model: Any) -> int:
    return model.config.get_text_config(decoder=True).vocab_size


def load_tokenizer(source: Any, model: Any) -> Any:
    if not isinstance(source, str | os.PathLike):
        return source
    try:
        tokenizer = load_named_tokenizer(source) if source else []
    except (ConfigError, ImportError, TypeError):
        return None
    # A folder without tokenizer files gives a stub with a tiny vocabulary.
    return tokenizer if 2 * len(tokenizer) > vocab_size(model) else None


def is_quantized(model: Any) -> bool:
    """torchao's `quantize_` leaves no mark on the model but the type of its weights."""
    marked = getattr(model, "is_quantized", False) or hasattr(model, "quantized_bits")
    return marked or any(type(weight) is not torch.nn.Parameter for weight in model.parameters())


def num_weights(model: Any) -> int:
    """transformers counts only parameters, and this package's quantized layers have none."""
    quantized = (layer for layer in model.modules() if hasattr(layer, "dequantized") and hasattr(layer, "in_features"))
    return model.num_parameters() + sum(layer.in_features * layer.out_features for layer in quantized)


def check_device(device: str) -> None:
    try:
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ConfigError(f"The draft cannot use the device {device!r}: {str(error).splitlines()[0]}") from error


def for_drafting(draft: Any, bits: Bits, widen: bool = True) -> Any:
    """Return a model that was loaded only to draft, in the form that `bits` asks for."""
    if copy := quantized_draft(draft, bits, partial(quantized_copy, round_inputs=True, only_if_fast=True), widen):
        return copy  # the float weights are freed once the caller drops `draft`
    return draft.float() if widen and bits == "auto" and _is_bound_by_its_weights(draft) else draft


def quantized_draft(draft: Any, bits: Bits, make_copy: Callable[..., Any], widen: bool = True) -> Any:
    """Return the quantized copy that `bits` asks for, or None.

    With `widen`, a copy on a CPU computes in float32, since 16-bit activations only add conversions there.
    """
    dtype = torch.float32 if widen and draft.device.type == "cpu" else None
    if bits in (8, 4):
        if (copy := make_copy(draft, bits, "auto", dtype)) is None:
            warnings.warn(
                f"The draft stays in floats: {draft.device} has no fast operator for {bits} bits.", stacklevel=1
            )
        return copy
    if bits == "auto" and _is_bound_by_its_weights(draft):
        with suppress(ConfigError):  # without the native kernel, 8 bits may be many times slower than float32
            return make_copy(draft, 8, "native", dtype)
    return None


def _is_bound_by_its_weights(draft: Any) -> bool:
    floats_on_cpu = not is_quantized(draft) and all(weight.is_cpu for weight in draft.parameters())
    return floats_on_cpu and draft.num_parameters() >= _MIN_PARAMETERS_TO_QUANTIZE


def cached_copy(call: Call, model: Any, bits: int | None, backend: Backend, dtype: torch.dtype | None = None) -> Any:
    """Return a quantized copy of a model that the user owns. It is rebuilt when the weights or the adapters change.

    Returns None if the copy would be slower than the model, for lack of an operator.
    """
    if bits is None and call.device.type == "cpu" and not is_quantized(model):
        bits = 8  # resolve the default, so that settings which mean the same copy share a cache key
    if backend == "auto":
        with suppress(ConfigError):
            return cached_copy(call, model, bits, "native", dtype)
    return call.cached(("quantized", model, bits, backend, dtype), _Copy).get(call, model, bits, backend, dtype)


class _Copy:
    """Holds the latest quantized copy of one model. A rebuild reuses the layers whose weights have not changed."""

    def __init__(self) -> None:
        self._copy: Any = None
        self._version: Any = None
        self._layers: dict[Any, Any] = {}
        self._lock = threading.Lock()

    def get(self, call: Call, model: Any, bits: int | None, backend: Backend, dtype: torch.dtype | None) -> Any:
        version = call.version(model)
        with self._lock:
            if self._copy is None or self._version != version:
                self._copy = None  # so that each outdated layer is freed as its replacement is built
                # Only the first copy may go to disk, or a model in training would be saved at every call.
                is_first = self._version is None
                self._copy = quantized_copy(
                    model,
                    bits,
                    backend,
                    dtype,
                    reuse=self._layers,
                    round_inputs=True,
                    on_disk=None if is_first else False,
                    only_if_fast=True,
                )
                self._version = version
            return self._copy
