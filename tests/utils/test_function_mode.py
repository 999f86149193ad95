"""PyTorch takes a function mode off its stack around each operator, and Ctrl-C can land before it is put back."""

import gc
import sys
from contextlib import suppress
from itertools import count

import torch
import torch.nn.functional as F

from spec_plugins.utils.function_mode import FunctionMode


class Passing(FunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def is_interrupted_at(stop, x):
    """Raise at the start of that Python call within an operator, if it has so many."""
    calls = count(1)

    def trace(frame, event, argument):
        if next(calls) == stop:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt), Passing(), Passing():
        sys.settrace(trace)
        try:
            F.silu(x)
        finally:
            sys.settrace(None)
        return False
    return True


def test_ctrl_c_within_an_operator_stays_ctrl_c_and_leaves_no_mode_behind():
    x, stop = torch.ones(2), 1
    while is_interrupted_at(stop, x):
        gc.collect(0)
        assert not torch.overrides.has_torch_function([x])
        stop += 1
    assert stop > 10
