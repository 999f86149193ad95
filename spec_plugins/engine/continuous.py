"""Continuous batching: admit requests, share out the prompt tokens of each step, and preempt when memory is full.

A preempted request keeps its slot and its drafter states, and loses its KV cache. Its prompt and output so far are then
prefilled as one prompt, ahead of all new ones. The youngest request is preempted first, so the oldest always advances.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from spec_plugins.engine.scheduler import Scheduler
from spec_plugins.kernels.sizes import BLOCK_SIZE
from spec_plugins.request import Request
from spec_plugins.spec_decode.draft_runners import DraftRunners
from spec_plugins.target import Chunk, Prompt, Target

IDLE_CHUNKS = 4  # what a step prefills while no request runs. It is capped only so that aborts are noticed.
_MAX_SCORED_CHUNK = 256  # tokens of a prompt that gets logprobs, since each has a row of logits


@dataclass(frozen=True)
class Limits:
    max_num_seqs: int
    prefill_chunk: int  # the prompt tokens of a step, while any request runs
    lookahead: int  # the most tokens of one request in a round: its draft, and one
    shares_prefixes: bool  # whether the target uses the prefix cache
    has_disk: bool  # whether that has a tier on disk
    aligns_chunks: bool  # to blocks: only there can contiguous rows save the recurrent states of an aborted prompt
    can_resume: bool  # if not, a request takes the memory for its longest answer at the start, and is never preempted


@dataclass
class _Prefill:
    prompt: Prompt
    prefilled_before: int  # the scheduler's `_num_prefilled` when the request was admitted
    num_read: int = 0


class ContinuousScheduler(Scheduler):
    def __init__(self, target: Target, drafts: DraftRunners, limits: Limits) -> None:
        super().__init__()
        self._target = target
        self._drafts = drafts
        self._limits = limits
        self._prefills: dict[Request, _Prefill] = {}  # of the admitted requests that are not running
        self._num_prefilled = 0  # prompt tokens, of all requests so far

    def load(self) -> int:
        return min(self._limits.max_num_seqs, len(self.admitted) + len(self.waiting))

    def start(self, request: Request) -> None:
        super().start(request)
        del self._prefills[request]
        if request.output_ids:
            self._drafts.add(request)

    def remove(self, requests: Sequence[Request]) -> None:
        super().remove(requests)
        for request in requests:
            self._prefills.pop(request, None)

    def schedule(self) -> list[list[Request]]:
        for request in self.admitted:
            if request not in self._prefills:
                self._reserve_round(request)
        return super().schedule()

    def schedule_prefills(self) -> dict[Request, Chunk]:
        """Preempted requests go first, the oldest first. Then comes the shortest prompt.

        A prompt that has waited counts as shorter by the tokens that were prefilled meanwhile, so none starves.
        """
        self._admit()
        starts = {request: self._target.num_computed(request.slot) for request in self._prefills}

        def priority(request: Request) -> tuple[int, int]:
            prefill = self._prefills[request]
            if request.output_ids:
                return 0, self.admitted.index(request)
            return 1, prefill.prompt.length - starts[request] + prefill.prefilled_before

        chunks: dict[Request, Chunk] = {}
        budget = self._limits.prefill_chunk * (1 if self.running else IDLE_CHUNKS)
        for request in sorted(self._prefills, key=priority):
            prefill = self._prefills[request]
            if any(self._should_wait_for(request, starts[request], earlier) for earlier in chunks):
                continue
            start = starts[request]
            if self._limits.has_disk:
                self._target.load_from_disk(request.slot, self._required_length(request))
                start = self._target.num_computed(request.slot)
            stop = self._chunk_end(prefill.prompt, start, budget)
            if not self._reserve_prefill(request, stop, is_alone=not (self.running or chunks)):
                break  # or shorter prompts would keep the memory from this one for good
            if not request.output_ids:  # what lies between two chunks came from the prefix cache
                request.usage.num_cached += start - prefill.num_read
            prefill.num_read = stop
            chunks[request] = Chunk(stop, self._reserve_twins(request) if stop == prefill.prompt.length else ())
            self._num_prefilled += stop - start
            budget -= stop - start
            if budget <= 0:
                break
        return chunks

    def _admit(self) -> None:
        while self.waiting and len(self.admitted) < self._limits.max_num_seqs:
            request = self.waiting.popleft()
            self.admit(request)
            self._prefills[request] = _Prefill(request.prompt, self._num_prefilled)
            self._target.add(request.slot, request.prompt, request.scope)

    def _chunk_end(self, prompt: Prompt, start: int, budget: int) -> int:
        stop = start + (budget if prompt.num_top_logprobs is None else min(budget, _MAX_SCORED_CHUNK))
        if stop >= prompt.length or not self._target.splits_prompts:
            return prompt.length
        if self._limits.aligns_chunks and stop - stop % BLOCK_SIZE > start:
            stop -= stop % BLOCK_SIZE
        return prompt.chunk_end(stop)

    def _should_wait_for(self, request: Request, start: int, earlier: Request) -> bool:
        """Return whether `earlier` is the request's twin, or is about to compute its next block."""
        prompt = self._prefills[request].prompt
        earlier_prompt = self._prefills[earlier].prompt
        stop = start - start % BLOCK_SIZE + BLOCK_SIZE
        can_share = self._limits.shares_prefixes and request.scope == earlier.scope
        can_share = can_share and prompt.is_shareable and stop < prompt.length
        return prompt is earlier_prompt or (can_share and prompt.token_ids[:stop] == earlier_prompt.token_ids[:stop])

    def _reserve_twins(self, request: Request) -> list[int]:
        """Return the slots of the other requests with the same `Prompt` that have room for a copy of its KV cache."""
        prompt = self._prefills[request].prompt
        slots = []
        for twin, prefill in self._prefills.items():
            if twin is request or prefill.prompt is not prompt:
                continue
            # Paged twins share the blocks, and need no room.
            if self._target.is_paged or self._target.reserve(twin.slot, prompt.length, self._required_length(twin)):
                twin.usage.num_cached = request.usage.num_cached
                slots.append(twin.slot)
        return slots

    def _required_length(self, request: Request) -> int:
        """Return the positions that a prompt must have room for before it starts: at least those of its first round."""
        length = self._prefills[request].prompt.length + self._limits.lookahead
        return length if self._limits.can_resume else length + request.params.max_new_tokens

    def _reserve_prefill(self, request: Request, stop: int, is_alone: bool) -> bool:
        """A prompt waits for the running requests to end. If there are none, it takes the other prompts' memory."""
        arguments = request.slot, stop, self._required_length(request)
        if self._target.reserve(*arguments):
            return True
        if not is_alone:
            if not self._prefills[request].num_read:
                self._restart_prefill(request)  # gives back the blocks that it took from the prefix cache
            return False
        for holder in self._holders():
            if holder is not request:
                self._preempt(holder)
        self._reserve_alone(*arguments)
        return True

    def _reserve_round(self, request: Request) -> None:
        length = request.cache_length + self._limits.lookahead
        while not self._target.reserve(request.slot, length, length):
            holders = self._holders()
            if holders == [request]:
                return self._reserve_alone(request.slot, length, length)
            self._preempt(holders[-1])
            if holders[-1] is request:
                return

    def _reserve_alone(self, slot: int, length: int, required_length: int) -> None:
        """Every request fits alone, so the draft models hold what is missing.

        If another thread's call on the same pool does, the request goes on regardless, and its pass takes the memory.
        """
        self._drafts.free_kv_caches()
        self._target.reserve(slot, length, required_length)

    def _holders(self) -> list[Request]:
        """Return the requests that hold memory, the oldest first."""
        return [
            request for request in self.admitted if request not in self._prefills or self._prefills[request].num_read
        ]

    def _preempt(self, request: Request) -> None:
        if request not in self._prefills:
            self.running.remove(request)
            self.num_preemptions += 1
            self._drafts.preempt(request.slot)
            prompt = request.prompt.extended(request.output_ids[:-1])
            self._prefills[request] = _Prefill(prompt, self._num_prefilled)
        self._restart_prefill(request)

    def _restart_prefill(self, request: Request) -> None:
        prefill = self._prefills[request]
        prefill.num_read = 0
        if not request.output_ids:
            request.usage.num_cached = 0
        self._target.free([request.slot], is_intact=True)
        self._target.add(request.slot, prefill.prompt, request.scope)
