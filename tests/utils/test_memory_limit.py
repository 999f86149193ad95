import psutil
import pytest

from spec_plugins.config import EngineConfig
from spec_plugins.utils import memory

MB = 1 << 20
VERSION_1 = {
    "memory/memory.limit_in_bytes": 80 * MB,
    "memory/memory.usage_in_bytes": 50 * MB,
    "memory/memory.stat": f"total_inactive_file {20 * MB}",
}
VERSION_2 = {"a/memory.max": 80 * MB, "a/memory.current": 50 * MB, "a/memory.stat": f"anon 1\ninactive_file {20 * MB}"}


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    def write(membership, files):
        for name, value in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")

    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_MOUNT", tmp_path)
    return write


@pytest.mark.parametrize(
    ("membership", "files"),
    [("0::/a/b", VERSION_2 | {"a/b/memory.max": "max"}), ("5:cpu:/\n4:memory:/docker/unseen", VERSION_1)],
)
def test_the_limit_is_that_of_the_tightest_cgroup(cgroup, membership, files):
    cgroup(membership, files)
    assert (memory.total_memory(), memory.available_memory()) == (80 * MB, 50 * MB)
    assert EngineConfig(prefix_cache=True).prefix_cache_bytes == 10 * MB


def test_with_no_limit_it_is_the_machines(cgroup):
    assert memory.total_memory() == psutil.virtual_memory().total
    cgroup("0::/", {"memory.max": "max"})
    assert memory.total_memory() == psutil.virtual_memory().total
