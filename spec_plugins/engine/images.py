"""The prompt of a served request that has images. They go through the model's own encoder."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch

from spec_plugins.config import Kernels
from spec_plugins.engine.inputs import PreparedCall
from spec_plugins.engine.tower_inputs import NotNative, tower_inputs
from spec_plugins.errors import UnsupportedError
from spec_plugins.hf import compat
from spec_plugins.models.decoder import Decoder
from spec_plugins.target import Prompt


@torch.no_grad()
def native_prompt(decoder: Decoder, kernels: Kernels, call: PreparedCall) -> Prompt:
    """Return the prompt of a `call` with one row, with the embeddings that its tokens do not give."""
    traits = decoder.traits
    token_ids: list[int] = call.ids[0].tolist()
    (inputs,) = compat.prefill_inputs(traits.model, call.ids, call.generation_config, call.model_kwargs)
    try:
        tower = tower_inputs(decoder, kernels, inputs, np.ones((1, len(token_ids)), dtype=bool), past_length=0)
    except NotNative as error:
        raise UnsupportedError(f"The native runner cannot read this prompt: {error}.") from error
    assert tower.embeddings is not None
    embeddings = tower.embeddings[0]
    is_image = (embeddings != decoder.embed(token_ids)).any(-1).tolist()
    return Prompt(
        token_ids,
        len(token_ids),
        position_ids=None if tower.position_ids is None else tower.position_ids[0].tolist(),
        horizons={window: horizon[0] for window, horizon in tower.horizons.items()},
        images={run.start: embeddings[run].clone() for run in _runs(is_image)},
    )


def _runs(flags: Sequence[bool]) -> list[slice]:
    """Return the stretches in which `flags` are true."""
    groups = (list(indices) for flag, indices in groupby(range(len(flags)), flags.__getitem__) if flag)
    return [slice(indices[0], indices[-1] + 1) for indices in groups]
