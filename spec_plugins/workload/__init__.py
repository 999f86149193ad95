"""A target model and generation settings, as the command line describes them."""

import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jinja2
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from spec_plugins.errors import ConfigError
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.hook import enable
from spec_plugins.loading import load_tokenizer
from spec_plugins.prompts import Content, Message, Prompt, joined
from spec_plugins.prompts.control_tokens import ControlTokens
from spec_plugins.prompts.quoting import excerpt
from spec_plugins.workload.placement import Placement

_control_tokens = lru_cache(maxsize=1)(ControlTokens)


@dataclass(frozen=True)
class Workload:
    model: str
    placement: Placement
    raw: bool  # no chat template
    settings: dict[str, Any]  # keywords of `generate`

    def load(self, whole: bool = False, with_vision: bool = False) -> tuple[Any, Any]:
        """The enabled model and its tokenizer. Under torchrun the model is sharded, unless `whole` is set."""
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        load = self.placement.load_whole if whole else self.placement.load
        model = load(self.model, with_vision)
        if model.main_input_name != "input_ids":
            raise ConfigError(f"The command takes text, and {self.model} reads {model.main_input_name}.")
        return enable(model), load_tokenizer(getattr(model, "gguf_file", self.model))

    def arguments(self, model: Any, tokenizer: Any, prompts: Sequence[Content]) -> dict[str, Any]:
        """The keywords of `generate` for a batch of `prompts`, with the length cut to what the context holds."""
        rows = [self.encode(tokenizer, prompt) for prompt in prompts]
        length = max(map(len, rows))
        context = ModelTraits(model).context_length
        remaining = context - (1 if model.config.is_encoder_decoder else length)
        if length > context or remaining < 1:
            raise ConfigError(f"The prompt has {length} tokens, and the context of {self.model} holds {context}.")
        wanted = self.settings["max_new_tokens"]
        arguments = {**self.settings, "use_cache": True, "max_new_tokens": min(wanted, remaining)}
        arguments |= {"num_beams": 1, "num_return_sequences": 1}  # BART's checkpoints, among others, ask for more
        pad = model.generation_config.pad_token_id
        if pad is None:  # or transformers announces its own choice at each call
            pad = arguments["pad_token_id"] = tokenizer.eos_token_id
        side = "right" if model.config.is_encoder_decoder else "left"
        ids = pad_sequence(rows, batch_first=True, padding_value=pad or 0, padding_side=side)
        mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side=side)
        device = ModelTraits(model).input_device
        return {"input_ids": ids.to(device), "attention_mask": mask.to(device), **arguments}

    def batch_arguments(self, model: Any, tokenizer: Any, batch: Sequence[Prompt]) -> dict[str, Any]:
        """`arguments` for prompts from a file. Each is tried alone first, so that an error names the one at fault."""
        for prompt in batch:
            try:
                self.arguments(model, tokenizer, [prompt.content])
            except ConfigError as error:
                raise ConfigError(f"Line {prompt.line}: {error} The prompt begins {excerpt(prompt.text)}.") from error
        return self.arguments(model, tokenizer, [prompt.content for prompt in batch])

    def encode(self, tokenizer: Any, prompt: Content) -> torch.Tensor:
        text = joined(prompt)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ConfigError(f"The prompt is not valid UTF-8 at character {error.start + 1}.") from error
        if self.raw or not tokenizer.chat_template:
            ids = tokenizer.encode(text, verbose=False)
        else:
            ids = self._apply_template(tokenizer, [Message("user", prompt)] if isinstance(prompt, str) else prompt)
        if not ids:
            raise ConfigError(f"The prompt has no tokens. Is the tokenizer of {self.model!r} complete?")
        return torch.tensor(ids)

    def _apply_template(self, tokenizer: Any, messages: Sequence[Message]) -> list[int]:
        """Return the ids of `messages` in the chat template. A control token's name in a message stays text.

        System and assistant messages may still hold those of the template's tags that are not special tokens.
        """
        control_tokens = _control_tokens(tokenizer)
        conversation = []
        for role, content in messages:
            markup = content if role in ("system", "assistant") else ""
            conversation.append({"role": role, "content": control_tokens.escaped(content, markup)})
        try:
            rendered = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
        except (jinja2.TemplateError, TypeError) as error:
            cause = textwrap.shorten(str(error), 200).rstrip(".")
            raise ConfigError(
                f"The chat template of {self.model} refuses the prompt: {cause}. --raw leaves the template out."
            ) from error
        return control_tokens.encode(rendered)
