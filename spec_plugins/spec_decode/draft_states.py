"""The lifetime of one drafter's states: which state serves which request, and when it gets `on_finish`."""

from collections.abc import Callable
from contextlib import ExitStack

from spec_plugins.api.drafter import DraftState
from spec_plugins.errors import PluginError
from spec_plugins.request import Request


class DraftStates:
    """A request gets a state of its own, unless the state `supports_batches`.

    A batch state knows its requests by slot. It gets a second request in a slot only if it has `on_prefill`, which is
    how it learns of the change. Otherwise that request, and those after it, get a new batch state.
    """

    def __init__(self, name: str, first: DraftState, start: Callable[[], object]) -> None:
        self._name = name
        self._start = start
        self._unused: DraftState | None = first
        self._shared: DraftState | None = None  # the batch state that new requests join
        self._shared_slots: set[int] = set()  # every slot that the shared state has served
        self._serving: dict[Request, DraftState] = {}

    def assign(self, request: Request) -> DraftState:
        state = self._shared
        if state is None or (request.slot in self._shared_slots and type(state).on_prefill is DraftState.on_prefill):
            state = self._new_state()
            self._shared = state if state.supports_batches else None
            self._shared_slots = set()
        self._shared_slots.add(request.slot)
        self._serving[request] = request.drafting.states[self._name] = state
        return state

    def release(self, request: Request) -> None:
        state = self._serving.pop(request, None)
        if state is None:
            return
        del request.drafting.states[self._name]
        if any(in_use is state for in_use in self._serving.values()):
            state.on_leave(request.slot)
        else:
            if state is self._shared:
                self._shared = None
            state.on_finish()

    def close(self) -> None:
        """Finish every state, the one that no request got included, even if one of them raises."""
        with ExitStack() as stack:
            if self._unused is not None:
                stack.callback(self._new_state().on_finish)
            for request in list(self._serving):
                stack.callback(self.release, request)

    def _new_state(self) -> DraftState:
        state = self._start() if self._unused is None else self._unused
        self._unused = None
        if not isinstance(state, DraftState):
            raise PluginError(f"The drafter {self._name!r} must return a DraftState for every row.")
        return state
