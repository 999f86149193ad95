"""The text that each token adds to an output."""

from typing import Any

_CONTEXT = 4  # tokens; a tokenizer may spell the start of a text differently
_MAX_HELD = 8  # tokens that wait for the rest of a character


class Pieces:
    """Called with each token in turn. A character that spans several tokens comes with the last of them."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._shown: list[int] = []
        self._held: list[int] = []

    def __call__(self, token: int) -> str:
        self._held.append(token)
        if len(self._held) < _MAX_HELD and self._decode(self._held).endswith("\ufffd"):
            return ""
        return self.rest()

    def rest(self) -> str:
        """What is held back."""
        shown, tokens = self._shown, self._shown + self._held
        self._shown, self._held = self._held if len(shown) >= _CONTEXT and self._decode(self._held) else tokens, []
        return self._decode(tokens)[len(self._decode(shown)) :]

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
