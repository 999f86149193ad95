"""Keep other work away from PyTorch's random generators, which all threads share."""

import threading
from typing import Any

import torch
from torch import Tensor

from spec_plugins.utils.function_mode import FunctionMode

# One CUDA graph is captured at a time, and no other thread may draw random numbers on that device meanwhile.
CAPTURING = threading.RLock()

_RANDOM = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
    *("bernoulli", "multinomial", "normal", "poisson"),
    *("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_"),
    "kaiming_uniform_",  # torch.nn.init's, whose inner draw a mode does not see
}
_DROPOUT_RATES = {"dropout": "p", "scaled_dot_product_attention": "dropout_p"}


class OwnGenerators(FunctionMode):
    """Inside this mode, random numbers come from its own generators, one per device. No other generator advances.

    Dropout takes no generator, so a draft model that was left in training mode runs without it.
    """

    def __init__(self, seed: int | None = None) -> None:
        super().__init__()
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def on(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = generator = torch.Generator(device)
            if self._seed is not None:
                generator.manual_seed(self._seed)
        return self._generators[device]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if _DROPOUT_RATES.get(name) in kwargs:
            kwargs = kwargs | {_DROPOUT_RATES[name]: 0.0}
        if name in _RANDOM and kwargs.get("generator") is None:
            tensors = (argument for argument in (*args, *kwargs.values()) if isinstance(argument, Tensor))
            given = next((tensor.device for tensor in tensors), torch.get_default_device())
            device = torch.device(kwargs.get("device") or given)
            if device.type != "meta":
                kwargs = kwargs | {"generator": self.on(device)}
        return func(*args, **kwargs)
