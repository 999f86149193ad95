"""The user's forward hooks. A hook sees whole passes, and speculation changes what a pass is."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from spec_plugins.hf import compat
from spec_plugins.hf.code import is_from_a_library

TABLES = ("_forward_pre_hooks", "_forward_hooks")


def user_hooks(modules: Sequence[nn.Module]) -> Iterator[Any]:
    """Yield the global hooks and those on `modules`. Libraries' hooks shard, offload or normalize, and are left out."""
    tables = [*compat.global_hook_tables(), *(vars(module)[name] for module in modules for name in TABLES)]
    return (hook for table in tables for hook in list(table.values()) if not is_from_a_library(hook))
