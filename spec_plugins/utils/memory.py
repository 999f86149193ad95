"""How much memory this process may use. In a container or a systemd unit, that is less than the machine has."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")
# By the controller's name, which version 2 leaves empty: the limit, the usage, and the key of reclaimable file pages.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups())])


def available_memory() -> int:
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit, used in _cgroups())]))


def _cgroups() -> Iterator[tuple[int, int]]:
    """Yield the limit and the usage of this process's memory cgroup and of each above it, where they have a limit."""
    try:
        memberships = [line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()]
    except OSError:  # not Linux
        return
    for _, controllers, path in memberships:
        for controller in _FILES.keys() & controllers.split(","):
            limit_file, usage_file, reclaimable = _FILES[controller]
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):  # a container sees its own group at the top
                folder = _MOUNT / controller / group
                with suppress(OSError, ValueError):  # a cgroup without a limit has "max" in its file
                    yield int((folder / limit_file).read_text()), _usage(folder, usage_file, reclaimable)


def _usage(folder: Path, usage_file: str, reclaimable: str) -> int:
    used = 0
    with suppress(OSError):
        used = int((folder / usage_file).read_text())
        used -= int(dict(map(str.split, (folder / "memory.stat").read_text().splitlines())).get(reclaimable, 0))
    return used
