"""The text and the bytes that each token adds to an output."""

import re
from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream
from transformers.convert_slow_tokenizer import bytes_to_unicode

_CONTEXT = 4  # tokens at the end of a prompt that decide how the next token is decoded
_BYTE_BY_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}  # in a byte-level vocabulary


class Detokenizer:
    """Called with each token in turn. A character that spans several tokens comes with the last of them."""

    def __init__(self, tokenizer: Any, skip_special_tokens: bool = True, prompt_ids: Sequence[int] = ()) -> None:
        """The text goes on from `prompt_ids`. Some tokenizers drop the space before the first word of a text."""
        self._tokenizer = tokenizer
        self._skips = skip_special_tokens
        self._num_held = 0  # tokens at the end that have given no text yet
        self._restart()
        for token in prompt_ids[-_CONTEXT:]:
            self(token)

    def __call__(self, token: int) -> str:
        self._tokens.append(token)
        if not self._tokenizer.is_fast:  # such as Marian's and ByT5's, which DecodeStream cannot take
            text = self.rest().rstrip("\ufffd")
        else:
            try:
                text = self._stream.step(self._tokenizer.backend_tokenizer, token) or ""
            except Exception:  # its only error class: an invalid byte has changed text that was shown already
                self._restart()
                return self(token)
        self._shown += text
        self._num_held = 0 if text else self._num_held + 1
        return text

    def rest(self) -> str:
        """Return the text that is held back, such as the start of a character."""
        text = self._decoded(self._tokens)
        if text.startswith(self._shown):
            return text[len(self._shown) :]
        # A run of byte tokens that ends within a character is decoded as invalid, from the start of the run.
        return self._decoded(self._tokens[len(self._tokens) - self._num_held :])

    def name_of(self, token: int) -> str:
        return self._tokenizer.convert_ids_to_tokens(token)

    def _decoded(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=self._skips, clean_up_tokenization_spaces=False)

    def _restart(self) -> None:
        self._stream = DecodeStream(skip_special_tokens=self._skips)
        self._tokens: list[int] = []
        self._shown = ""
        self._num_held = 0


def token_bytes(tokenizer: Any, token: int) -> bytes:
    """Return what `token` adds to a text in UTF-8, which may be a part of a character."""
    once, twice = (tokenizer.decode([token] * count, clean_up_tokenization_spaces=False) for count in (1, 2))
    if "\ufffd" in once:
        name = tokenizer.convert_ids_to_tokens(token)
        if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(fallback[1])
        if _BYTE_BY_LETTER.keys() >= set(name):
            return bytes(map(_BYTE_BY_LETTER.__getitem__, name))
    # Decoders drop the space before a text's first word, so take the token after a copy of itself.
    return (twice[len(once) :] or once).encode()
