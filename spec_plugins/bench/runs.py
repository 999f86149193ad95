"""Time every method on every prompt, interleaved, so that a machine's drift falls on all of them alike."""

import platform
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from spec_plugins import traits
from spec_plugins.bench.memory import peak_bytes
from spec_plugins.bench.methods import Method
from spec_plugins.bench.prompts import Prompt
from spec_plugins.bench.results import Results, Run
from spec_plugins.placement import is_first_process, processes
from spec_plugins.stats import record
from spec_plugins.workload import Workload

_WARM_UP_PROMPT = "Count from one to twenty: one, two, three, one, two,"
_WARM_UP_TOKENS = 6


class _Clock:
    """A streamer that notes when each piece of output arrives. The first piece is the prompt."""

    def __init__(self) -> None:
        self.pieces: list[tuple[float, torch.Size]] = []

    def put(self, tokens: Tensor) -> None:
        self.pieces.append((time.perf_counter(), tokens.shape))

    def end(self) -> None:
        pass


@dataclass
class Bench:
    workload: Workload
    methods: list[Method]
    batches: list[list[Prompt]]
    seed: int
    results: Results = field(default_factory=Results)

    def run(self, repeats: int, memory: bool, save_to: str | None) -> None:
        """Fill in `results`. It only ever holds prompts that every method has finished."""
        if save_to:
            self.results.save(save_to)  # a path that cannot be written fails now
        progress = partial(tqdm, disable=not is_first_process())
        texts = [[prompt.text for prompt in batch] for batch in self.batches]
        if memory:  # first, while this process holds no model
            longest = max(texts, key=lambda batch: max(map(len, batch)))
            for method in progress(self.methods, desc="memory", unit="method"):
                self.results.peak_bytes[method.name] = peak_bytes(self.workload, method, longest)
        model, tokenizer = self.workload.load()
        self.results.setting = self._setting(model)
        inputs = [self.workload.arguments(model, tokenizer, batch) for batch in texts]
        warm_up = self.workload.arguments(model, tokenizer, [_WARM_UP_PROMPT]) | {"max_new_tokens": _WARM_UP_TOKENS}
        lineup = []
        for method in progress(self.methods, desc="warm-up", unit="method"):
            own = method.adapted(self.workload).load()[0] if method.unquantized else model
            torch.manual_seed(self.seed)  # or a sharded target's ranks would sample apart
            lineup.append((method.name, own, method.first_run(own, warm_up)))

        jobs = [(repeat, *job) for repeat in range(repeats) for job in zip(self.batches, inputs, strict=True)]
        with progress(total=len(jobs) * len(lineup), desc="timing", unit="run", smoothing=0) as bar:
            for index, (repeat, batch, arguments) in enumerate(jobs):
                runs, turn = {}, index % len(lineup)
                task = "+".join(dict.fromkeys(prompt.task for prompt in batch))
                for name, own, extra in lineup[turn:] + lineup[:turn]:  # each method takes its turn at going first
                    torch.manual_seed(self.seed + index)
                    if is_first_process():
                        runs[name] = Run(name, task, batch[0].line, repeat, **_time(own, arguments | extra))
                    else:  # it takes part in the passes, and streams nothing that could be timed
                        own.generate(**arguments | extra)
                    bar.update()
                self.results.runs += [runs[name] for name, *_ in lineup if name in runs]
                if save_to:
                    self.results.save(save_to)

    def _setting(self, model: Any) -> dict[str, Any]:
        device, placement = traits.input_device(model), self.workload.placement
        cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
        return {
            "model": self.workload.model,
            "dtype": str(model.dtype).removeprefix("torch."),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device} ({cpu})",
            "quantize": placement.quantize,
            "disk_layers": placement.disk_layers,
            "processes": processes(),
            "raw": self.workload.raw,
            "generation": self.workload.settings,
            "batch_size": len(self.batches[0]),
            "seed": self.seed,
            "versions": {name: version(name) for name in ("spec-plugins", "torch", "transformers")},
        }


def _time(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    clock, passes = _Clock(), []
    # Ours counts its own passes, and a hook would keep it from capturing graphs.
    counting = nullcontext() if arguments["assistant"] else model.register_forward_pre_hook(lambda *_: passes.append(1))
    with counting, record() as ours:
        start = time.perf_counter()
        sequences = model.generate(**arguments, streamer=clock).tolist()
        end = time.perf_counter()
    (_, prompt_shape), (first_time, first_shape) = clock.pieces[:2]
    eos = model.generation_config.eos_token_id
    ends = eos if isinstance(eos, list) else [eos]
    tokens = [token for row in sequences for token in _through_first(ends, row[prompt_shape[-1] :])]
    return {
        "prompt_tokens": int(arguments["attention_mask"].sum()),
        "tokens": tokens,
        "seconds": end - start,
        "decode_tokens": len(tokens) - first_shape.numel(),
        "decode_seconds": end - first_time,
        "target_passes": ours[0].target_passes if ours else len(passes),
        "drafted": ours[0].drafted if ours else None,
        "accepted": ours[0].accepted if ours else None,
    }


def _through_first(ends: list[int | None], row: list[int]) -> list[int]:
    return row[: next((place + 1 for place, token in enumerate(row) if token in ends), len(row))]
