"""`generate_batch` as a client of the engine: each prompt is a request, which joins the batch when a slot is free."""

import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tqdm import tqdm
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from spec_plugins.config import AssistantConfig
from spec_plugins.engine.builder import Resources
from spec_plugins.engine.standalone import ONE_SEQUENCE, default_num_seqs, standalone_engine
from spec_plugins.errors import ConfigError, UnsupportedError, describe
from spec_plugins.hf import compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.request import Request
from spec_plugins.stats import publish
from spec_plugins.target import Prompt

_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p")
# These are read by themselves, or mean nothing to continuous batching.
_OTHER_KNOWN = {"max_new_tokens", "num_return_sequences", "eos_token_id"}
_OTHER_KNOWN |= {"max_length", "use_cache", "bos_token_id", "pad_token_id", "cache_implementation"}
_OTHER_KNOWN |= {"disable_compile", "compile_config", "cache_config", "max_cache_len", "return_dict_in_generate"}


def generate_batch(
    model: Any,
    assistant: AssistantConfig,
    resources: Resources,
    inputs: Sequence[Sequence[int]],
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    record_timestamps: bool = False,
    progress_bar: bool = False,
    persistent_manager: bool = False,
    warmup: bool = True,
    max_new_tokens: int | None = None,
    **others: Any,
) -> dict[str, Any]:
    """Take the arguments of transformers' method, and return what it does. Nothing here needs a `warmup`."""
    traits = ModelTraits(model)
    batching = continuous_batching_config
    config = generation_config or model.generation_config
    if cause := _unsupported_reason(traits, persistent_manager, others):
        raise UnsupportedError(f"Speculative decoding does not serve generate_batch with {cause}.")
    if not inputs:
        return {}
    copies = config.num_return_sequences or 1
    seed = getattr(batching, "seed", None)
    with_logprobs = getattr(batching, "return_logprobs", False)
    limit = max_new_tokens or config.max_new_tokens
    settings = _settings(model, config) | {"return_dict_in_generate": with_logprobs, "output_scores": with_logprobs}
    max_length = min(traits.context_length, max(map(len, inputs)) + (limit or sys.maxsize))
    if limit and max_length < max(map(len, inputs)) + limit:
        raise UnsupportedError("Speculative decoding does not serve generate_batch past the model's context.")
    slots = getattr(batching, "max_requests_per_batch", None) or default_num_seqs(traits)
    if config.do_sample and assistant.verifier is None:  # so that no sample depends on the memory that was free
        assistant = replace(assistant, verifier="coupled")
    results: dict[Request, Any] = {}
    slots = min(slots, copies * len(inputs))
    with _evaluating(model), standalone_engine(model, assistant, slots, max_length, resources) as (engine, make):
        publish(engine.stats)
        order = []
        prompts: dict[tuple[int, ...], Prompt] = {}  # requests that hold the same one share its prefill
        for index, ids in enumerate(inputs):
            for name in (*(f"req_{index}__child#{copy}" for copy in range(copies - 1)), f"req_{index}"):
                order.append(output := GenerationOutput(name, list(ids), timestamps=[] if record_timestamps else None))
                try:
                    length = limit or max(1, make.max_length - len(ids))
                    request = make(ids, None if seed is None else seed + len(order), max_new_tokens=length, **settings)
                except ConfigError as error:
                    output.status = RequestStatus.FAILED
                    output.error = str(error)
                    continue
                request.prompt = prompts.setdefault(tuple(ids), request.prompt)
                request.on_token = _noting(request, output)
                results[request] = output
                engine.add(request)
        with tqdm(total=len(results), disable=not progress_bar, unit="request") as bar:
            while engine.has_unfinished_requests:
                for request in engine.step():
                    output = results[request]
                    output.status = RequestStatus.FAILED if request.error else RequestStatus.FINISHED
                    output.error = request.error and describe(request.error)
                    bar.update()
        for failure in engine.proposer.failures:
            warnings.warn(failure, stacklevel=1)
        engine.stats.origins += [request.origins for request in results]
        engine.stats.row_passes += [request.usage.num_passes for request in results]
        engine.stats.new_tokens = sum(len(request.output_ids) for request in results)
    return {output.request_id: output for output in order}


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """transformers' method turns dropout and gradient checkpointing off too, and leaves them off."""
    in_training = [module for module in model.modules() if module.training]
    try:
        for module in in_training:
            module.training = False
        yield
    finally:
        for module in in_training:
            module.training = True


def _settings(model: Any, config: Any) -> dict[str, Any]:
    """Return the keywords with which `generate` does what continuous batching does with `config`.

    That takes nothing from the model's own config, has no default top-k, and drops a repetition penalty.
    """
    neutral = compat.default_settings()
    given = config.to_diff_dict()
    changed = {name for name in given.keys() & neutral.keys() if given[name] != (neutral[name] or False)}
    if others := changed - {*_SAMPLING, *_OTHER_KNOWN, "repetition_penalty"}:
        raise UnsupportedError(f"Speculative decoding does not serve generate_batch with {min(others)}.")
    if "repetition_penalty" in changed:
        warnings.warn("generate_batch drops repetition_penalty, as transformers' own does.", stacklevel=1)
    settings = {name: neutral[name] for name in model.generation_config.to_diff_dict().keys() & neutral.keys()}
    settings |= {name: getattr(config, name) for name in _SAMPLING} if config.do_sample else {}
    eos = None if config.eos_token_id == -1 else config.eos_token_id
    settings.pop("max_new_tokens", None)
    return settings | ONE_SEQUENCE | {"eos_token_id": eos, "pad_token_id": 0, "max_length": None}


def _unsupported_reason(traits: ModelTraits, persistent_manager: bool, others: dict[str, Any]) -> str | None:
    if traits.is_sharded or traits.is_encoder_decoder:
        return "a sharded target or an encoder-decoder"
    return "persistent_manager=True" if persistent_manager else next((f"the argument {name}" for name in others), None)


def _noting(request: Request, output: Any) -> Any:
    def on_token() -> None:
        now = time.perf_counter()
        token = request.output_ids[-1]
        output.lifespan = output.lifespan[0] if output.generated_tokens else now, now
        output.generated_tokens.append(token)
        if output.timestamps is not None:
            output.timestamps.append(now)
        if request.outputs:
            output.logprobs.append(float(request.outputs.pop().scores.log_softmax(-1)[token]))

    return on_token
