"""Move tensors from the host to a device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def can_overlap(device: torch.device) -> bool:
    """Whether an upload needs no wait. CUDA copies the source at once, and MPS may read it after it is freed."""
    return device.type == "cuda"


def upload(numbers: Sequence[Any], device: torch.device) -> Tensor:
    """Return ids on `device`. Made there at once, they would wait for all that is queued on it."""
    return torch.tensor(numbers, dtype=torch.long, device="cpu").to(device, non_blocking=can_overlap(device))
