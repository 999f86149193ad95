"""Move tensors between the host and a device. An upload is only queued, and a download makes the host wait once."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

Token = int | Tensor  # a tensor with no dimensions holds a token that only the device knows

_MAX_IN_FLIGHT = 1024  # uploads since the last download; the next upload waits for them all


class _InFlight(threading.local):
    """Keeps the source tensors of this thread's uploads alive.

    MPS reads a source when the queued copy runs, even if it has been freed by then (pytorch 189690).
    """

    def __init__(self) -> None:
        self.sources: dict[torch.device, list[Tensor]] = {}


_in_flight = _InFlight()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. From the host, a plain `to` would wait for all that is queued there."""
    if not tensor.is_cpu or device.type == "cpu" or not _takes_queued_uploads(device):
        return tensor.to(device)
    if device.type == "cuda":  # its allocator keeps pinned memory until the copy has run
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    source = tensor.contiguous().clone()
    must_wait = len(_in_flight.sources.get(device, ())) >= _MAX_IN_FLIGHT
    copy = source.to(device, non_blocking=not must_wait)
    if must_wait:
        del _in_flight.sources[device]
    else:
        _in_flight.sources.setdefault(device, []).append(source)
    return copy


@cache
def _takes_queued_uploads(device: torch.device) -> bool:
    """PyTorch promises queued uploads only on CUDA, so another device is tried once. If it fails, uploads wait."""
    if device.type == "cuda":
        return True
    source = torch.arange(1, 65, device="cpu")
    return source.to(device, non_blocking=True).cpu().equal(source)


def upload(numbers: Sequence[Any], device: torch.device) -> Tensor:
    """Return nested lists of integers as a tensor on `device`."""
    return to_device(torch.tensor(numbers, dtype=torch.long, device="cpu"), device)


def pad_tokens(rows: Sequence[Sequence[Token]], width: int, padding: int, device: torch.device) -> Tensor:
    """Return `rows` as [rows, width] on `device`, with no host sync."""
    flat = [token for row in rows for token in (*row, *[padding] * (width - len(row)))]
    on_device = {index: token for index, token in enumerate(flat) if isinstance(token, Tensor)}
    if not on_device:
        return upload(flat, device).view(len(rows), width)
    ids = to_device(torch.stack(list(on_device.values())), device)
    if len(on_device) < len(flat):
        known = upload([0 if isinstance(token, Tensor) else token for token in flat], device)
        ids = known.index_copy_(0, upload(list(on_device), device), ids)
    return ids.view(len(rows), width)


def download(*tensors: Tensor) -> list[Tensor]:
    """Return `tensors` on the host, in one copy. Their values must fit in int32 or float32."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, tensor in enumerate(tensors):
        if not tensor.is_cpu:
            groups.setdefault((tensor.device, tensor.dtype), []).append(index)
    results = list(tensors)
    if not groups:
        return results
    device = next(iter(groups))[0]
    joined = [torch.cat([tensors[index].flatten() for index in group]).to(device) for group in groups.values()]
    packed = torch.cat([flat.float().view(torch.int32) if flat.is_floating_point() else flat.int() for flat in joined])
    parts = packed.cpu().split(list(map(len, joined)))
    _in_flight.sources.pop(device, None)
    for ((_, dtype), group), words in zip(groups.items(), parts, strict=True):
        values = (words.view(torch.float32) if dtype.is_floating_point else words).to(dtype)
        for index, part in zip(group, values.split([tensors[index].numel() for index in group]), strict=True):
            results[index] = part.view(tensors[index].shape)
    return results


class Downloads:
    """Collects the tensors that several parties will read, so that the host waits once for all of them."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._num_downloaded = 0

    def add(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Return a function that gives `tensor` on the host. Its first call downloads all that were added so far."""
        index = len(self._tensors)
        self._tensors.append(tensor)

        def read() -> Tensor:
            if index >= self._num_downloaded:
                self._tensors[self._num_downloaded :] = download(*self._tensors[self._num_downloaded :])
                self._num_downloaded = len(self._tensors)
            return self._tensors[index]

        return read
