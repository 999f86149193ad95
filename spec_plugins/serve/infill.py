"""Fill in the middle (Bavarian et al. 2022, arXiv 2207.14255): the prompt for a text between two others."""

from collections.abc import Collection
from typing import NamedTuple


class Infill(NamedTuple):
    tokens: tuple[str, ...]  # the names of those that the model must have
    layout: str

    def prompt(self, prefix: str, suffix: str) -> str:
        return self.layout.format(*self.tokens, prefix=prefix, suffix=suffix)


_PREFIX_FIRST = "{0}{prefix}{1}{suffix}{2}"
_FAMILIES = (
    Infill(("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"), _PREFIX_FIRST),  # Qwen, CodeGemma, Granite 4
    Infill(("<fim_prefix>", "<fim_suffix>", "<fim_middle>"), _PREFIX_FIRST),  # StarCoder, Granite 3
    Infill(("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"), _PREFIX_FIRST),  # DeepSeek
    Infill(("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"), _PREFIX_FIRST),  # GLM
    Infill(("[SUFFIX]", "[PREFIX]"), "{0}{suffix}{1}{prefix}"),  # Codestral
)
# Besides the model's own stop tokens, these end the middle.
ENDS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|fim_pad|>",
    "<fim_pad>",
    "<|file_sep|>",
    "<file_sep>",
    "<|file_separator|>",
)


def infill_of(added_tokens: Collection[str]) -> Infill | None:
    return next((family for family in _FAMILIES if all(name in added_tokens for name in family.tokens)), None)
