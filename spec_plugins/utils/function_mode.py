"""A `TorchFunctionMode` that Ctrl-C within an operator cannot leave on its thread."""

from traceback import clear_frames
from types import TracebackType

import torch
from torch.overrides import TorchFunctionMode


class FunctionMode(TorchFunctionMode):
    """PyTorch takes a mode off its stack around each operator, in a generator that an interrupt can leave suspended."""

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None and not self._is_innermost():
            clear_frames(traceback)  # this ends that generator now, and not after the mode has been left
            if not self._is_innermost():
                return
        super().__exit__(kind, error, traceback)

    def _is_innermost(self) -> bool:
        return torch.overrides._get_current_function_mode() is self
