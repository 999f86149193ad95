"""Keep the name of a control token in someone's text from becoming that token.

`escaped` puts a mark into each such name before the chat template renders it, so neither the template nor the
tokenizer finds it. `encode` then drops the marks, after the tokenizer has picked out the template's own tokens.
"""

import copy
import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeVar

from tokenizers import Tokenizer

from spec_plugins.errors import ConfigError

T = TypeVar("T")

_MARK = "\ufdd0\ufde7\ufdd9"  # Unicode keeps these noncharacters for a program's own use


class ControlTokens:
    """A tokenizer's special tokens, and those of its other added tokens that its chat template writes."""

    def __init__(self, tokenizer: Any, markup: str | None = None) -> None:
        """`markup` takes the place of the chat template."""
        self._tokenizer = tokenizer
        template = str(tokenizer.chat_template) if markup is None else markup
        self.special: dict[int, str] = {}
        self.names: dict[int, str] = {}
        for token, added in tokenizer.added_tokens_decoder.items():
            if added.special:
                self.special[token] = added.content
            is_markup = added.content in template and re.search(r"[^\w\s]", added.content)
            if len(added.content) > 1 and (added.special or is_markup):
                self.names[token] = added.content
        self._name_set = set(self.names.values())
        self._ordinary = self._name_set - set(self.special.values())
        self._lengths = sorted(set(map(len, self._name_set)))
        # A vocabulary may have a thousand names, so look for their first two characters, and then in the set.
        starts = "|".join({f"{re.escape(name[0])}(?={re.escape(name[1])})" for name in self._name_set})
        self._starts = re.compile(starts or "(?!)")

    def escaped(self, value: T, markup: str = "") -> T:
        """Mark the control tokens' names in a string or a JSON value. A name in `markup` is spared, unless special."""
        kept = {name for name in self._ordinary if name in markup}

        def marked(match: re.Match[str]) -> str:
            candidates = {match.string[match.start() : match.start() + length] for length in self._lengths}
            return match[0] + _MARK if (candidates & self._name_set) - kept else match[0]

        def walk(part: Any) -> Any:
            if isinstance(part, Mapping):
                return {walk(key): walk(item) for key, item in part.items()}
            if isinstance(part, list):
                return list(map(walk, part))
            return self._starts.sub(marked, part) if isinstance(part, str) else part

        return walk(value)

    def encode(self, rendered: str) -> list[int]:
        """Return the tokens of what the chat template has made of escaped texts."""
        ids: list[int] = self._tokenizer.encode(rendered, add_special_tokens=False, verbose=False)
        if _MARK not in rendered:
            return ids
        if self._tokenizer.is_fast:
            unmarked: list[int] = self._unmarking_tokenizer.encode(rendered, add_special_tokens=False).ids
            if self._control_ids(unmarked) == self._control_ids(ids):
                return unmarked
        raise ConfigError("The text holds the name of a control token, which this tokenizer cannot keep as text.")

    def unmarking_twin(self) -> Any:
        """Return a tokenizer that drops the marks itself, for a multimodal model's processor."""
        twin = copy.copy(self._tokenizer)
        vars(twin)["_tokenizer"] = self._unmarking_tokenizer  # what `backend_tokenizer` returns
        return twin

    def _control_ids(self, ids: list[int]) -> list[int]:
        unknown = self._tokenizer.unk_token_id  # a mark may be encoded as the unknown token
        return [token for token in ids if token in self.names and token != unknown]

    @cached_property
    def _unmarking_tokenizer(self) -> Tokenizer:
        description = json.loads(self._tokenizer.backend_tokenizer.to_str())
        unmarking = {"type": "Replace", "pattern": {"String": _MARK}, "content": ""}
        normalizers = [unmarking, *filter(None, [description["normalizer"]])]
        description |= {"normalizer": {"type": "Sequence", "normalizers": normalizers}}
        description |= {"truncation": None, "padding": None}
        for added in description["added_tokens"]:
            if added["id"] in self.names:
                added["normalized"] = False  # or the token would be matched after the marks are gone
        return Tokenizer.from_str(json.dumps(description))
