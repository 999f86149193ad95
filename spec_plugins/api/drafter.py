"""What a drafter implements, and what it is handed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

if TYPE_CHECKING:
    import torch
    from torch import Tensor

T = TypeVar("T")


@runtime_checkable
class Call(Protocol):
    """What `Drafter.start` may use of the call that it serves."""

    target: Any  # the user's model: read it, and never change it
    rows: int  # the batch size; every `row` is below it
    expected_rows: int  # the batch size that `cost` assumes: `rows`, or 1 in a server, whose batch changes
    prompt_length: int  # with padding
    max_new_tokens: int  # the most that a row may gain
    device: torch.device  # where the target runs, even if its weights are offloaded
    on_device: bool  # whether its rounds stay on the device, as on an accelerator: reading a value then costs a wait
    is_native: bool  # whether the target suits the native runner, as a quantized copy of it then does
    tokenizer: Any  # the one that `generate` was given, or None

    @property
    def total_memory(self) -> int:
        """The bytes of host memory that the process may use. Unlike what is free, it is the same in each call."""

    def cached(self, key: Any, build: Callable[[], T], version: Any = None) -> T:
        """Return `build()`, run once for this target and `key`, and again when `version` changes or it was evicted."""

    def version(self, model: Any) -> Any:
        """Return a `version` for `cached` that changes with the weights and the peft adapters of `model`."""

    def runner(self, model: Any) -> DraftRunner:
        """Return a runner for a draft model, with an empty KV cache of its own."""

    def fork(self, model: Any) -> DraftRunner:
        """Return a runner for a copy of the target, on the target's KV cache. It is valid until `propose` returns."""

    def cost(self, model: Any, tokens: int = 1, context: int | None = None) -> float:
        """Return the time of a pass of `model` over so many `tokens` of each row, in target steps.

        The rows have `context` tokens, by default the prompt's.
        """

    def batch_sampler(self, requests: Sequence[DraftRequest | None]) -> BatchSampler:
        """Return a sampler for logits that have a row for each of `requests`. None stands for a row of padding."""

    def workspace(self, model: Any, shapes: Sequence[tuple[int, int, torch.dtype]]) -> Workspace:
        """Return KV buffers for a network that the drafter runs itself, one for each (heads, head size, dtype)."""

    def head_runner(self, model: Any, shapes: Sequence[tuple[int, int, torch.dtype]]) -> HeadRunner | None:
        """Return the native runner of a kind of head that has one, with the same `shapes`. Otherwise return None."""


@runtime_checkable
class DraftRunner(Protocol):
    """A draft model as a function from sequences to next-token logits. It reads only the tokens that are new to it."""

    def next_logits(self, sequences: Mapping[int, Sequence[int]], guess: Sequence[int] = ()) -> dict[int, Tensor]:
        """Return, by row, the logits [vocab] of the token after each sequence.

        A `guess` at what follows a single sequence is read in the same pass. While later sequences match the guess,
        they need no pass of their own.
        """

    def draw_on_device(self, requests: Sequence[DraftRequest]) -> bool:
        """Draw each request's whole draft with one host sync, or else draw nothing and return False."""


@runtime_checkable
class Sampler(Protocol):
    """Draws one row's draft for one round, left to right, and records each distribution for the verifier.

    Every random draw is verified, whatever `propose` returns. A drafter that could drop or swap a token after
    seeing it would change the distribution that the token came from, and with it the output's.
    """

    def wants_more(self) -> bool:
        """Return whether another draw is worth its cost: False at the round's limit, after EOS, and when unsure."""

    def draw(self, logits: Tensor) -> int:
        """Draw the next token from raw `logits` [vocab], under the request's sampling settings."""

    def draw_block(self, logits: Tensor) -> list[int]:
        """Draw a token from each row of raw `logits` [positions, vocab], for as long as `wants_more` holds."""

    def guess(self) -> list[int]:
        """Return what the cheaper drafters of a team expect the next draws to be, for `DraftRunner.next_logits`.

        It is empty while the draws match the last guess, whose logits the drafter already has.
        """


