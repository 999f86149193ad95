"""A target model and generation settings, as the command line describes them."""

import os
import sys
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from spec_plugins import compat
from spec_plugins.errors import ConfigError
from spec_plugins.hook import enable
from spec_plugins.loading import load_model


@dataclass(frozen=True)
class Workload:
    model: str
    dtype: str
    device: str | None
    raw: bool  # no chat template
    settings: dict[str, Any]  # keywords of `generate`

    def load(self) -> tuple[Any, Any]:
        """The enabled model and its tokenizer."""
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        device = self.device or ("cuda" if torch.cuda.is_available() else "cpu")
        try:
            torch.zeros(1, device=device).item()
        except (AssertionError, ImportError, RuntimeError) as error:
            raise ConfigError(f"Cannot use the device {device!r}: {str(error).splitlines()[0]}") from error
        model = load_model(self.model, dtype=self.dtype).to(device)
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                os.path.expanduser(self.model), trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot load the tokenizer of {self.model!r}: {error}") from error
        return enable(model), tokenizer

    def arguments(self, model: Any, tokenizer: Any, prompt: str) -> dict[str, Any]:
        """The keywords of `generate` for `prompt`, with the length cut to what the context holds."""
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise ConfigError(f"The prompt is not valid UTF-8 at character {error.start + 1}.") from error
        if self.raw or not tokenizer.chat_template:
            encoded = tokenizer(prompt, return_tensors="pt", verbose=False)
        else:
            encoded = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                return_dict=True,
                return_tensors="pt",
                tokenizer_kwargs={"verbose": False},
            )
        ids = encoded["input_ids"].to(model.device)
        length, wanted = ids.shape[1], self.settings["max_new_tokens"]
        context = compat.context_length(model)
        if not length:
            raise ConfigError(f"The prompt has no tokens. Is the tokenizer of {self.model!r} complete?")
        if length >= context:
            raise ConfigError(f"The prompt has {length} tokens, and the context of {self.model} holds {context}.")
        arguments = {**self.settings, "use_cache": True, "max_new_tokens": min(wanted, context - length)}
        if model.generation_config.pad_token_id is None:  # or transformers announces its own choice at each call
            arguments["pad_token_id"] = tokenizer.eos_token_id
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **arguments}
