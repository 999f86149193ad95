"""A peft LoRA adapter for a draft model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.pytorch_utils import Conv1D

from spec_plugins.errors import ConfigError, describe
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.loading import load_model, load_tokenizer
from spec_plugins.training.examples import Example, distillation_loss
from spec_plugins.training.folder import absolute
from spec_plugins.training.student import Student, has_bfloat16_units

RANK = 32
_VOCAB_SLACK = 0.01  # a fine-tuned target may have renamed a few spare tokens


class AdapterStudent(Student):
    answering_share = 0.45
    learning_rate = 1e-3
    weight_decay = 0.0
    max_epochs = 3

    def __init__(self, name: str, target: Any, tokenizer: Any, device: torch.device) -> None:
        super().__init__()
        self.baseline = {"drafter": "model", "model": name}
        draft = load_model(absolute(name), dtype=torch.bfloat16 if has_bfloat16_units(device) else torch.float32)
        if problem := _mismatch(draft, target, tokenizer):
            raise ConfigError(f"Cannot train an adapter for {name!r}: {problem}.")
        self.context_length = ModelTraits(draft).context_length
        self._has_encoder = draft.config.is_encoder_decoder
        config = peft.LoraConfig(
            task_type="SEQ_2_SEQ_LM" if self._has_encoder else "CAUSAL_LM",
            r=RANK,
            lora_alpha=RANK,
            target_modules="all-linear",
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in draft.modules()),
        )
        try:
            self.draft = peft.get_peft_model(draft.to(device), config).eval()  # no dropout, as when it drafts
        except ValueError as error:
            raise ConfigError(f"peft cannot adapt {name!r} ({describe(error)}). Train a --head.") from error

    def forward(self, examples: Sequence[Example], temperature: float) -> Tensor:
        vocab_size = self.draft.get_input_embeddings().num_embeddings
        output = self.draft.get_output_embeddings()

        def padded(rows: list[Tensor]) -> Tensor:
            return pad_sequence(rows, batch_first=True).clamp(max=vocab_size - 1)

        # A causal decoder needs no mask here: no token attends to the padding on its right.
        inputs = {"input_ids": padded([example.tokens for example in examples])}
        if self._has_encoder:
            inputs = {
                "input_ids": padded([example.source for example in examples]),
                "attention_mask": padded([torch.ones_like(example.source) for example in examples]),
                "decoder_input_ids": inputs["input_ids"],
            }
        spans = [
            torch.arange(len(example.tokens)) >= len(example.tokens) - len(example.top_ids) for example in examples
        ]
        is_labelled = pad_sequence(spans, batch_first=True)
        # The output layer is a large part of a small model, so it runs on the labelled positions alone.
        with output.register_forward_pre_hook(lambda _, args: args[0][is_labelled][None]):
            logits = self.draft(**inputs, use_cache=False).logits[0]
        ids = torch.cat([example.top_ids for example in examples])
        target_logits = torch.cat([example.top_logits for example in examples])
        return distillation_loss(logits, ids.where(ids < logits.shape[-1], -1), target_logits, temperature)

    def save(self, folder: Path) -> None:
        self.draft.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # peft's blank model card; the folder is the run's own


def _mismatch(draft: Any, target: Any, tokenizer: Any) -> str | None:
    if getattr(draft, "peft_config", None):
        return f"it is an adapter itself. Give its base model, {draft.name_or_path!r}"
    if getattr(draft, "is_quantized", False):
        return "it is saved quantized, so an adapter could not be merged into it"
    if draft.config.is_encoder_decoder != target.config.is_encoder_decoder:
        return "only one of it and the target has an encoder"
    draft_vocab = load_tokenizer(draft.name_or_path).get_vocab()
    target_vocab = tokenizer.get_vocab()
    num_shared = len(draft_vocab.items() & target_vocab.items())
    if num_shared < (1 - _VOCAB_SLACK) * max(len(draft_vocab), len(target_vocab)):
        return "it has another tokenizer than the target, so it cannot learn the target's logits. Train a --head"
    return None
