"""Let a model draft for a target that has another tokenizer (compare Timor et al. 2025, arXiv 2502.05202).

The draft reads each target token as its own tokens for the same text. Each of its own tokens then votes for the
target token with which its text begins. That gives a distribution over the target's vocabulary, which is drawn
from and verified like any other, so a poor match costs acceptance and never exactness.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from spec_plugins import Call, ConfigError, DraftRunner, UnsupportedError

from ._shared import load_tokenizer, vocab_size

_NOT_TEXT = "\N{REPLACEMENT CHARACTER}"


class Vocabulary:
    """The text of each token, and the way back from text to tokens."""

    def __init__(self, tokenizer: Any) -> None:
        ids = sorted(tokenizer.get_vocab().values())
        # Decoders drop the space before a text's first word, so each token is decoded after another.
        anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
        lead, *texts = tokenizer.batch_decode(
            [anchor, *([*anchor, i] for i in ids)], clean_up_tokenization_spaces=False
        )
        self.texts = {i: text[len(lead) :] for i, text in zip(ids, texts, strict=True)}
        for i, piece in zip(ids, tokenizer.convert_ids_to_tokens(ids), strict=True):
            if _NOT_TEXT in self.texts[i]:  # part of a character, which only the same piece can match
                self.texts[i] = _NOT_TEXT + piece
        self._ids = {text: i for i, text in self.texts.items() if text}

    def spell(self, text: str, at_most: int | None = None) -> list[int]:
        """Tokens for `text`, the longest first. What has none is skipped."""
        if text.startswith(_NOT_TEXT):
            return [self._ids[text]] if text in self._ids else []
        tokens: list[int] = []
        while text and len(tokens) != at_most:
            length = next((n for n in range(len(text), 0, -1) if text[:n] in self._ids), 0)
            tokens += [self._ids[text[:length]]] if length else []
            text = text[length or 1 :]
        return tokens


class Bridge:
    """Between two vocabularies. It is built once for a pair of tokenizers."""

    def __init__(self, draft_tokenizer: Any, target_tokenizer: Any) -> None:
        self._draft, self._target = Vocabulary(draft_tokenizer), Vocabulary(target_tokenizer)
        votes = {i: self._target.spell(text, at_most=1) for i, text in self._draft.texts.items()}
        if None not in (draft_tokenizer.eos_token_id, target_tokenizer.eos_token_id):
            votes[draft_tokenizer.eos_token_id] = [target_tokenizer.eos_token_id]
        self._size = max(self._target.texts) + 1  # and the vote of a token that has no match goes there
        self._votes = torch.tensor([(votes.get(i) or [self._size])[0] for i in range(max(votes) + 1)], device="cpu")

    def to_draft(self, tokens: Sequence[int]) -> list[int]:
        return [spelt for token in tokens for spelt in self._draft.spell(self._target.texts.get(token, ""))]

    def to_target(self, logits: Tensor) -> Tensor:
        probs = logits[: len(self._votes)].float().softmax(-1).cpu()  # where the sum below has a fixed order
        return probs.new_zeros(self._size + 1).index_add_(0, self._votes[: len(probs)], probs)[:-1].log()


class BridgedRunner:
    """A runner that takes the target's tokens, and gives logits for them."""

    def __init__(self, runner: DraftRunner, bridge: Bridge) -> None:
        self._runner, self._bridge = runner, bridge
        self._known: dict[int, tuple[list[int], list[int]]] = {}  # by row: the start of a sequence, and its spelling

    def next_logits(self, sequences: Mapping[int, Sequence[int]], guess: Sequence[int] = ()) -> dict[int, Tensor]:
        logits = self._runner.next_logits({row: self._spell(row, list(ids)) or [0] for row, ids in sequences.items()})
        return {row: self._bridge.to_target(found) for row, found in logits.items()}

    def draw_on_device(self, requests: object) -> bool:
        return False  # each token has to be spelt on the host

    def _spell(self, row: int, tokens: list[int]) -> list[int]:
        """Only the last tokens can be a draft's, and change, so the rest are spelt once."""
        start, spelt = self._known.get(row, ([], []))
        if tokens[: len(start)] != start:
            start, spelt = [], []
        final = tokens[len(start) : max(0, len(tokens) - 32)]
        start, spelt = self._known[row] = start + final, spelt + self._bridge.to_draft(final)
        return spelt + self._bridge.to_draft(tokens[len(start) :])


def find_bridge(call: Call, draft: Any, tokenizer: Any) -> Bridge | None:
    """None if the two models share a tokenizer, or if one of the tokenizers cannot be found."""
    names = tokenizer or draft.name_or_path, call.tokenizer or call.target.name_or_path
    return call.cached(("bridge", *names), lambda: _build(call, draft, names, required=tokenizer is not None))


def _build(call: Call, draft: Any, names: Sequence[Any], required: bool) -> Bridge | None:
    ours, theirs = load_tokenizer(names[0], draft), load_tokenizer(names[1], call.target)
    if ours is None or theirs is None:
        _report_missing("draft" if ours is None else "target", draft, call.target, required)
        return None
    vocabularies = ours.get_vocab(), theirs.get_vocab()
    if len(vocabularies[0].items() & vocabularies[1].items()) > 0.95 * min(map(len, vocabularies)):
        return None  # models of one family differ in a few special tokens
    if draft.config.is_encoder_decoder:
        raise UnsupportedError("An encoder-decoder cannot draft for a target that has another tokenizer.")
    return Bridge(ours, theirs)


def _report_missing(whose: str, draft: Any, target: Any, required: bool) -> None:
    """Sizes alone prove nothing, since models of one family pad their vocabularies differently."""
    advice = "Give it as the option 'tokenizer'." if whose == "draft" else "Pass tokenizer= to generate."
    if required:
        raise ConfigError(f"Cannot load the {whose}'s tokenizer. {advice}")
    sizes = vocab_size(draft), vocab_size(target)
    ends = [model.generation_config.eos_token_id for model in (draft, target)]
    if sizes[0] != sizes[1] and None not in ends and not torch.isin(*map(torch.tensor, ends)).any():
        warnings.warn(
            f"The draft model seems to have another tokenizer than the target ({sizes[0]} tokens against {sizes[1]}), "
            f"and the {whose}'s cannot be found. The output stays exact, but few drafts will be accepted. {advice}",
            stacklevel=1,
        )
