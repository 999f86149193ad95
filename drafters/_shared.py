"""What the drafters that run a language model have in common."""

from collections.abc import Sequence
from typing import Any, Literal

import torch

from spec_plugins import Call, DraftRequest, quantized_copy

Backend = Literal["auto", "native", "torch", "bitsandbytes"]


def draw_draft(request: DraftRequest, runner: Any, vocab_size: int) -> list[int]:
    """Catch `runner` up with the sequence, then draw tokens from it while they pay and fit its context."""
    draft: list[int] = []
    unread: Sequence[int] = request.tokens[runner.length :]
    while len(unread) <= runner.room and request.sampler.wants_more():
        # An id that this model cannot embed is read as another. That spoils the guess, and nothing else.
        logits = runner.extend([token if token < vocab_size else 0 for token in unread])
        draft.append(request.sampler.draw(logits[-1]))
        unread = draft[-1:]
    return draft


def vocab_size(model: Any) -> int:
    return model.config.get_text_config(decoder=True).vocab_size


def cached_copy(call: Call, model: Any, bits: int, backend: Backend, dtype: torch.dtype | None = None) -> Any:
    """A quantized copy of a model that the user owns, made again when its weights or adapters change."""
    version = [*map(_weight_version, model.parameters()), *map(_adapter_version, model.modules())]
    return call.cached(
        ("quantized", model, bits, backend, dtype), lambda: quantized_copy(model, bits, backend, dtype), version
    )


def _weight_version(weight: torch.Tensor) -> tuple[Any, ...]:
    """A write through `.data` does not count as a new version, so a few of the values are compared too."""
    sample = None if weight.is_meta else weight.detach().flatten()[:: weight.numel() // 4 + 1].tolist()
    return weight.data_ptr(), weight.dtype, 0 if weight.is_inference() else weight._version, sample


def _adapter_version(module: Any) -> str | None:
    """What decides the output of one of peft's layers, besides its weights."""
    if not hasattr(type(module), "merged"):
        return None
    names = ("disable_adapters", "active_adapters", "merged_adapters", "scaling")
    return repr([getattr(module, name, None) for name in names])
