"""The text that each token adds to an output."""

from typing import Any

from tokenizers.decoders import DecodeStream


class Detokenizer:
    """Called with each token in turn. A character that spans several tokens comes with the last of them."""

    def __init__(self, tokenizer: Any, skip_special_tokens: bool = True) -> None:
        self._skips = skip_special_tokens
        self._tokenizer, self._stream = tokenizer, DecodeStream(skip_special_tokens=self._skips)
        self._tokens: list[int] = []
        self._num_shown = 0  # characters

    def __call__(self, token: int) -> str:
        self._tokens.append(token)
        if not self._tokenizer.is_fast:  # as Marian's and ByT5's, which DecodeStream cannot take
            text = self.rest().rstrip("\ufffd")
        else:
            try:
                text = self._stream.step(self._tokenizer.backend_tokenizer, token) or ""
            except Exception:  # its only error class: an invalid byte has changed text that was shown already
                self._stream = DecodeStream(skip_special_tokens=self._skips)
                self._tokens, self._num_shown = [], 0
                return self(token)
        self._num_shown += len(text)
        return text

    def rest(self) -> str:
        """Return the text that is held back, such as the start of a character."""
        text = self._tokenizer.decode(self._tokens, skip_special_tokens=self._skips, clean_up_tokenization_spaces=False)
        return text[self._num_shown :]
