"""Load a draft model by name, in the form in which it drafts best."""

import os
from contextlib import suppress
from typing import Any

import torch
from transformers import AutoModelForImageTextToText

from spec_plugins import ConfigError, load_model

from ._shared import is_quantized


def load_whole(source: Any, device: str, sees_images: bool = False) -> Any:
    """Load a model, and refuse a checkpoint that lacks weights. With `sees_images`, load any vision tower too."""
    draft, report = load_model(source, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        names = f"{missing[0]} and {len(missing) - 1} more" if missing[1:] else missing[0]
        raise ConfigError(f"The draft {os.fspath(source)!r} is no whole {type(draft).__name__}: it lacks {names}.")
    if hasattr(draft, "gguf_file"):  # its packed weights cannot leave the CPU
        return draft if torch.device(device).type == "cpu" else load_model(draft.gguf_file, device_map=device)
    draft = _merged(draft)
    return (_with_vision(draft) if sees_images and not takes_images(draft) else draft).to(device)


def takes_images(model: Any) -> bool:
    return hasattr(model.config, "vision_config")


def _with_vision(draft: Any) -> Any:
    """A few families load as a language model alone. Return the multimodal model, if the checkpoint has all of it."""
    with suppress(OSError, RuntimeError, ValueError):
        options = {"trust_remote_code": False, "output_loading_info": True}
        whole, report = AutoModelForImageTextToText.from_pretrained(draft.name_or_path, **options)
        if not report["missing_keys"]:
            # The loaded decoder's weights may have an adapter merged into them.
            whole.get_decoder().load_state_dict(draft.get_decoder().state_dict())
            return whole
    return draft


def _merged(draft: Any) -> Any:
    """Fold the adapter that a draft was loaded with into its weights, so that it runs as fast as its base model."""
    if not getattr(draft, "peft_config", None) or is_quantized(draft):
        return draft
    from peft.tuners.tuners_utils import BaseTunerLayer

    embeddings = draft.get_input_embeddings().weight
    for name, layer in reversed(list(draft.named_modules())):  # the innermost first, since wrappers of experts nest
        # The embeddings stay unmerged, since they may be tied to the output layer.
        if isinstance(layer, BaseTunerLayer) and getattr(layer, "weight", None) is not embeddings:
            with suppress(NotImplementedError):  # an adapter that acts on some tokens only cannot be merged
                layer.merge()
                draft.set_submodule(name, layer.get_base_layer())
    return draft
