"""The processes that hold the shards of a tensor-parallel model, and how they share values and errors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from spec_plugins.errors import SpecPluginsError
from spec_plugins.hf import compat

T = TypeVar("T")


class Ranks:
    """Rank 0 is the driver, and the others are workers."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group = group
        self.device = device
        self.is_driver = dist.get_rank(group) == 0

    @classmethod
    def of(cls, model: Any) -> "Ranks | None":
        group = compat.tensor_parallel_group(model)
        return None if group is None else cls(group, model.device)

    def share(self, value: T) -> T:
        """Return rank 0's `value` on every rank."""
        box = [value]
        dist.broadcast_object_list(box, group=self._group, group_src=0, device=self.device)
        return box[0]

    def on_any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether some rank has it."""
        counts = torch.tensor(flags, dtype=torch.long, device=self.device)
        dist.all_reduce(counts, group=self._group)
        return counts.bool().tolist()

    def share_tensors(self, value: Any, device: torch.device) -> Any:
        """Share nested tensors through the host. Pickled as they are, they would arrive on rank 0's device."""
        shared = self.share(tree_map_only(Tensor, Tensor.cpu, value))
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), shared)

    def share_generators(self) -> None:
        """Give every rank rank 0's random state. Plain decoding samples on each rank, and trusts them to agree."""
        backend = None if self.device.type == "cpu" else torch.get_device_module(self.device)
        on_host, on_device = self.share((torch.get_rng_state(), backend and backend.get_rng_state(self.device)))
        torch.set_rng_state(on_host)
        if backend:
            backend.set_rng_state(on_device, self.device)

    def on_driver(self, action: Callable[[], T]) -> T | None:
        """Return `action()` on rank 0, and None on the workers. If it raises, every rank does."""
        if not self.is_driver:
            self.raise_shared()
            return None
        try:
            result = action()
        except BaseException as error:
            self.share_error(error)
            raise
        self.share(None)
        return result

    @contextmanager
    def streaming(self, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield this rank's keywords of `generate`. Only rank 0 streams, and the others' streamers just end."""
        silenced = None if self.is_driver else arguments.get("streamer")
        yield arguments if silenced is None else arguments | {"streamer": None}
        if silenced is not None:
            silenced.end()

    def share_error(self, error: BaseException | None) -> None:
        """Send `error`, or None, to the workers. Our own errors keep their type, so all ranks fall back alike."""
        own = isinstance(error, SpecPluginsError | None)
        self.share(error if own else SpecPluginsError(f"Rank 0 stopped with {type(error).__name__}: {error}"))

    def raise_shared(self) -> None:
        error: Any = self.share(None)
        if error is not None:
            raise error
