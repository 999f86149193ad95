"""Let a model draft for a target that has another tokenizer (compare Timor et al. 2025, arXiv 2502.05202).

The draft model reads each target token as its own tokens for the same text. The probability of each draft token then
goes to the target token with which its text begins. That gives a distribution over the target's vocabulary, which is
sampled and verified like any other, so a poor match lowers the acceptance rate and the output stays exact.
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
        """Tokenize `text` greedily, by the longest matching token. Characters that no token covers are skipped."""
        if text.startswith(_NOT_TEXT):
            return [self._ids[text]] if text in self._ids else []
        tokens: list[int] = []
        while text and len(tokens) != at_most:
            length = next((n for n in range(len(text), 0, -1) if text[:n] in self._ids), 0)
            if length:
                tokens.append(self._ids[text[:length]])
            text = text[length or 1 :]
        return tokens


class Bridge:
    """Translates between the draft's vocabulary and the target's. It is built once for a pair of tokenizers."""

    def __init__(self, draft_tokenizer: Any, target_tokenizer: Any) -> None:
        self._draft = Vocabulary(draft_tokenizer)
        self._target = Vocabulary(target_tokenizer)
        # Each draft token votes for the target token with which its text begins.
        votes = {i: self._target.spell(text, at_most=1) for i, text in self._draft.texts.items()}
        if None not in (draft_tokenizer.eos_token_id, target_tokenizer.eos_token_id):
            votes[draft_tokenizer.eos_token_id] = [target_tokenizer.eos_token_id]
        self._size = max(self._target.texts) + 1  # also the spare id that draft tokens without a match vote for
        self._votes = torch.tensor([(votes.get(i) or [self._size])[0] for i in range(max(votes) + 1)], device="cpu")

    def to_draft(self, tokens: Sequence[int]) -> list[int]:
        return [spelt for token in tokens for spelt in self._draft.spell(self._target.texts.get(token, ""))]

    def to_target(self, logits: Tensor) -> Tensor:
        probs = logits[: len(self._votes)].float().softmax(-1).cpu()  # `index_add_` is deterministic on the CPU
        return probs.new_zeros(self._size + 1).index_add_(0, self._votes[: len(probs)], probs)[:-1].log()


class BridgedRunner:
    """Wraps a draft model's runner, so that it takes the target's tokens and returns logits over its vocabulary."""

    def __init__(self, runner: DraftRunner, bridge: Bridge) -> None:
        self._runner = runner
        self._bridge = bridge
        self._known: dict[int, tuple[list[int], list[int]]] = {}  # by row: a prefix, in target and in draft tokens

    def next_logits(self, sequences: Mapping[int, Sequence[int]], guess: Sequence[int] = ()) -> dict[int, Tensor]:
        logits = self._runner.next_logits({row: self._spell(row, list(ids)) or [0] for row, ids in sequences.items()})
        return {row: self._bridge.to_target(row_logits) for row, row_logits in logits.items()}

    def draw_on_device(self, requests: object) -> bool:
        return False  # each token has to be translated on the host

    def _spell(self, row: int, tokens: list[int]) -> list[int]:
        """Translate `tokens` for the draft model. Only drafted tokens at the end can change, so cache the prefix."""
        prefix, spelt = self._known.get(row, ([], []))
        if tokens[: len(prefix)] != prefix:
            prefix = []
            spelt = []
        settled = tokens[len(prefix) : max(0, len(tokens) - 32)]
        prefix = prefix + settled
        spelt = spelt + self._bridge.to_draft(settled)
        self._known[row] = prefix, spelt
        return spelt + self._bridge.to_draft(tokens[len(prefix) :])


def find_bridge(call: Call, draft: Any, tokenizer: Any) -> Bridge | None:
    """None if the two models share a tokenizer, or if one of the tokenizers cannot be found."""
    names = tokenizer or draft.name_or_path, call.tokenizer or call.target.name_or_path
    return call.cached(("bridge", *names), lambda: _build(call, draft, names, required=tokenizer is not None))


def _build(call: Call, draft: Any, names: Sequence[Any], required: bool) -> Bridge | None:
    draft_tokenizer = load_tokenizer(names[0], draft)
    target_tokenizer = load_tokenizer(names[1], call.target)
    if draft_tokenizer is None or target_tokenizer is None:
        _report_missing("draft" if draft_tokenizer is None else "target", draft, call.target, required)
        return None
    draft_vocab = draft_tokenizer.get_vocab()
    target_vocab = target_tokenizer.get_vocab()
    if len(draft_vocab.items() & target_vocab.items()) > 0.95 * min(len(draft_vocab), len(target_vocab)):
        return None  # models of one family differ in a few special tokens
    if draft.config.is_encoder_decoder:
        raise UnsupportedError("An encoder-decoder cannot draft for a target that has another tokenizer.")
    return Bridge(draft_tokenizer, target_tokenizer)


def _report_missing(whose: str, draft: Any, target: Any, required: bool) -> None:
    """Raise if the missing tokenizer is `required`. Otherwise warn if the two models seem to have different ones.

    Vocabulary sizes alone prove nothing, since models of one family pad their vocabularies differently.
    """
    advice = "Give it as the option 'tokenizer'." if whose == "draft" else "Pass tokenizer= to generate."
    if required:
        raise ConfigError(f"Cannot load the {whose}'s tokenizer. {advice}")
    sizes = vocab_size(draft), vocab_size(target)
    eos_ids = [model.generation_config.eos_token_id for model in (draft, target)]
    if sizes[0] != sizes[1] and None not in eos_ids and not torch.isin(*map(torch.tensor, eos_ids)).any():
        warnings.warn(
            f"The draft model seems to have another tokenizer than the target ({sizes[0]} tokens against {sizes[1]}), "
            f"and the {whose}'s cannot be found. The output stays exact, but few drafts will be accepted. {advice}",
            stacklevel=1,
        )
