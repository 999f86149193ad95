"""A tensor that refuses writes, for a value that is computed anew each time it is read."""

from typing import Any

import torch
from torch import Tensor

from spec_plugins.errors import UnsupportedError

_WRITERS = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}


class ReadOnlyWeight(Tensor):
    """Its views and its `data` are read-only too. Any other result is a plain tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first: Any = next(iter([*args, *kwargs.values()]), None)
        name = getattr(func, "__name__", "")
        is_in_place = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        if (is_in_place and isinstance(first, cls)) or isinstance(kwargs.get("out"), cls):
            raise UnsupportedError("A quantized weight cannot be changed in place. Use load_state_dict.")
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            is_dense = isinstance(first, cls) and type(result) is Tensor and result.layout is torch.strided
            is_view = is_dense and result.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        return result.as_subclass(cls) if is_view else result
