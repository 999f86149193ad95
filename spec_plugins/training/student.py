"""What the trainer needs of a drafter in training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spec_plugins.kernels.native import cpu
from spec_plugins.training.examples import Example


class Student(nn.Module):
    target_layers: Sequence[int] = ()  # the hidden states that its examples hold
    baseline: dict[str, Any]  # the `assistant=` setting that it is to beat
    context_length: int  # the longest example that it can read

    answering_share: float  # the share of the time for answers and training that goes to the target's answers
    learning_rate: float
    weight_decay: float
    max_epochs: int

    def prepare(self, examples: Sequence[Path]) -> None:
        """Build what depends on the examples. The same examples must give the same shapes."""

    def forward(self, examples: Sequence[Example], temperature: float) -> Tensor:
        """Return the loss against the target's logits at `temperature`."""
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        """Write the files that `assistant=folder` loads."""
        raise NotImplementedError


def has_bfloat16_units(device: torch.device) -> bool:
    """Whether the device has bfloat16 hardware. Without it, bfloat16 matmuls are many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    machine = cpu() if device.type == "cpu" else None
    return machine is not None and machine.has_bfloat16_dot
