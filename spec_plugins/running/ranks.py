"""A target that is sharded by tensor over several processes.

Rank 0 alone drafts, samples, and runs processors, criteria and the streamer. Before each pass it tells the others
what to score, in one small broadcast, so no seed or clock of theirs can make them disagree.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from spec_plugins import compat
from spec_plugins.config import MAX_DRAFT_TOKENS
from spec_plugins.errors import SpecPluginsError
from spec_plugins.running.target import Target, Verdict

T = TypeVar("T")

_SCORE, _CLOSE = 1, 2
_HEAD = 4  # before a row's block: the order, the floor, the length to rewind to, and the block's length


class Ranks:
    """The processes that hold the shards of one model."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self.device = group, device
        self.leads = dist.get_rank(group) == 0

    @classmethod
    def of(cls, model: Any) -> "Ranks | None":
        group = compat.tensor_parallel_group(model)
        return None if group is None else cls(group, model.device)

    def broadcast(self, message: Tensor) -> None:
        dist.broadcast(message, group=self._group, group_src=0)

    def share(self, value: T) -> T:
        """Rank 0's `value`, on every rank."""
        box = [value]
        dist.broadcast_object_list(box, group=self._group, group_src=0, device=self.device)
        return box[0]

    def share_tensors(self, value: Any, device: torch.device) -> Any:
        """`share` for nested tuples of tensors. Pickled as they are, they would all arrive on rank 0's device."""
        return _moved(self.share(_moved(value, torch.device("cpu"))), device)

    def share_generators(self) -> None:
        """Give every rank rank 0's random state. Plain decoding samples on each rank, and trusts them to agree."""
        backend = None if self.device.type == "cpu" else torch.get_device_module(self.device)
        on_host, on_device = self.share((torch.get_rng_state(), backend and backend.get_rng_state(self.device)))
        torch.set_rng_state(on_host)
        if backend:
            backend.set_rng_state(on_device, self.device)

    def on_leader(self, action: Callable[[], object]) -> None:
        """Run `action` on rank 0. If it fails there, it fails on every rank."""
        if not self.leads:
            self.raise_shared()
            return
        try:
            action()
        except BaseException as error:
            self.share_error(error)
            raise
        self.share(None)

    @contextmanager
    def meeting(self) -> Iterator[Callable[[], None]]:
        """The ranks meet once: at the call of what it yields, or when they fail before that.

        So an error that only rank 0 has on the way there, such as its streamer's, reaches the others.
        """
        met = False

        def meet() -> None:
            nonlocal met
            met = True
            self.on_leader(lambda: None)

        try:
            yield meet
        except BaseException as error:
            if not met:
                self.share_error(error)
            raise

    @contextmanager
    def streaming(self, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """This rank's keywords of `generate`. Only rank 0 streams, and the others' streamers just end."""
        silenced = None if self.leads else arguments.get("streamer")
        yield arguments if silenced is None else arguments | {"streamer": None}
        if silenced is not None:
            silenced.end()

    def share_error(self, error: BaseException) -> None:
        """This package's own errors keep their type, so that every rank gives way to plain decoding alike."""
        own = isinstance(error, SpecPluginsError)
        self.share(error if own else SpecPluginsError(f"Rank 0 stopped with {type(error).__name__}: {error}"))

    def raise_shared(self) -> None:
        error: Any = self.share(None)
        if error is not None:
            raise error


class LeadingTarget(Target):
    """Rank 0's shard."""

    def __init__(self, ranks: Ranks, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ranks = ranks
        self._others_listen = False  # they do not while a pass is under way, or after one has failed

    def begin(self, verdict: Verdict) -> None:
        super().begin(verdict)
        self._others_listen = True

    def score(self, blocks: Sequence[Sequence[int]], parents: Sequence[Sequence[int]] = ()) -> Sequence[Tensor]:
        self._others_listen = False
        self._order(_SCORE, list(map(len, self.read)), blocks)
        logits = super().score(blocks)
        self._others_listen = True
        return logits

    def close(self, length: int) -> None:
        if self._others_listen:
            self._order(_CLOSE, [length] * len(self.read), [[] for _ in self.read])
        super().close(length)

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Around a call, which ends with `close`. The others then hear how it went."""
        try:
            yield
        except BaseException as error:
            if self._others_listen:
                self._ranks.share_error(error)
            raise
        self._ranks.share(None)

    def _order(self, order: int, lengths: Sequence[int], blocks: Sequence[Sequence[int]]) -> None:
        rows = [
            [order, self.floor, length, len(block), *block, *[0] * (MAX_DRAFT_TOKENS + 1 - len(block))]
            for length, block in zip(lengths, blocks, strict=True)
        ]
        self._ranks.broadcast(torch.tensor(rows, device=self._ranks.device))


def follow(target: Target, ranks: Ranks) -> None:
    """After the prompt, make the passes that rank 0 makes, until it closes."""
    message = torch.empty((len(target.read), _HEAD + MAX_DRAFT_TOKENS + 1), dtype=torch.long, device=ranks.device)
    while True:
        ranks.broadcast(message)
        rows = message.tolist()
        order, floor, length, _ = rows[0][:_HEAD]
        if order == _CLOSE:
            target.close(length)
            return ranks.raise_shared()
        target.rewind([row[2] for row in rows], floor)
        target.score([row[_HEAD : _HEAD + row[3]] for row in rows])


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, tuple):
        return tuple(_moved(item, device) for item in value)
    return None if value is None else value.to(device)
