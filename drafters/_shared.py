"""What the drafters that run a language model have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

import torch

from spec_plugins import Call, DraftRequest, DraftState, quantized_copy

Backend = Literal["auto", "native", "torch", "bitsandbytes"]


class LanguageModelState(DraftState):
    """Draws every row's draft from one model, a batched step at a time."""

    supports_batches = True

    @abstractmethod
    def runner(self) -> Any:
        """For this round: something with a runner's `next_logits`."""

    def propose(self, request: DraftRequest) -> list[int]:
        return self.propose_batch([request])[0]

    def propose_batch(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        drafts: dict[int, list[int]] = {request.row: [] for request in requests}
        runner = None
        while requests := [request for request in requests if request.sampler.wants_more()]:
            runner = runner or self.runner()
            logits = runner.next_logits({request.row: [*request.tokens, *drafts[request.row]] for request in requests})
            for request in requests:
                drafts[request.row].append(request.sampler.draw(logits[request.row]))
        return list(drafts.values())


def vocab_size(model: Any) -> int:
    return model.config.get_text_config(decoder=True).vocab_size


def cached_copy(call: Call, model: Any, bits: int | None, backend: Backend, dtype: torch.dtype | None = None) -> Any:
    """A quantized copy of a model that the user owns, made again when its weights or adapters change."""
    version = [*map(_weight_version, model.parameters()), *map(_adapter_version, model.modules())]
    return call.cached(
        ("quantized", model, bits, backend, dtype), lambda: quantized_copy(model, bits, backend, dtype), version
    )


def _weight_version(weight: torch.Tensor) -> tuple[Any, ...]:
    """A write through `.data` does not count as a new version, so a few of the values are compared too."""
    local = not (weight.is_meta or hasattr(weight, "to_local"))  # reading a shard's values would wait for every rank
    sample = weight.detach().flatten()[:: weight.numel() // 4 + 1].tolist() if local else None
    return weight.data_ptr(), weight.dtype, 0 if weight.is_inference() else weight._version, sample


def _adapter_version(module: Any) -> str | None:
    """What decides the output of one of peft's layers, besides its weights."""
    if not hasattr(type(module), "merged"):
        return None
    names = ("disable_adapters", "active_adapters", "merged_adapters", "scaling")
    return repr([getattr(module, name, None) for name in names])
