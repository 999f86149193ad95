"""Which logits processors may be called in another order than plain decoding's: for a draft, or for one row."""

import copy
import math
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

_MARK = "_spec_plugins_stateless"

_SHORTLIST = 1024  # tokens
# transformers' processors that look only at the values of the scores, and not at which token has which score.
_BY_VALUE = {
    "EpsilonLogitsWarper",
    "EtaLogitsWarper",
    "InfNanRemoveLogitsProcessor",
    "LogitNormalization",
    "MinPLogitsWarper",
    "TemperatureLogitsWarper",
    "TopKLogitsWarper",
    "TopPLogitsWarper",
    "TypicalLogitsWarper",
}
# Processors that do not look at `input_ids` at all, so that one call serves every position of a block.
_IGNORE_IDS = _BY_VALUE | {"SuppressTokensLogitsProcessor"}
# transformers' processors that keep no state and treat each row by itself. A subclass of one may do otherwise.
_BUILT_IN = _IGNORE_IDS | {
    "ExponentialDecayLengthPenalty",
    "ForcedBOSTokenLogitsProcessor",
    "ForcedEOSTokenLogitsProcessor",
    "MinLengthLogitsProcessor",
    "MinNewTokensLengthLogitsProcessor",
    "NoBadWordsLogitsProcessor",
    "NoRepeatNGramLogitsProcessor",
    "RepetitionPenaltyLogitsProcessor",
    "SequenceBiasLogitsProcessor",
    "SuppressTokensAtBeginLogitsProcessor",
    "WhisperTimeStampLogitsProcessor",
}


def stateless(processor: T) -> T:
    """Vouch that a logits processor, or every instance of exactly this class, needs only the row that it is given.

    It may then shape drafts, which raises acceptance, and the rows of a batch need not wait for each other.

    For a forward hook, it vouches that the hook either only watches, or changes each position by that position alone.
    The hook then sees passes with draft tokens. Without that, a model with a hook decodes plainly.
    """
    setattr(processor, _MARK, True)
    return processor


def is_stateless(processor: Any) -> bool:
    """A bound method has the attributes of its function, so it can be marked where its class is defined."""
    is_marked = _MARK in vars(type(processor)) or _MARK in getattr(processor, "__dict__", ())
    return is_marked or _is_among(_BUILT_IN, processor)


def ignores_ids(processor: Any) -> bool:
    return _is_among(_IGNORE_IDS, processor)


def reads_id_set(processor: Any) -> bool:
    """Return whether `processor` looks only at which tokens occur, so that its `input_ids` can be padded."""
    is_penalty = _is_among({"RepetitionPenaltyLogitsProcessor"}, processor)
    return is_penalty and processor.prompt_ignore_length is None


def settings_of(processor: Any) -> Hashable | None:
    """Return the settings that decide what `processor` does, or None unless they are known to be plain numbers."""
    if not (ignores_ids(processor) or reads_id_set(processor)):
        return None
    values = vars(processor)
    is_plain = all(isinstance(value, int | float | None) for value in values.values())
    return (type(processor).__name__, *values.items()) if is_plain else None


def apply_to_draft(processors: Sequence[Any], ids: Any, scores: Any) -> Any:
    """Return nearly what `processors` make of `scores` [rows, vocab]. A draft may use any recorded distribution.

    Top-p sorts the whole vocabulary, which can take as long as a draft step. Here it sorts the likeliest tokens.
    """
    for index, processor in enumerate(processors):
        rest = processors[index:]
        sorts = _is_among({"TopPLogitsWarper"}, processor) and scores.shape[-1] > _SHORTLIST
        if sorts and all(_is_among(_BY_VALUE, later) for later in rest):
            top = scores.topk(_SHORTLIST, sorted=False)
            kept = apply_to_draft(rest, ids, top.values)
            return scores.new_full(scores.shape, -math.inf).scatter_(-1, top.indices, kept)
        scores = processor(ids, scores)
    return scores


def _is_among(names: set[str], processor: Any) -> bool:
    return type(processor).__module__ == "transformers.generation.logits_process" and type(processor).__name__ in names


def for_row(processor: Any, row: int) -> Any:
    """Return a processor as it acts on one row. The repetition penalty may hold each row's length of padding."""
    lengths: Any = getattr(processor, "prompt_ignore_length", None)
    if getattr(lengths, "ndim", 0) == 1 and is_stateless(processor):
        processor = copy.copy(processor)
        processor.prompt_ignore_length = lengths[row : row + 1]
    return processor
