"""One sequence being generated, with all that is its own."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from torch import Tensor

from spec_plugins.api.drafter import DraftState
from spec_plugins.api.verifier import Verifier
from spec_plugins.runner.prefill import ModelInputs
from spec_plugins.sampling.noise import Noise
from spec_plugins.sampling.pipeline import LogitsPipeline
from spec_plugins.stats import Origin, Tally
from spec_plugins.target import Prompt
from spec_plugins.target.logprobs import Logprob

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class SamplingParams:
    """The settings that the engine itself reads. Temperature, top-k and the like are logits processors."""

    do_sample: bool
    max_new_tokens: int
    stop_tokens: frozenset[int] = frozenset()  # each is sure to end the request
    output_scores: bool = False
    output_logits: bool = False
    output_hidden_states: bool = False

    @property
    def has_outputs(self) -> bool:
        return self.output_scores or self.output_logits or self.output_hidden_states


class TokenOutput(NamedTuple):
    """What the target computed on the way to one new token."""

    scores: Tensor  # [vocab]
    logits: Tensor  # [vocab]
    hidden_states: Sequence[Tensor]  # by layer, [..., width]; empty unless they are asked for


class EncoderInput(NamedTuple):
    """What an encoder reads for one request."""

    inputs: Tensor  # [1, ...], with padding
    mask: Tensor | None
    token_ids: list[int]  # without padding; empty unless the input is text


@dataclass(frozen=True)
class Sampling:
    """How the target's logits become a request's next token."""

    pipeline: LogitsPipeline
    verifier: Verifier
    generator: AbstractContextManager[Any] = field(default_factory=nullcontext)  # wraps each random draw
    noise: Noise | None = None  # if the request samples, with a verifier that `shares_noise`


@dataclass
class Drafting:
    """What the drafters know of a request."""

    states: dict[str, DraftState] = field(default_factory=dict)  # by the drafter's name
    token_ids: list[int] = field(default_factory=list)  # their copy of the prompt and the output, without padding


@dataclass
class Usage:
    """What a request has cost, and what it was spared."""

    num_cached: int = 0  # prompt tokens that came from the prefix cache
    num_passes: int = 0  # of the target, in which the request gained a token that was not forced
    num_drafted: int = 0  # tokens that the target has scored besides the request's own
    by_drafter: dict[str, Tally] = field(default_factory=dict)


@dataclass(eq=False, kw_only=True)
class Request:
    inputs: ModelInputs  # the call that it is a row of
    prompt: Prompt
    row: int = 0  # its row in `inputs` and in the noise
    params: SamplingParams
    sampling: Sampling
    stopping_criteria: Any  # a scheduler calls them after each token
    encoder_input: EncoderInput | None = None
    encoder_output: Tensor | None = None  # of the target's encoder: [1, positions, width]
    prediction: Sequence[int] = ()
    quotable: Sequence[int] = ()  # parts of the prompt, in the form in which the output would quote them
    scaffold: Callable[[], Sequence[int]] | None = None  # gives the tokens that a grammar or a call's markup has next
    scope: Hashable = None  # in a server, whose text it may reuse: only that of requests with an equal one
    on_token: Callable[[], None] | None = None  # hears of each new token, and may set `finish_reason`

    slot: int = -1  # its number in the KV cache, and `row` to its drafters; fixed from its prefill to its end
    output_ids: list[int] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)  # one for each of `output_ids` that was not forced
    outputs: deque[TokenOutput] = field(default_factory=deque)  # if `params.has_outputs`; the client may pop them
    prompt_logprobs: Sequence[Logprob] = ()  # if the prompt asks for them, from its first output on
    forced_token: int | None = None  # once set, every further token is this one, and nothing is drafted
    finish_reason: FinishReason | None = None
    error: Exception | None = None  # what ended it, if its `finish_reason` is "error"
    drafting: Drafting = field(default_factory=Drafting)
    usage: Usage = field(default_factory=Usage)

    @cached_property
    def prompt_ids(self) -> list[int]:
        return self.prompt.unpadded_ids

    @property
    def cache_length(self) -> int:
        """What the target's KV cache holds of it between rounds: every position but that of its last token."""
        return self.prompt.length + len(self.output_ids) - 1

    @property
    def draws_from_own_generator(self) -> bool:
        """Whether its drafts and its verifier do. With shared noise, they draw nothing."""
        sampling = self.sampling
        return self.params.do_sample and sampling.noise is None and not isinstance(sampling.generator, nullcontext)

    def append(self, token: int, origin: Origin, output: TokenOutput) -> None:
        self.output_ids.append(token)
        if self.forced_token is None:
            self.origins.append(origin)
        if self.params.has_outputs:
            self.outputs.append(output)


def by_settings(requests: Sequence[Request]) -> list[list[Request]]:
    """Return groups that one call of each processor, of the sampler and of the verifier can serve."""
    groups: dict[Hashable, list[Request]] = {}
    for request in requests:
        settings = request.sampling.pipeline.settings
        call = id(request.inputs) if settings is None or request.draws_from_own_generator else None
        groups.setdefault((call, settings, id(request.sampling.verifier), request.params.do_sample), []).append(request)
    return list(groups.values())
