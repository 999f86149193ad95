"""Compare each kind of call with plain `generate` on the same device."""

import copy
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from spec_plugins.conformance import distribution
from spec_plugins.conformance.checks import NotApplicable
from spec_plugins.conformance.device.models import Sizes, llama, save_head
from spec_plugins.conformance.spy import Failure
from spec_plugins.conformance.subject import Branching, tiny_model
from spec_plugins.engine.standalone import standalone_engine
from spec_plugins.hook import enable
from spec_plugins.probe.checks import FLOAT32_TOLERANCE, ROUGH_TOLERANCE, agree
from spec_plugins.quantization.model_copy import quantized_copy
from spec_plugins.stats import Speculation

_SIZES = Sizes(32, 256, 256, 2, 4, 2)  # a head size of 64 takes the attention kernels that real models do
_PROMPTS = [[5, 9, 14, 5, 9, 30, 7, 5, 9], [3, 11, 3, 11], [8, 2, 21, 4, 17, 8, 2]]
_NEW_TOKENS = 16
_DRAFT_TOKENS = 4
_NOISE = 0.05  # as a share of a weight's standard deviation: the draft is then often right, and often wrong


class Bench:
    """The tiny models on which one path (such as eager or static) is compared with plain `generate`."""

    def __init__(self, device: torch.device, path: str, engine: dict[str, Any], folder: Path) -> None:
        self.device = device
        self._path = path
        self._engine = engine
        self._folder = folder

    @cached_property
    def _pair(self) -> tuple[Any, Any]:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            target = llama(_SIZES, torch.device("cpu"), torch.float32, initializer_range=0.08)
            draft = copy.deepcopy(target)
            for weight in draft.parameters():
                weight += _NOISE * weight.std() * torch.randn_like(weight)
        return target, draft

    def models(self, dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
        """Return a new enabled target, and a draft model for it."""
        target, draft = (copy.deepcopy(model).to(self.device, dtype) for model in self._pair)
        return enable(target), draft

    def head(self) -> str:
        return save_head(_SIZES, torch.float32, self._folder)

    def assistant(self, **keys: Any) -> dict[str, Any]:
        return {"draft_tokens": _DRAFT_TOKENS, "engine": self._engine, **keys}

    def compare(self, target: Any, assistant: dict[str, Any], rows: int = len(_PROMPTS), **settings: Any) -> str:
        """Raise unless the logits agree up to any token that differs, which is then a near-tie. Return the counts."""
        width = max(map(len, _PROMPTS[:rows]))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in _PROMPTS[:rows]], device=self.device)
        settings |= {"max_new_tokens": _NEW_TOKENS, "return_dict_in_generate": True, "output_logits": True}
        outputs = []
        for candidate in (False, assistant):
            torch.manual_seed(0)
            outputs.append(target.generate(ids, attention_mask=(ids != 0).long(), assistant=candidate, **settings))
        (plain_logits, plain), (our_logits, ours) = (
            (torch.stack(output.logits, 1).cpu(), output.sequences[:, width:].cpu()) for output in outputs
        )
        is_rough = target.dtype != torch.float32
        same_so_far = torch.nn.functional.pad((plain == ours).long(), (1, -1), value=1).cumprod(1).bool()
        tolerance = ROUGH_TOLERANCE if is_rough else FLOAT32_TOLERANCE
        if not agree(our_logits[same_so_far], plain_logits[same_so_far], tolerance):
            raise Failure("its logits are not plain decoding's")
        if not (plain.equal(ours) or (is_rough and our_logits.argmax(-1).equal(ours))):
            raise Failure(f"it gave {ours.tolist()}, and plain decoding {plain.tolist()}")
        return self.counts(outputs[1].speculation) + ("" if plain.equal(ours) else "; parts at a near-tie")

    def counts(self, stats: Speculation) -> str:
        """Raise if the call took another path than the one under test, or drafted nothing."""
        if self._path != "default":
            for part in stats.paths.keys() & {"target", "draft"}:
                # A head runs with static shapes even on the eager path.
                is_head = self._path == "eager" and stats.paths[part] == "static"
                if stats.paths[part] != self._path and not is_head:
                    raise Failure(f"the {part} took the path {stats.paths[part]!r}: {stats.reasons.get(part)}")
        if not stats.drafted:
            raise Failure(f"nothing was drafted: {stats.reasons}")
        return f"{stats.accepted} of {stats.drafted} accepted"


def lookups(bench: Bench) -> str:
    return bench.compare(bench.models()[0], bench.assistant(drafter="auto"))


def draft_model(bench: Bench) -> str:
    target, draft = bench.models()
    return bench.compare(target, bench.assistant(model=draft), rows=1)


def trees(bench: Bench) -> str:
    target, draft = bench.models()
    return bench.compare(target, bench.assistant(drafter=Branching(draft), draft_tokens=8), repetition_penalty=1.3)


def head(bench: Bench) -> str:
    return bench.compare(bench.models()[0], bench.assistant(model=bench.head()))


def self_draft(bench: Bench) -> str:
    target = bench.models()[0]
    if quantized_copy(target, only_if_fast=True) is None:
        raise NotApplicable("the device has no fast operator for quantized weights")
    return bench.compare(target, bench.assistant(drafter="self"))


def sixteen_bits(bench: Bench) -> str:
    target, draft = bench.models(sixteen_bit_dtype(bench.device))
    return bench.compare(target, bench.assistant(model=draft))


def coupled(bench: Bench) -> str:
    target, draft = bench.models()
    return bench.compare(target, bench.assistant(model=draft, verifier="coupled"), do_sample=True, top_p=0.9)


def sampling(bench: Bench) -> str:
    target, draft = (tiny_model(distribution.VOCAB_SIZE, noisy).to(bench.device) for noisy in (False, True))
    assistant = bench.assistant(drafter=Branching(draft), draft_tokens=4)
    torch.manual_seed(0)
    p = distribution.p_value(enable(target), assistant, 20, 50, temperature=1.5)
    if p < distribution.SIGNIFICANCE:
        raise Failure(f"1000 samples do not have the target's distribution (p={p:.1g})")
    return f"1000 samples, p={p:.2f}"


def serving(bench: Bench) -> str:
    """Requests join a running batch, and leave it at different times."""
    target, draft = bench.models()
    lengths = [_NEW_TOKENS, _NEW_TOKENS // 4, _NEW_TOKENS // 2]
    with standalone_engine(target, bench.assistant(model=draft), len(_PROMPTS)) as (engine, make_request):
        requests = [make_request(ids, max_new_tokens=length) for ids, length in zip(_PROMPTS, lengths, strict=True)]
        for request in requests:
            engine.add(request)
            engine.step()
        while engine.has_unfinished_requests:
            engine.step()
    for request, prompt, length in zip(requests, _PROMPTS, lengths, strict=True):
        if request.error:
            raise request.error
        ids = torch.tensor([prompt], device=bench.device)
        plain = target.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=length)[0, len(prompt) :]
        if request.output_ids != plain.tolist():
            raise Failure(f"a request gave {request.output_ids}, and plain decoding {plain.tolist()}")
    return bench.counts(engine.stats)


def sixteen_bit_dtype(device: torch.device) -> torch.dtype:
    is_old_gpu = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if is_old_gpu else torch.bfloat16


CHECKS: dict[str, Callable[[Bench], str]] = {
    "lookups": lookups,
    "draft model": draft_model,
    "trees": trees,
    "head": head,
    "quantized copy": self_draft,
    "16 bits": sixteen_bits,
    "coupled sampling": coupled,
    "distribution": sampling,
    "serving": serving,
}
