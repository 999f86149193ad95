"""Ask Linux to back a model's weights with huge pages. A decode step reads them all, and then misses the TLB far less.

That changes no byte and no address. A checkpoint's pages stay huge in the page cache, so only the first process waits.
"""

import ctypes
import os
import weakref
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from spec_plugins.hf.traits import ModelTraits
from spec_plugins.utils.memory import available_memory

MIN_BYTES = 1 << 26  # smaller weights stay in the CPU's caches

_MADV_COLLAPSE = 25  # from Linux 6.1 on. Where it fails, the pages stay as they are.
_HUGE_PAGE = 1 << 21
_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_IMPORTING_PROCESS = os.getpid()
_done: "weakref.WeakKeyDictionary[nn.Module, list[range]]" = weakref.WeakKeyDictionary()


def collapse_weights(traits: ModelTraits) -> None:
    """Do it once for a model, or again after its weights have moved. The model lies whole on the CPU."""
    modules = (module for module in traits.step_modules if not isinstance(module, nn.Embedding))
    tensors = (tensor for module in modules for tensor in (*module._parameters.values(), *module._buffers.values()))
    spans = list(_spans(tensors))
    if _done.get(traits.model) == spans or (madvise := _madvise()) is None:
        return
    _done[traits.model] = spans
    # Collapsing reads in all of a mapped checkpoint, and copies pages that are shared with a forked process.
    if MIN_BYTES <= sum(map(len, spans)) <= available_memory() // 2 and os.getpid() == _IMPORTING_PROCESS:
        for span in spans:
            madvise(span.start, len(span), _MADV_COLLAPSE)


def _spans(tensors: Iterable[Tensor | None]) -> Iterator[range]:
    """Yield the whole huge pages within each run of tensors that lie close together."""
    runs: list[list[int]] = []
    for start, size in sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors if tensor is not None):
        if runs and start < runs[-1][1] + _HUGE_PAGE:
            runs[-1][1] = max(runs[-1][1], start + size)
        else:
            runs.append([start, start + size])
    for start, stop in runs:
        first = -(-start // _HUGE_PAGE) * _HUGE_PAGE
        last = stop // _HUGE_PAGE * _HUGE_PAGE
        if first < last:
            yield range(first, last)


@cache
def _madvise() -> Any:
    """Return None on another system, or where the administrator has turned huge pages off."""
    try:
        if "[never]" in _SETTING.read_text(encoding="ascii"):
            return None
    except OSError:
        return None
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    return madvise
