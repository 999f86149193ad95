"""A stand-in for CUDA graphs on the CPU, and a count of the times that the host would wait for a GPU."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary


class Tape:
    """Like a graph, its replay runs the recorded operators on the same tensors, and none of the model's Python."""

    captured = 0

    def __init__(self, device):
        pass

    @staticmethod
    def runs_on(device):
        return True

    def capture(self, run):
        Tape.captured += 1
        replay = make_fx(lambda: run())()
        return lambda: tuple(each.clone() for each in replay())


class Waits(TorchFunctionMode):
    """Counts each time that Python reads a value that comes from the weights of `models`."""

    READS = frozenset({"tolist", "item", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"})

    def __init__(self, *models):
        super().__init__()
        self.count, self._on_device = 0, WeakIdKeyDictionary()
        self._on_device.update((weight, True) for model in models for weight in model.parameters())

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(isinstance(x, torch.Tensor) and x in self._on_device for x in pytree.tree_leaves((args, kwargs))):
            name = getattr(func, "__name__", "")
            self.count += name in self.READS
            written = args[0] if name == "__setitem__" else result
            self._on_device.update((x, True) for x in pytree.tree_leaves(written) if isinstance(x, torch.Tensor))
        return result
