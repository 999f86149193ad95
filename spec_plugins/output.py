"""The sequence being generated, and all that watches it grow: processors, stopping criteria and the streamer.

They get the calls that plain decoding would make, in the same order, and never see a rejected token.
"""

from typing import Any

import torch
import transformers
from torch import Tensor

from spec_plugins import compat

# Exactly these types, not their subclasses, keep no state between calls, so they may also shape a draft.
_STATELESS = frozenset(
    getattr(transformers, name)
    for name in (
        "EpsilonLogitsWarper",
        "EtaLogitsWarper",
        "MinLengthLogitsProcessor",
        "MinNewTokensLengthLogitsProcessor",
        "MinPLogitsWarper",
        "NoBadWordsLogitsProcessor",
        "NoRepeatNGramLogitsProcessor",
        "RepetitionPenaltyLogitsProcessor",
        "SequenceBiasLogitsProcessor",
        "SuppressTokensLogitsProcessor",
        "TemperatureLogitsWarper",
        "TopKLogitsWarper",
        "TopPLogitsWarper",
        "TypicalLogitsWarper",
    )
)


class Output:
    """One sequence. `process` and `commit` alternate, once for each new token."""

    def __init__(self, ids: Tensor, config: Any, processors: Any, criteria: Any, streamer: Any) -> None:
        self.ids = ids  # [1, length], the prompt included
        self.device = ids.device
        self.sampling = bool(config.do_sample)
        self.eos_tokens = compat.eos_tokens(config)
        self.vocab_size = 0  # known from the first logits
        self.finished = False
        self._config, self._processors, self._criteria, self._streamer = config, processors, criteria, streamer
        self._stateless = [processor for processor in processors if type(processor) in _STATELESS]
        keep = config.return_dict_in_generate
        self._scores: tuple[Tensor, ...] | None = () if keep and config.output_scores else None
        self._logits: tuple[Tensor, ...] | None = () if keep and config.output_logits else None

    @property
    def room(self) -> int:
        """How many more tokens the length limit allows."""
        return self._criteria.max_length - self.ids.shape[1]

    @property
    def passes_per_token(self) -> int:
        """Passes that the processors make through the target themselves, for classifier-free guidance."""
        guidance = transformers.UnbatchedClassifierFreeGuidanceLogitsProcessor
        return sum(isinstance(processor, guidance) for processor in self._processors)

    def process(self, logits: Tensor) -> Tensor:
        """The target's scores [vocab] for the next token, from its logits [vocab]."""
        self.vocab_size = len(logits)
        logits = logits[None].to(self.device, torch.float32, copy=True)
        scores = self._processors(self.ids, logits)
        if self._scores is not None:
            self._scores += (scores,)
        if self._logits is not None:
            self._logits += (logits,)
        return scores[0]

    def preview(self, draft: list[int], logits: Tensor) -> Tensor:
        """A draft's scores for the token after `draft`, under those processors that cannot tell they were asked."""
        ids = torch.cat([self.ids, self.ids.new_tensor([draft])], dim=1)
        scores = logits[None]
        for processor in self._stateless:
            scores = processor(ids, scores)
        return scores[0]

    def commit(self, token: int) -> None:
        new = torch.tensor([token], device=self.device)
        self.ids = torch.cat([self.ids, new[None]], dim=1)
        self.finished = bool(self._criteria(self.ids, self._scores).all())
        if self._streamer is not None:
            self._streamer.put(new.cpu())

    def close(self, cache: Any) -> Any:
        """End the stream, and return what `generate` returns."""
        if self._streamer is not None:
            self._streamer.end()
        if not self._config.return_dict_in_generate:
            return self.ids
        return compat.generate_output(self.ids, self._scores, self._logits, cache)
