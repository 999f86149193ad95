"""Watch a drafter for breaches of the protocol. The engine survives each of them, so no output would show one."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from spec_plugins.api.drafter import Call, Draft, Drafter, DraftRequest, DraftState, Features, Feedback, Scored, Team
from spec_plugins.config import AssistantConfig
from spec_plugins.plugins.resolve import resolve
from spec_plugins.utils.store import Store


class Failure(Exception):
    """What the plugin did wrong."""


class Spy(Drafter):
    def __init__(self, drafter: Drafter, breaches: list[str]) -> None:
        self._drafter = drafter
        self.breaches = breaches

    def start(self, call: Call) -> DraftState | Team:
        started = self._drafter.start(call)
        if isinstance(started, Team):
            members = (resolve(AssistantConfig.parse(drafter), False, Store())[0] for drafter in started.drafters)
            return Team([Spy(member, self.breaches) for member in members])
        return _SpyState(started, call.target.config.vocab_size, self.breaches)


class _SpySampler:
    """Records a drafter's draws. It is no `DraftSampler`, so a runner draws nothing on the device behind its back."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.wants_more = sampler.wants_more
        self.guess = sampler.guess
        self.drawn: list[int] = []

    def draw(self, logits: Tensor) -> int:
        self.drawn.append(self._sampler.draw(logits))
        return self.drawn[-1]

    def draw_block(self, logits: Tensor) -> list[int]:
        tokens = self._sampler.draw_block(logits)
        self.drawn += tokens
        return tokens


class _SpyState(DraftState):
    def __init__(self, state: DraftState, vocab_size: int, breaches: list[str]) -> None:
        self._state = state
        self._vocab_size = vocab_size
        self._breaches = breaches
        vars(self).update({name: getattr(state, name) for name in DraftState.__annotations__})
        for name in ("cost", "round_cost", "guess_cost", "start_cost"):
            value = getattr(state, name)
            if not 0 <= value < math.inf:
                raise Failure(f"its {name} is {value!r}, and must be a finite number from 0 up")

    def propose(self, request: DraftRequest) -> Sequence[int] | Draft:
        return self.propose_batch([request])[0]

    def propose_batch(self, requests: Sequence[DraftRequest]) -> Sequence[Sequence[int] | Draft]:
        samplers: list[Any] = [_SpySampler(request.sampler) for request in requests]
        before = [list(request.tokens) for request in requests]
        watched = [replace(request, sampler=sampler) for request, sampler in zip(requests, samplers, strict=True)]
        proposals = self._state.propose_batch(watched)
        for request, tokens, sampler, proposal in zip(requests, before, samplers, proposals, strict=True):
            if list(request.tokens) != tokens:
                self._breaches.append("it changed request.tokens")
            self._breaches += self._faults(proposal if isinstance(proposal, Draft) else Draft(proposal), sampler.drawn)
        return proposals

    def observe(self, feedback: Feedback) -> None:
        self._state.observe(feedback)

    def learn(self, scored: Scored) -> None:
        self._state.learn(scored)

    def on_prefill(self, features: Features) -> None:
        self._hand_over(self._state.on_prefill, features)

    def on_accept(self, features: Features) -> None:
        self._hand_over(self._state.on_accept, features)

    def on_leave(self, row: int) -> None:
        self._state.on_leave(row)

    def on_finish(self) -> None:
        self._state.on_finish()

    def _hand_over(self, hook: Callable[[Features], None], features: Features) -> None:
        try:
            hook(features)
        except KeyError as error:
            layer = error.args[0] if error.args else None
            if isinstance(layer, int) and layer not in features.hidden_states:
                raise Failure(f"it reads hidden state {layer}, which is not among its target_layers") from error
            raise

    def _faults(self, draft: Draft, drawn: list[int]) -> Iterator[str]:
        tokens = [int(token) for token in draft.tokens]
        if tokens[: len(drawn)] != drawn:
            yield (
                f"it misreports its probabilities: it drew {drawn} from the logits that it gave the sampler, but "
                f"proposed {tokens}. Return every draw, in order"
            )
        if not all(0 <= token < self._vocab_size for token in tokens):
            yield f"it proposed {tokens}, and the target has {self._vocab_size} tokens"
        stated = draft.confidence
        if stated is not None and (len(stated) != len(tokens) or not all(0 <= value <= 1 for value in stated)):
            yield f"it misreports its confidence: {list(stated)} is not one value from 0 to 1 for each of {tokens}"
        if draft.parents is not None and list(draft.parents[: len(drawn)]) != list(range(-1, len(drawn) - 1)):
            yield f"its draws must form a chain from the root, and it gave them the parents {list(draft.parents)}"
