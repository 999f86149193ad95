"""One timed call of `generate`, and what is noted of its output afterwards."""

import inspect
import time
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spec_plugins.bench.results import Run, Sample
from spec_plugins.prompts import Prompt
from spec_plugins.stats import Speculation, record
from spec_plugins.utils.detokenizer import Detokenizer
from spec_plugins.workload.placement import is_first_process


class _Clock:
    """A streamer that notes when each piece of output arrives. The first piece is the prompt."""

    def __init__(self) -> None:
        self.pieces: list[tuple[float, int]] = []

    def put(self, tokens: Tensor) -> None:
        self.pieces.append((time.perf_counter(), tokens.numel()))

    def end(self) -> None:
        pass


@dataclass(frozen=True)
class Job:
    """One batch of prompts, for each method in turn."""

    prompts: list[Prompt]
    arguments: dict[str, Any]  # of `generate`
    tokenizer: Any
    repeat: int
    seed: int

    def run(self, name: str, model: Any, extra: dict[str, Any], scorer: Any) -> Run | None:
        """Time one method. Returns None on a sharded target's later ranks, which run the passes but stream nothing."""
        clock = _Clock()
        passes = []
        # This package's methods count their own passes, and a hook would keep them from capturing graphs.
        counting = nullcontext() if extra["assistant"] else model.register_forward_pre_hook(lambda *_: passes.append(1))
        torch.manual_seed(self.seed)
        with counting, record() as recorded:
            start = time.perf_counter()
            sequences = model.generate(**self.arguments | extra, streamer=clock).tolist()
            end = time.perf_counter()
        stats = recorded[0] if recorded else Speculation(target_passes=len(passes))
        scorer = scorer if self.arguments["do_sample"] else None
        samples = [self._sample(model, row, sequence, stats, scorer) for row, sequence in enumerate(sequences)]
        if not is_first_process():
            return None
        first_time, first_tokens = clock.pieces[1]
        return Run(
            method=name,
            task="+".join(dict.fromkeys(prompt.task for prompt in self.prompts)),
            line=self.prompts[0].line,
            repeat=self.repeat,
            prompt_tokens=int(self.arguments["attention_mask"].sum()),
            samples=samples,
            seconds=end - start,
            decode_tokens=sum(len(sample.tokens) for sample in samples) - first_tokens,
            decode_seconds=end - first_time,
            target_passes=stats.target_passes,
            drafted=stats.drafted,
            accepted=stats.accepted,
            phases=stats.seconds,
            in_step=stats.paths.get("rows") == "in step",
        )

    def _sample(self, model: Any, row: int, sequence: list[int], stats: Speculation, scorer: Any) -> Sample:
        ids = self.arguments["input_ids"][row]
        mask = self.arguments["attention_mask"][row]
        tokens = sequence[1 if model.config.is_encoder_decoder else len(ids) :]
        eos = model.generation_config.eos_token_id
        eos_ids = eos if isinstance(eos, list) else [eos]
        length = next((place + 1 for place, token in enumerate(tokens) if token in eos_ids), len(tokens))
        tokens = tokens[:length]
        return Sample(
            prompt=self.prompts[row].text,
            tokens=tokens,
            pieces=list(map(Detokenizer(self.tokenizer), tokens)),
            origins=stats.origins[row][: len(tokens)] if stats.origins else None,
            passes=stats.row_passes[row] if stats.row_passes else None,
            log_prob=None if scorer is None else _log_prob(scorer, ids[mask != 0], sequence[0], tokens),
        )


@torch.no_grad()
def _log_prob(model: Any, prompt: Tensor, decoder_start: int, tokens: list[int]) -> float:
    """The mean log-probability of `tokens`. It comes from one plain pass, so that no method scores its own output."""
    new = prompt.new_tensor(tokens)
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": prompt[None], "decoder_input_ids": prompt.new_tensor([[decoder_start, *tokens[:-1]]])}
    else:
        inputs = {"input_ids": torch.cat([prompt, new[:-1]])[None]}
    keep = {"logits_to_keep": len(new)} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    logits = model(**inputs, **keep, use_cache=False).logits[0, -len(new) :]
    return -float(torch.nn.functional.cross_entropy(logits.float(), new.to(logits.device)))
