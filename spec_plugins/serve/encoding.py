"""Turn a task's texts into tokens, or refuse them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from spec_plugins.errors import ConfigError
from spec_plugins.prompts.control_tokens import ControlTokens
from spec_plugins.serve import infill
from spec_plugins.serve.chat_template import ChatTemplate
from spec_plugins.serve.errors import CONTEXT_EXCEEDED, ApiError
from spec_plugins.serve.images import ImageReader
from spec_plugins.serve.task import Chat, Texts
from spec_plugins.utils.detokenizer import Detokenizer

_MAX_CHARACTERS_A_TOKEN = 64  # longer text is refused before it is tokenized


@dataclass(frozen=True)
class EncodedChat:
    rendered: str
    token_ids: list[int]
    media: Mapping[str, Tensor] = field(default_factory=dict)  # the model's inputs for its images


class Encoder:
    """Threads may share it."""

    def __init__(self, tokenizer: Any, vocab_size: int, max_length: int, images: ImageReader | None = None) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.max_length = max_length
        self.images = images
        self.control_tokens = ControlTokens(tokenizer)
        self.template = ChatTemplate(tokenizer, self.control_tokens)
        self.as_output = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
        added = tokenizer.get_added_vocab()
        self.infill_ends = [added[name] for name in infill.ENDS if name in added]
        self._infill = infill.infill_of(added)
        self._infill_names = ControlTokens(tokenizer, markup=" ".join(self._infill.tokens if self._infill else ()))

    def chat(self, chat: Chat) -> EncodedChat:
        images = chat.images
        if images and self.images is None:
            raise ApiError("This model takes no images.", "messages")
        rendered = self.template.prompt(chat)
        token_ids = self.checked(rendered, "messages", self.control_tokens.encode)
        if self.images is None or not images:
            return EncodedChat(rendered, token_ids)
        return EncodedChat(rendered, *self.images.inputs(rendered, images))

    def texts(self, texts: Texts) -> list[list[int]]:
        """A prompt is the client's own markup, so a control token's name in it is that token."""
        if texts.suffix:
            return [self._infill_prompt(prompt, texts.suffix) for prompt in texts.prompts]
        encode = partial(self.tokenizer.encode, add_special_tokens=texts.add_special_tokens, verbose=False)
        return [self.checked(row, "prompt", encode) if isinstance(row, str) else row for row in texts.prompts]

    def checked(self, text: str, param: str, encode: Callable[[str], list[int]]) -> list[int]:
        if len(text) > _MAX_CHARACTERS_A_TOKEN * self.max_length:
            limit = f"This model's maximum context length is {self.max_length} tokens"
            raise ApiError(f"{limit}, and {param} has {len(text)} characters.", param, code=CONTEXT_EXCEEDED)
        if any("\ud800" <= character <= "\udfff" for character in set(text)):  # from an escape in a call's arguments
            raise ApiError(f"{param} holds half of a surrogate pair.", param)
        try:
            return encode(text)
        except ConfigError as error:
            raise ApiError(str(error), param) from error

    def check_ids(self, ids: Sequence[int], param: str) -> None:
        if not all(0 <= token < self.vocab_size for token in ids):
            raise ApiError(f"{param} takes token ids from 0 to {self.vocab_size - 1}.", param)

    def decoded(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def offsets(self, ids: Sequence[int], text: str) -> list[int]:
        """Return where each token starts in the `text` that they stand for, which may lack a special one."""
        detokenizer = Detokenizer(self.tokenizer, skip_special_tokens=False)
        offsets = [0]
        for token in ids[:-1]:
            piece = detokenizer(token)
            is_absent = token in self.control_tokens.special and not text.startswith(piece, offsets[-1])
            offsets.append(min(len(text), offsets[-1] + (0 if is_absent else len(piece))))
        return offsets

    def _infill_prompt(self, prefix: str | list[int], suffix: str) -> list[int]:
        """Both texts are a file's, so a control token's name in them stays text."""
        if self._infill is None:
            raise ApiError("suffix needs a model with fill-in tokens, and this one has none.", "suffix")
        if not isinstance(prefix, str):
            raise ApiError("suffix needs a prompt that is text.", "prompt")
        names = self._infill_names
        start = [token for token in self.tokenizer.encode("")[:1] if token == self.tokenizer.bos_token_id]
        prompt = self._infill.prompt(names.escaped(prefix), names.escaped(suffix))
        return start + self.checked(prompt, "prompt", names.encode)
