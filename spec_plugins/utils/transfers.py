"""Move tensors from the host to a device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Token = int | Tensor  # a tensor with no dimensions holds a token that only the device knows


def can_overlap(device: torch.device) -> bool:
    """Whether an upload needs no wait. CUDA copies the source at once, and MPS may read it after it is freed."""
    return device.type == "cuda"


def upload(numbers: Sequence[Any], device: torch.device) -> Tensor:
    """Return ids on `device`. Made there at once, they would wait for all that is queued on it."""
    return torch.tensor(numbers, dtype=torch.long, device="cpu").to(device, non_blocking=can_overlap(device))


def pad_tokens(rows: Sequence[Sequence[Token]], width: int, padding: int, device: torch.device) -> Tensor:
    """Return `rows` as [rows, width] on `device`, with no host sync."""
    flat = [token for row in rows for token in (*row, *[padding] * (width - len(row)))]
    on_device = {index: token for index, token in enumerate(flat) if isinstance(token, Tensor)}
    ids = upload([0 if isinstance(token, Tensor) else token for token in flat] if on_device else flat, device)
    if on_device:
        ids.index_copy_(0, upload(list(on_device), device), torch.stack(list(on_device.values())).to(device))
    return ids.view(len(rows), width)
