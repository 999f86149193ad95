"""Show a draft model the images, videos or sounds of a call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from spec_plugins.config import Kernels
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.plan import other_input
from spec_plugins.runner.prefill import ModelInputs, prefill
from spec_plugins.runner.state import DecoderState


@dataclass(frozen=True)
class MediaPrompt:
    """A call's inputs as the user gave them. Only the model knows which pixels are whose, so the rows stay together."""

    ids: Tensor  # [prompts, length]
    inputs: Mapping[str, Any]  # the mask, the pixels, and what describes them
    copies: int  # rows for each prompt

    @classmethod
    def of(cls, target: ModelTraits, arguments: Mapping[str, Any], copies: int) -> "MediaPrompt | None":
        """Return None for a call that has only text. `arguments` are those of `generate`."""
        ids = next((arguments[key] for key in ("inputs", "input_ids") if arguments.get(key) is not None), None)
        if ids is None or target.is_encoder_decoder or not any(token in ids for token in target.placeholders):
            return None
        given = {name: value for name, value in arguments.items() if name in target.forward_arguments}
        media = {name: value for name, value in given.items() if name != "input_ids" and other_input({name: value})}
        mask = torch.ones_like(ids) if given.get("attention_mask") is None else given["attention_mask"]
        return cls(ids, media | {"attention_mask": mask}, copies) if media else None

    def suits(self, draft: ModelTraits) -> bool:
        return any(token in self.ids for token in draft.placeholders)

    def read(self, draft: ModelTraits, kernels: Kernels) -> tuple[DecoderState, dict[int, list[int]]]:
        """Return the draft's state after the prompts, and each row's tokens without padding.

        The draft's own `generate` prepares them, since that is where a family encodes images and counts positions.
        """
        model = draft.model
        device = draft.input_device

        def moved(value: Any) -> Any:
            is_tensor = isinstance(value, Tensor)
            return value.to(device, model.dtype if value.is_floating_point() else None) if is_tensor else value

        def only_prefill(_: Any, ids: Tensor, generation_config: Any, **model_kwargs: Any) -> Any:
            for name in ("logits_processor", "stopping_criteria"):
                del model_kwargs[name]
            return prefill(draft, kernels, ModelInputs(ids, model_kwargs, generation_config))

        inputs = {name: moved(value) for name, value in self.inputs.items() if name in draft.forward_arguments}
        config = GenerationConfig(max_new_tokens=1, do_sample=True, num_return_sequences=self.copies, pad_token_id=0)
        config.update(num_beams=1, use_cache=True, cache_implementation="dynamic")
        done = type(model).generate(model, moved(self.ids), config, custom_generate=only_prefill, **inputs)
        mask = done.positions.padded_mask(done.ids.shape[1], device)
        rows = range(len(done.ids))
        state = DecoderState.from_hf_cache(done.model_kwargs, done.positions, rows, done.length, is_returned=False)
        return state, {row: done.ids[row, mask[row] != 0].tolist() for row in rows}
