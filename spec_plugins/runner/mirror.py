"""Tensor parallelism for a `LiveTarget`: the driver sends each call that changes it, and the workers repeat them.

Calls wait in a queue until one needs the other ranks, so a round has one message.
"""

from functools import partial
from typing import Any

from spec_plugins.runner.live import LiveTarget
from spec_plugins.runner.ranks import Ranks

_COLLECTIVE = {"forward", "read_prompt"}
_LOCAL = {"batch_size", "fork", "max_query_len", "num_unread"}


class ShardsDivergedError(BaseException):
    """A pass has failed on this rank, and the others may be anywhere in it. No one request can take the blame."""


class MirroredTarget:
    def __init__(self, inner: LiveTarget, ranks: Ranks) -> None:
        self._inner, self._ranks = inner, ranks
        self._pending: list[tuple[str, tuple[Any, ...]]] = []
        self._has_diverged = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name) if name in _LOCAL else partial(self._call, name)

    def flush(self) -> None:
        """Send what is queued, if only an empty list. An idle driver must, or the workers' wait times out."""
        calls, self._pending = self._pending, []
        self._ranks.share_tensors(calls, self._ranks.device)

    def dismiss_workers(self) -> None:
        if not self._has_diverged:
            self._ranks.share(None)

    def _call(self, name: str, *arguments: Any) -> Any:
        self._pending.append((name, arguments))
        if name not in _COLLECTIVE:
            return getattr(self._inner, name)(*arguments)
        self._has_diverged = True
        try:
            self.flush()
            result = getattr(self._inner, name)(*arguments)
        except Exception as error:
            raise ShardsDivergedError(f"A pass of the sharded target failed: {error}") from error
        self._has_diverged = False
        return result


def follow(target: LiveTarget, ranks: Ranks) -> None:
    """Repeat the driver's calls on `target`, until the driver dismisses its workers."""
    while (calls := ranks.share_tensors(None, ranks.device)) is not None:
        for name, arguments in calls:
            getattr(target, name)(*arguments)