@runtime_checkable
class BatchSampler(Protocol):
    """Draws for several requests at once. In a round on the device, the host sees no token before `finish`."""

    def wants_more(self) -> bool:
        """Return whether any request wants another draw."""

    def draw(self, logits: Tensor, allowed: Tensor | None = None) -> Tensor:
        """Draw from raw `logits` [rows, vocab], and return the tokens [rows] on their device.

        Where the bools `allowed` [rows] are false, the row's draft ends before this draw. The token of a row whose
        draft has ended means nothing.
        """

    def finish(self, *tensors: Tensor) -> tuple[list[list[int]], list[Tensor]]:
        """Return each row's draft, and `tensors` on the host. The host waits for the device once."""


@runtime_checkable
class Workspace(Protocol):
    """KV buffers in a few bucketed sizes, and passes over them that `engine.graphs` captures."""

    def reserve(self, rows: int, length: int) -> list[Tensor]:
        """Return the buffers [at least `rows`, heads, at least `length`, head size], kept up to `length`."""

    def run(self, key: Hashable, function: Callable[..., tuple[Tensor, ...]], *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return `function(*inputs)`, with the inputs moved to the model's device and no host sync.

        It is captured once for each `key` and set of input shapes, and never if `key` is None. So besides its inputs
        it may read only the model and the buffers, and running it twice must do no harm.
        """

    def close(self) -> None:
        """Let another call have the buffers. That happens by itself when the call ends."""


@runtime_checkable
class HeadRunner(Protocol):
    """The layers of a trained head as one native program, with a KV cache for each row that it is asked about."""

    def run(
        self,
        rows: Sequence[int],
        starts: Sequence[int],
        inputs: Tensor,
        positions: Tensor,
        masks: Sequence[Tensor] = (),
        only_caches: bool = False,
    ) -> Tensor:
        """Return the last layer's output for `inputs` [rows, tokens, ...], which go to the slots from `starts` on.

        `masks` has bools [rows, tokens, slots] for each layer of the cache; without them, attention is causal. If it
        `only_caches`, the result means nothing.
        """

    def write(self, layer: int, rows: Sequence[int], starts: Sequence[int], keys: Tensor, values: Tensor) -> None:
        """Cache `keys` and `values` [rows, heads, tokens, head size] that the drafter has made itself."""

    def free(self, row: int) -> None: ...


@dataclass(frozen=True, kw_only=True)
class DraftRequest:
    """One round's request for one row's draft."""

    tokens: Sequence[int]  # the prompt, without padding, and the output so far; it grows between rounds
    max_tokens: int  # at least 1; tokens past it are dropped
    sampler: Sampler  # for drafters that have logits
    row: int = 0  # of the batch
    source: Sequence[int] = ()  # the encoder's input, where that is text
    ahead: int = 0  # how many of `tokens`, at their end, are another drafter's; only for a state that `looks_ahead`
    prediction: Sequence[int] = ()  # what a server's client expects the answer to resemble
    quotable: Sequence[int] = ()  # in a server, texts of the prompt in the form in which a tool call would quote them
    scope: Hashable = None  # in a server, who asks: draft from no text of a request that had another


@dataclass(frozen=True)
class Draft:
    """Proposed tokens, for a drafter that has more to say than a list of ids."""

    tokens: Sequence[int]
    confidence: Sequence[float] | None = None  # for each token, its probability of acceptance after its parent
    parents: Sequence[int] | None = None  # for a tree: the index of the earlier token that each follows, or -1


@dataclass(frozen=True, kw_only=True)
class Feedback:
    """What became of a round, including one in which no draft was asked for."""

    tokens: Sequence[int]  # the row's whole text so far: the prompt, without padding, and the output of all rounds
    drafted: int
    accepted: int
    row: int = 0
    scope: Hashable = None  # as in `DraftRequest`


@dataclass(frozen=True, kw_only=True)
class Scored:
    """What the target made of one row's tokens in one pass, the rejected ones included."""

    before: Sequence[int]  # the row's tokens before the first of them
    tokens: Sequence[int]
    parents: Sequence[int]  # the index of the token that each follows, or -1 for the first
    logits: Tensor  # [tokens, vocab], after each token and before any processor; valid only until `learn` returns
    row: int = 0
    top_logits: Tensor | None = None  # [tokens, the state's `num_top_logits`], on the host, the highest first
    top_tokens: Tensor | None = None  # whose logits those are


@dataclass(frozen=True, kw_only=True)
class Features:
    """The target's hidden states at consecutive positions of one row."""

    tokens: Sequence[int]  # the token that the target read at each position; -1 where it was given an embedding
    hidden_states: Mapping[int, Tensor]  # for each of the state's `target_layers`: [tokens, width]
    row: int = 0


class DraftState(ABC):
    """A drafter's state for one row of one call, or for all its rows if it `supports_batches`."""

    supports_batches: bool = False  # if so, it is asked through `propose_batch`
    supports_trees: bool = False  # if so, `max_tokens` counts the tokens of a tree, and may be more than its depth
    looks_ahead: bool = False  # if so, in a team it is also asked what follows another drafter's tokens
    reads_logits: bool = False  # if so, `learn` hears of the target's passes
    num_top_logits: int = 0  # of each position's, that `learn` gets on the host at no further wait
    target_layers: Sequence[int] = ()  # the indices, in transformers' `hidden_states`, that its `Features` hold
    cost: float = 0.0  # of drafting one token, as a share of one target step
    round_cost: float = 0.0  # in that unit, of a proposal whatever its length, as for a block drawn in one pass
    guess_cost: float = 0.0  # in that unit, of reading one token of `sampler.guess()` in the same step
    start_cost: float = 0.0  # in that unit, of what comes before the first draft, such as reading the prompt
    expected_acceptance: float = 0.7  # the share of tokens accepted; a prior, which each call corrects

    @abstractmethod
    def propose(self, request: DraftRequest) -> Sequence[int] | Draft:
        """Guess the tokens that follow `request.tokens`. An empty list passes."""

    def propose_batch(self, requests: Sequence[DraftRequest]) -> Sequence[Sequence[int] | Draft]:
        """A proposal for each request. Rows that need no draft in this round are left out."""
        return [self.propose(request) for request in requests]

    def observe(self, feedback: Feedback) -> None:  # noqa: B027
        """Hear how many drafted tokens were accepted."""

    def learn(self, scored: Scored) -> None:  # noqa: B027
        """Hear the target's logits, if the state `reads_logits`."""

    def on_prefill(self, features: Features) -> None:  # noqa: B027
        """Hear the features of a row's prompt, without padding, before the row's first `propose`."""

    def on_accept(self, features: Features) -> None:  # noqa: B027
        """Hear, after every round, the features of the row's previous last token and of the accepted draft tokens."""

    def on_leave(self, row: int) -> None:  # noqa: B027
        """Release what a batch state holds for `row`: it has ended, and other rows go on."""

    def on_finish(self) -> None:  # noqa: B027
        """Release what the state holds: all of its rows have ended, for whatever cause."""


@dataclass(frozen=True)
class Team:
    """Drafters that work together, the cheapest first. Each is given in any form that `assistant=` takes."""

    drafters: Sequence[Any]


class Drafter(ABC):
    """A way to guess tokens. Calls and threads share one object, so what changes belongs in the state."""

    @abstractmethod
    def start(self, call: Call) -> DraftState | Team:
        """Fresh state. It is called for each row of a batch, unless it gives a team or a state for all rows."""
