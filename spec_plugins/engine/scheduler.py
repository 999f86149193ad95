"""Decide which requests run in a step, and when each one ends."""

import sys
from collections import deque
from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor

from spec_plugins.request import Request
from spec_plugins.sampling.criteria import are_predictable, take_host_ids
from spec_plugins.target import Chunk


class Scheduler:
    """Each request advances by itself. Subclasses admit new requests, or tie a call's rows together."""

    ends_together = False  # whether the client waits for the slowest request before it returns any

    def __init__(self) -> None:
        self.waiting: deque[Request] = deque()
        self.admitted: list[Request] = []  # those that have a slot, the oldest first
        self.running: list[Request] = []  # those of them whose prompts the target has read
        self.num_preemptions = 0

    @property
    def num_committed(self) -> int:
        """How many of a request's cached new tokens are final. A subclass that drops tokens lowers it."""
        return sys.maxsize

    def load(self) -> int:
        """Return how many requests will run once the prompts are read."""
        return len(self.admitted)

    def admit(self, request: Request) -> None:
        """Give `request` the lowest free slot."""
        taken = {admitted.slot for admitted in self.admitted}
        request.slot = next(slot for slot in count() if slot not in taken)
        self.admitted.append(request)

    def start(self, request: Request) -> None:
        self.running.append(request)

    def remove(self, requests: Sequence[Request]) -> None:
        self.admitted = [request for request in self.admitted if request not in requests]
        self.running = [request for request in self.running if request not in requests]

    def schedule_prefills(self) -> dict[Request, Chunk]:
        """Return the prompt chunks of this step."""
        return {}

    def fail(self, group: Sequence[Request], error: Exception) -> None:
        """End the requests whose own prompt, processors or criteria have raised. The others go on."""
        for request in group:
            request.finish_reason = "error"
            request.error = error

    def schedule(self) -> list[list[Request]]:
        """Return the requests of the next round, in groups. A rejection in one request ends the round for its group."""
        return [[request] for request in self.running if self.can_advance(request)]

    def can_advance(self, request: Request) -> bool:
        return request.finish_reason is None

    def max_draft_len(self, request: Request) -> int:
        """Return the depth of the deepest draft that can be accepted whole, with its bonus token."""
        return request.params.max_new_tokens - len(request.output_ids) - 1

    def process_logits(self, group: Sequence[Request], logits: Tensor) -> Tensor:
        """Return the scores [group, vocab] of each request's next token."""
        scores = []
        for request, row in zip(group, logits.split(1), strict=True):
            with request.sampling.generator:
                scores.append(request.sampling.pipeline.process(request.output_ids, row))
        return scores[0] if len(scores) == 1 else torch.cat(scores)

    def update(self, group: Sequence[Request]) -> None:
        """Check whether the token that each request has just gained ends it."""
        for request in group:
            if request.sampling.noise:
                request.sampling.noise.forget(len(request.output_ids) - 1)
            stops = _criteria_stop(request)
            if len(request.output_ids) >= request.params.max_new_tokens:
                request.finish_reason = "stop" if request.output_ids[-1] in request.params.stop_tokens else "length"
            elif stops:
                request.finish_reason = "stop"
            if request.on_token:
                request.on_token()

    def end_round(self) -> None:
        """Hear that every group has been verified. A subclass may end requests here, or drop their last tokens."""


def _criteria_stop(request: Request) -> bool:
    """Call the request's stopping criteria, where possible without the device."""
    criteria = request.stopping_criteria
    params = request.params
    if are_predictable(criteria):  # the length limit is the caller's to check
        return request.output_ids[-1] in params.stop_tokens
    if take_host_ids(criteria):
        ids = torch.tensor([request.prompt_ids + request.output_ids], device="cpu")
    else:
        ids = request.sampling.pipeline.input_ids(request.output_ids)
    scores = tuple(output.scores[None] for output in request.outputs) if params.output_scores else None
    with request.sampling.generator:
        return bool(criteria(ids, scores))
