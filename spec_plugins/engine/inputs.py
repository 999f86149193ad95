"""Turn what `generate` has prepared into requests."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria

from spec_plugins.api.verifier import Verifier
from spec_plugins.request import EncoderInput, Request, Sampling, SamplingParams
from spec_plugins.runner.prefill import ModelInputs
from spec_plugins.sampling.noise import Noise
from spec_plugins.sampling.pipeline import LogitsPipeline
from spec_plugins.sampling.processors import for_row
from spec_plugins.target import Prompt
from spec_plugins.utils.generators import OwnGenerators


@dataclass(frozen=True)
class PreparedCall(ModelInputs):
    processors: Any
    criteria: Any
    encoder_inputs: Tensor | None  # with a row for each row of `ids`

    @cached_property
    def params(self) -> SamplingParams:
        """The stop tokens come from the criteria, since a caller's own EosTokenCriteria replaces the config's."""
        config = self.generation_config
        names = ("output_scores", "output_logits", "output_hidden_states")
        stops = [torch.as_tensor(rule.eos_token_id) for rule in self.criteria if type(rule) is EosTokenCriteria]
        stop_tokens = frozenset(token for ids in stops for token in ids.flatten().tolist())
        outputs = (bool(config.return_dict_in_generate and getattr(config, name)) for name in names)
        max_new_tokens = self.criteria.max_length - self.ids.shape[1]
        return SamplingParams(bool(config.do_sample), max_new_tokens, stop_tokens, *outputs)

    def requests(
        self, prompts: Sequence[Prompt], verifier: Verifier, generators: OwnGenerators | None = None
    ) -> list[Request]:
        """Return one for each row. They draw from `generators`, or else from PyTorch's own."""
        ids = self.ids
        noise = None
        encoded = self.model_kwargs.get("encoder_outputs")
        if verifier.shares_noise and self.params.do_sample:
            noise = Noise(len(ids), ids.device, generators.on(ids.device) if generators else None)
        return [
            Request(
                inputs=self,
                prompt=prompt,
                row=row,
                params=self.params,
                sampling=Sampling(self._pipeline(row), verifier, generators or nullcontext(), noise),
                stopping_criteria=self.criteria,
                encoder_input=self._encoder_input(row),
                encoder_output=None if encoded is None else encoded[0][row, None],
            )
            for row, prompt in enumerate(prompts)
        ]

    def _pipeline(self, row: int) -> LogitsPipeline:
        return LogitsPipeline([for_row(processor, row) for processor in self.processors], self.ids[row, None])

    def _encoder_input(self, row: int) -> EncoderInput | None:
        if self.encoder_inputs is None:
            return None
        inputs = self.encoder_inputs[row, None]
        mask = self.model_kwargs.get("attention_mask")
        mask = None if mask is None else mask[row, None]
        if inputs.is_floating_point() or inputs.dim() != 2:
            return EncoderInput(inputs, mask, [])
        return EncoderInput(inputs, mask, (inputs[0] if mask is None else inputs[mask.to(inputs.device) != 0]).tolist())
