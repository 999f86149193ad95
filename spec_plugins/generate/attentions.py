"""Give Whisper the attention weights from which it takes word timestamps.

A round's own weights would have rejected tokens among them. So the decoder reads the finished text once more, in one
pass, and its weights are cut into the steps that plain decoding has.
"""

from typing import Any

from torch import Tensor

from spec_plugins.engine.inputs import PreparedCall
from spec_plugins.hf import caches, compat


def add_attentions(model: Any, call: PreparedCall, output: Any) -> None:
    """Set the attention fields of `output`, which `generate` is about to return."""
    start = call.ids.shape[1]
    ids = output.sequences[:, :-1]
    model_kwargs = compat.continued(model, call.model_kwargs, ids.shape[1] - start) if ids.shape[1] > start else {}
    cache = caches.replace_self_attention(output[compat.CACHE_KEY], caches.default(model))
    model_kwargs = call.model_kwargs | model_kwargs | {compat.CACHE_KEY: cache, "output_attentions": True}
    replay = compat.prefill(model, ids, compat.for_another_prompt(call.generation_config), model_kwargs)
    steps = [slice(start), *(slice(index, index + 1) for index in range(start, ids.shape[1]))]

    def by_step(layers: tuple[Tensor, ...], is_causal: bool) -> tuple[tuple[Tensor, ...], ...]:
        return tuple(
            tuple(weights[:, :, step, : step.stop if is_causal else None] for weights in layers) for step in steps
        )

    output["encoder_attentions"] = call.model_kwargs["encoder_outputs"].get("attentions")
    output["decoder_attentions"] = by_step(replay.decoder_attentions, is_causal=True)
    output["cross_attentions"] = by_step(replay.cross_attentions, is_causal=False)
