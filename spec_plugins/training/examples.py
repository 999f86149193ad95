"""The target's answers, with the logits and hidden states that it had as it wrote them.

A drafter that proposes nothing records them, so they cost no second pass and are what a real drafter will get.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from spec_plugins.api.drafter import Call, Drafter, DraftRequest, DraftState, Features, Scored
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.utils import files

TOP_K = 32  # of the target's logits at each position
_ROUNDING = 0.25  # another device or kernel may move the logits by this share of their standard deviation


class Example(NamedTuple):
    tokens: Tensor  # [length]: the prompt, and the answer but for its last two tokens
    top_ids: Tensor  # [labelled, TOP_K]: the likeliest successors of each of the answer's `tokens`
    top_logits: Tensor
    taps: Tensor  # [length, layers * width]
    source: Tensor  # the encoder's ids, if the target has an encoder

    @classmethod
    def load(cls, path: Path, device: torch.device | str = "cpu") -> "Example":
        return cls(**{name: tensor.to(device) for name, tensor in load_file(path).items()})

    def save(self, path: Path) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self._asdict().items()}
        files.replace(path, lambda scratch: save_file(tensors, scratch))


def sizes(path: Path) -> tuple[int, int]:
    """Return how many tokens a saved example has, and how many of them are labelled."""
    with safe_open(path, "pt") as file:
        length, source, labelled = (file.get_slice(name).get_shape()[0] for name in ("tokens", "source", "top_ids"))
    return length + source, labelled


def answer(target: Any, arguments: Mapping[str, Any], layers: Sequence[int]) -> list[Example]:
    """Return an example for each row of the call `target.generate(**arguments)`."""
    recorder = _Recorder(layers)
    target.generate(**arguments, assistant={"drafter": recorder, "draft_tokens": 1})
    rows = zip(arguments["input_ids"], arguments["attention_mask"], strict=True)
    sources = [ids[mask != 0] if target.config.is_encoder_decoder else ids[:0] for ids, mask in rows]
    return [recorder.rows[row].example(source) for row, source in enumerate(sources)]


@torch.no_grad()
def is_from(target: Any, path: Path) -> bool:
    """Return whether `target` gives the logits of a saved example, as far as rounding lets that be told."""
    example = Example.load(path, ModelTraits(target).input_device)
    if not len(example.top_ids):
        return True
    inputs = {"input_ids": example.tokens[None]}
    if target.config.is_encoder_decoder:
        inputs = {"input_ids": example.source[None], "decoder_input_ids": example.tokens[None]}
    if max(example.tokens.max(), example.top_ids.max()) >= ModelTraits(target).config.vocab_size:
        return False
    logits = target(**inputs).logits[0, -len(example.top_ids) :].float().gather(-1, example.top_ids)
    saved = example.top_logits
    return bool((logits - saved).std(-1).mean() <= _ROUNDING * saved.std(-1).mean())


def distillation_loss(logits: Tensor, top_ids: Tensor, top_logits: Tensor, temperature: float) -> Tensor:
    """Return the mean cross-entropy of `logits` [tokens, vocab] against the target's distributions.

    `top_ids` are in the drafter's vocabulary, with -1 for a token that it lacks.
    """
    probs = (top_logits / temperature).softmax(-1) * (top_ids >= 0)
    return -(probs * logits.float().log_softmax(-1).gather(-1, top_ids.clamp(min=0))).sum(-1).mean()


@dataclass
class _Row:
    prompt_length: int
    tokens: list[int] = field(default_factory=list)
    taps: list[Tensor] = field(default_factory=list)
    tops: list[Any] = field(default_factory=list)  # what `topk` returned

    def example(self, source: Tensor) -> Example:
        length = self.prompt_length + len(self.tops)  # a drafter never gets the last round's logits
        ids = torch.cat([top.indices for top in self.tops]) if self.tops else torch.zeros(0, TOP_K).long()
        logits = torch.cat([top.values for top in self.tops]) if self.tops else torch.zeros(0, TOP_K)
        taps = torch.cat(self.taps)[:length] if self.taps else torch.zeros(length, 0)
        return Example(torch.tensor(self.tokens[:length]), ids, logits.float(), taps, source)


class _Recorder(Drafter, DraftState):
    """A drafter that proposes nothing, and records the target's logits and hidden states over one call."""

    supports_batches = True
    reads_logits = True

    def __init__(self, layers: Sequence[int]) -> None:
        self.target_layers = layers
        self.rows: dict[int, _Row] = {}

    def start(self, call: Call) -> DraftState:
        return self

    def propose(self, request: DraftRequest) -> list[int]:
        return []

    def on_prefill(self, features: Features) -> None:
        self.rows[features.row] = _Row(len(features.tokens))
        self.on_accept(features)

    def on_accept(self, features: Features) -> None:
        row = self.rows[features.row]
        row.tokens += features.tokens
        if taps := [features.hidden_states[layer] for layer in self.target_layers]:
            row.taps.append(torch.cat([tap.to(taps[0].device, torch.bfloat16) for tap in taps], dim=-1))

    def learn(self, scored: Scored) -> None:
        self.rows[scored.row].tops.append(scored.logits.topk(min(TOP_K, scored.logits.shape[-1])))
